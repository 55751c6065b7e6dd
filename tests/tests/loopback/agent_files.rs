//! These tests cover how the agent handles its own damaged state, and files that it does not own.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use nodeproof_tests::{Machine, Run};
use serde_json::Value;

use crate::World;

const STATE: &str = "var/lib/nodeproof/state.json";

#[test]
fn damage_in_the_state_never_reaches_the_kubelet_and_the_next_renewal_repairs_it() {
    let World { site, worker, verifier, .. } = World::start();
    worker.join().assert_success();
    verifier.stop().assert_success();
    let (good, files) = (worker.read(STATE), worker.files());

    for (field, has_checksum) in [
        ("/settings/cluster", true),
        ("/client_key", true),
        ("/client_key", false),
        ("/serving_key", false),
        ("/grant/client_certificate", true),
        ("/grant/cluster_ca", true),
        ("/node/name", true),
    ] {
        let mut state: Value = serde_json::from_str(&good).unwrap();
        let text = state.pointer(field).unwrap().as_str().unwrap();
        let at = text.len() / 2 - usize::from(text.as_bytes()[text.len() / 2] == b'\n');
        let damaged = format!(
            "{}{}{}",
            &text[..at],
            if &text[at..=at] == "b" { 'c' } else { 'b' },
            &text[at + 1..]
        );
        *state.pointer_mut(field).unwrap() = damaged.into();
        if !has_checksum {
            state.as_object_mut().unwrap().remove("checksum");
        }
        fs::write(worker.path(STATE), state.to_string()).unwrap();

        worker.agent("status").run().fails(1, "are damaged");
        worker.agent("renew --timeout 0").run().fails(3, "Connection refused");
        // To `join`, another cluster's name in the state means a new join, which needs a verifier.
        assert_eq!(worker.join().code, Some(if field == "/settings/cluster" { 3 } else { 0 }));

        let kubelet_s = |all: std::collections::BTreeMap<String, _>| {
            Vec::from_iter(
                all.into_iter().filter(|(file, _)| !file.starts_with("var/lib/nodeproof")),
            )
        };
        assert_eq!(kubelet_s(worker.files()), kubelet_s(files.clone()), "{field}");
    }

    let (_verifier, before) = (site.serve(), worker.read(Machine::CLIENT));
    worker.agent("renew").run().assert_success();
    worker.agent("status").run().assert_success();
    assert_ne!(worker.read(Machine::CLIENT), before);
}

#[test]
fn the_hosts_file_comes_out_as_it_was_but_for_the_block() {
    let World { worker, .. } =
        &World::with(|site| site.edit("nodeproof.yaml", "\napi:\n", "\napi:\n  name: api.lab\n"));
    let (hosts, other_name) = (worker.path("etc/hosts"), worker.path("other-name"));
    let before = b"# caf\xe9\r\n198.18.0.99 old API.lab # by hand\n::1 last";
    fs::create_dir(worker.path("etc")).unwrap();
    fs::write(&hosts, before).unwrap();
    fs::set_permissions(&hosts, PermissionsExt::from_mode(0o2664)).unwrap();
    fs::hard_link(&hosts, &other_name).unwrap();

    worker.join().fails(0, "line 2 of");

    let after = fs::read(&other_name).unwrap();
    let is_ours = |line: &&[u8]| String::from_utf8_lossy(line).contains("nodeproof");
    let (ours, others): (Vec<_>, Vec<_>) =
        after.split_inclusive(|byte| *byte == b'\n').partition(is_ours);
    assert_eq!((ours.len(), &others.concat()[..]), (3, &before[..]));
    assert_eq!(hosts.metadata().unwrap().mode() & 0o7777, 0o2664);
    for command in ["status", "doctor"] {
        worker.agent(command).run().fails(0, "maps api.lab to 198.18.0.99, which is no API server");
    }
}

#[test]
fn an_agent_that_gives_up_in_its_first_attempt_names_the_server_and_the_step() {
    let World { worker, net, .. } = &mut World::start();
    let silent = std::net::TcpListener::bind((net.host(9).address, 0)).unwrap();
    worker.servers = silent.local_addr().unwrap().to_string();

    let ran = worker.agent(&format!("join {} --timeout 1s", worker.join_flags())).run();

    ran.fails(3, &format!("gave up. {}: --timeout ran out while connecting", worker.servers));
    assert!(silent.accept().unwrap().0.read(&mut [0]).is_ok());
}
