use super::*;

#[test]
fn a_small_file_that_stands_for_a_huge_one_is_refused() {
    let letters = |count| "a".repeat(count);
    let doubling: String =
        (0..40).map(|n| format!("v{n}={{{{ v{0} }}}}{{{{ v{0} }}}}\n", n + 1)).collect();
    for (text, words) in [
        (format!("[workers]\nh[0:499999] ansible_host={}", letters(5000)), "200,000 hosts"),
        (format!("[workers]\n{}[0:199999]", letters(5000)), "253 characters"),
        ("[workers]\na[0:150000]\nb[0:150000]".into(), "200,000 machines"),
        (
            format!(
                "nodes:\n- {{name: &a {}, address: x}}\n{}",
                letters(1 << 20),
                "- {name: *a, address: x}\n".repeat(5000)
            ),
            "docs/limits.md",
        ),
        (format!("name,ip\nw,{}", letters(2 << 20)), "1 MiB"),
        (format!("all: {{vars: {{a: {}", "[".repeat(5000)), "docs/limits.md"),
        (
            format!("[workers]\nn\n[all:vars]\nv40=\nip={{{{ v20 }}}}{{{{ v10 }}}}\n{doubling}"),
            "docs/limits.md",
        ),
    ] {
        let message = parse(&text).unwrap_err();
        assert!(message.contains(words) && message.len() < 400, "{words}: {:.400}", message);
    }
    assert!(
        read_at("/dev/zero".as_ref(), &rules(GROUPS)).unwrap_err().to_string().contains("64 MiB")
    );
}

#[test]
fn no_message_repeats_a_huge_value() {
    let huge = "a".repeat(70_000);
    for text in [
        format!("name,ip,group\nw,198.18.0.1,{huge}"),
        format!("name,ip\n{huge},198.18.0.1"),
        format!("[a:children]\n{huge}"),
        format!("nodes: [{{{}: 1}}]", &huge[..1000]),
    ] {
        assert!(parse(&text).unwrap_err().len() < 1200);
    }
    let read = parse(&format!("name,ip,{huge}\nw,198.18.0.1,{huge}")).unwrap();
    assert!(read.len() == 1 && read.notes[0].len() < 200);
}

#[test]
fn a_directory_that_holds_itself_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(".", dir.path().join("loop")).unwrap();
    assert!(
        read_at(dir.path(), &rules(GROUPS))
            .unwrap_err()
            .to_string()
            .contains("16 nested directories")
    );
}
