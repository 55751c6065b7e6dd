//! Gives the fuzzer access to private parsers.

use nodeproof_protocol::message::ControlPlane;

use crate::hosts::with_block;

/// Checks that a second update of the hosts file changes nothing, and that lines which the agent
/// did not write are preserved.
pub fn hosts(bytes: &[u8]) {
    let api_servers = vec![([198, 18, 0, 1], 443).into()];
    let named = ControlPlane {
        api_endpoint: None,
        verifiers: Vec::new(),
        api_servers,
        api_name: "api".parse().ok(),
    };
    let once = with_block(bytes, &named);
    assert_eq!(with_block(&once, &named), once);

    let unnamed = ControlPlane { api_name: None, ..named };
    let others = |hosts: &[u8]| with_block(hosts, &unnamed).trim_ascii_end().to_vec();
    assert_eq!(others(&once), others(bytes));
}
