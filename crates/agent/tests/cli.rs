//! Tests that each usage error exits at once, names the fix and writes nothing.

use std::process::Command;

const PIN: &str = "sha256:0000000000000000000000000000000000000000000000000000000000000000";

fn run(arguments: &str) -> (i32, String) {
    let root = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_nodeproof-agent"))
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .args(arguments.split(' '))
        .arg("--root")
        .arg(root.path())
        .output()
        .unwrap();
    assert_eq!(root.path().read_dir().unwrap().count(), 0, "{arguments}");
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn a_usage_error_exits_with_2_and_names_the_fix() {
    let join = "join --cluster c --server 127.0.0.1:1";
    for (arguments, expected) in [
        (
            format!("join --cluster c --ca-hash {PIN} --server localhost"),
            "host names are not resolved",
        ),
        (join.to_owned(), "--ca-hash"),
        (format!("{join} --ca-hash abc"), "write sha256: and then 64 hex digits"),
        (format!("{join} --node-name a --ca-cert Cargo.toml"), "expected certificates in PEM"),
        (format!("{join} --ca-hash {PIN} --node-name a_b"), "not a valid node name"),
        (format!("{join} --ca-hash {PIN} --node-name a --interface ("), "--interface"),
        (format!("{join} --ca-hash {PIN} --node-name a --provider aws"), "drop --node-name"),
        ("renew".into(), "run `nodeproof-agent join` first"),
    ] {
        let (code, output) = run(&arguments);
        assert!(code == 2 && output.contains(expected), "{arguments}: {code} {output}");
    }
}

#[test]
fn status_before_a_join_exits_with_1() {
    assert_eq!(run("status --json"), (1, "{\"joined\":false,\"status\":null}\n".into()));
}

#[test]
fn the_version_is_the_crates_and_each_help_has_an_example() {
    assert_eq!(run("--version").1.trim(), concat!("nodeproof-agent ", env!("CARGO_PKG_VERSION")));
    for command in ["--help", "join --help", "renew --help", "status --help"] {
        assert!(run(command).1.contains("Example:"), "{command}");
    }
}
