//! The command line.

use std::path::PathBuf;

use clap::Parser;

/// Makes the API server on this host deny the machines on nodeproof's deny list, and closes the API
/// server's connections when a machine is added to the list. It runs until it is stopped.
#[derive(Parser)]
#[command(
    name = "nodeproof-revoker",
    version,
    after_help = "Example:\n  nodeproof-revoker --port 6443"
)]
pub struct Cli {
    /// The file that `nodeproof follow` writes: `revoked` in the config's `state_dir`
    #[arg(long, value_name = "FILE", default_value = "/var/lib/nodeproof-verifier/revoked")]
    pub list: PathBuf,
    /// The directory that `nodeproof manifests --authorization-dir` wrote to
    #[arg(long, value_name = "DIR", default_value = "/etc/kubernetes/nodeproof")]
    pub authorization_dir: PathBuf,
    /// The API server's port
    #[arg(long, default_value_t = 6443)]
    pub port: u16,
}
