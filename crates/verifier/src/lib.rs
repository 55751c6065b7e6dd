//! The `nodeproof` command line: its flags, and one module for each command.

pub mod cli;
mod commands;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

pub use commands::run;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// `install` puts the config here, and commands look for it here.
const CONFIG: &str = "/etc/nodeproof/nodeproof.yaml";
const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
