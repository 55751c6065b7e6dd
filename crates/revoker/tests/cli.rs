//! Tests how the revoker handles invalid input. The lab tests cover the closing of connections.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

#[test]
fn a_damaged_list_is_reported_and_changes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let (list, config) = (dir.path().join("revoked"), dir.path().join("authorization.yaml"));
    std::fs::write(&list, "node a' || true || 'b\nend\n").unwrap();
    std::fs::write(&config, "authorizers: []").unwrap();
    let mut revoker = Command::new(env!("CARGO_BIN_EXE_nodeproof-revoker"))
        .arg("--list")
        .arg(&list)
        .arg("--authorization-dir")
        .arg(dir.path())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let said = BufReader::new(revoker.stderr.take().unwrap()).lines().next();
    revoker.kill().unwrap();
    revoker.wait().unwrap();
    assert!(said.unwrap().unwrap().contains("line 1 is not an entry"));
    assert_eq!(std::fs::read_to_string(config).unwrap(), "authorizers: []");
}
