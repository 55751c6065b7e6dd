//! These tests take the inventory from a program.

use nodeproof_tests::{Site, Subnet, wait_until};

fn site(subnet: &Subnet, more: &str) -> Site {
    let site = Site::init(&subnet.host(1), "");
    site.prepend(&format!("inventory: {{command: [sh, list.sh, '$HOME; x'], {more}}}"));
    site
}

fn prints(site: &Site, script: &str) {
    site.write("list.new", &format!("echo \"$1\" >>runs\n{script}\n"));
    std::fs::rename(site.path("list.new"), site.path("list.sh")).unwrap();
}

fn rows(subnet: &Subnet, count: u8) -> String {
    format!(
        "printf 'name,address\\n{}'",
        String::from_iter((0..count).map(|n| format!("w{n},{}\\n", subnet.host(10 + n).address)))
    )
}

#[test]
fn an_unknown_machine_causes_one_shared_run_and_no_shell_sees_the_arguments() {
    let subnet = Subnet::fresh();
    let site = site(&subnet, "interval: 1d");
    prints(&site, &rows(&subnet, 1));
    let _verifier = site.serve();
    prints(&site, &rows(&subnet, 5));
    std::thread::scope(|scope| {
        for machine in (1..5).map(|n| site.claimant(&format!("w{n}"), &subnet.host(10 + n))) {
            scope.spawn(move || machine.join().assert_success());
        }
    });
    assert_eq!(site.read("runs"), "$HOME; x\n".repeat(2));
}

#[test]
fn a_failure_or_a_cut_output_removes_nobody_and_a_repeated_output_does() {
    let subnet = Subnet::fresh();
    let site = site(&subnet, "interval: 10s, timeout: 2s");
    prints(&site, "exit 7");
    site.run("serve").fails(3, "exit status: 7");
    let (whole, cut) = (rows(&subnet, 2), rows(&subnet, 1));
    for (script, words) in [
        (format!("{cut}; echo no route >&2; exit 1"), "no route"),
        (format!("{cut}; sleep 60"), "took over 2s"),
        ("head -c 100000000 /dev/zero".into(), "over 64 MiB"),
        (format!("{whole} | head -c -2"), "was cut"),
        ("echo '{\"_meta\": {\"hostvars\": {'".into(), "program"),
    ] {
        prints(&site, &script);
        assert_ne!(site.run("check").code, Some(0));
        assert!(site.run("check").stdout.contains(words), "{script}");
    }
    prints(&site, &whole);
    let (verifier, machine) = (site.serve(), site.claimant("w1", &subnet.host(11)));
    machine.join().assert_success();
    verifier.stop().assert_success();

    prints(&site, "echo name,address");
    let _verifier = site.serve();
    site.wait_for_record(
        "inventory_rejected",
        serde_json::json!({ "detail": "the inventory's program printed no machine" }),
    );
    machine.renew().assert_success();
    prints(
        &site,
        &format!("if [ -e once ]; then touch twice; {whole}; else touch once; {cut}; fi"),
    );
    wait_until("the program has run twice", || site.path("twice").exists());
    assert_eq!(site.records("inventory_loaded").len(), 0);
    prints(&site, &cut);
    assert_eq!(
        site.wait_for_record("inventory_loaded", serde_json::json!({}))["changes"]["w1"],
        "was removed"
    );
}

#[test]
fn a_kept_output_that_does_not_fit_the_config_is_replaced_and_lint_runs_nothing() {
    let subnet = Subnet::fresh();
    let site = site(&subnet, "interval: 1d");
    let in_group = |group: &str| {
        prints(
            &site,
            &format!("printf 'name,address,group\\nw0,{},{group}\\n'", subnet.host(10).address),
        )
    };
    in_group("workers");
    site.run("lint").assert_success();
    assert!(!site.path("runs").exists());
    let mut verifier = site.serve();
    let rename = |from: &str, to: &str| {
        site.edit("nodeproof.yaml", &format!("name: {from}"), &format!("name: {to}"));
        in_group(to);
    };
    rename("workers", "second");
    site.reload(&mut verifier).unwrap();
    verifier.stop().assert_success();
    rename("second", "third");
    let _verifier = site.serve();
    site.claimant("w0", &subnet.host(10)).join().assert_success();
}
