//! What is stored in format version 1 opens without its optional fields.

use nodeproof_tests::Run;
use serde_json::Value;

use crate::World;

#[test]
fn an_agent_s_state_with_only_the_required_fields_renews() {
    let World { worker, .. } = &World::start();
    worker.join().ok();
    let path = "var/lib/nodeproof/state.json";
    let mut state: Value = serde_json::from_str(&worker.read(path)).unwrap();
    for (parent, field) in [
        ("", "received_at"),
        ("", "ca_changed_at"),
        ("", "callback_port"),
        ("", "superseded"),
        ("/settings", "kubelet"),
        ("/grant", "join_ca_pins"),
    ] {
        state.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(field).unwrap();
    }
    std::fs::write(worker.path(path), state.to_string()).unwrap();
    worker.agent("status").run().ok();
    assert!(!worker.join().ok().contains("Joined"));
    worker.renew().ok();
}
