//! These tests run the two binaries on loopback. They need no root and no other program.

mod addresses;
mod agent_files;
mod attestation;
mod audit_log;
mod audit_queries;
mod bad_input;
mod credential;
mod formats;
mod init;
mod inventory;
mod inventory_program;
mod join;
mod layout;
mod manual;
mod nodes;
mod offline;
mod reload;
mod renames;
mod restore;
mod serve;
mod threats;
mod tpm_files;
mod userdata;

use nodeproof_tests::{Daemon, Machine, Site, Subnet};

/// The world has a running verifier whose inventory has `worker-1`, which has not joined yet.
struct World {
    verifier: Daemon,
    site: Site,
    worker: Machine,
    net: Subnet,
}

impl World {
    fn start() -> Self {
        Self::with(|_| {})
    }

    fn with(prepare: impl Fn(&Site)) -> Self {
        let net = Subnet::fresh();
        let site = Site::init(&net.host(1), "");
        let worker = site.list("worker-1", &net.host(11));
        prepare(&site);
        Self { verifier: site.serve(), site, worker, net }
    }
}
