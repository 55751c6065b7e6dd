//! The agent obtains a machine's kubelet credentials and renews them.
//!
//! The agent makes no DNS lookups and starts no other programs. A join has one commit point, the
//! state file: the identity key is saved before the first request, and the kubelet's files are
//! derived from the state. If a run is killed at any point, the next run finishes its work.

mod adoption;
mod attempt;
mod attestation;
pub mod cli;
mod commands;
pub mod connection;
mod credential;
pub mod doctor;
mod due;
mod error;
mod files;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod hosts;
pub mod keys;
mod kubelet;
mod machine;
mod place;
pub mod responder;
mod retry;
mod settings;
mod soundness;
mod state;
mod status;
pub mod tpm;
pub mod trust;

pub use adoption::KubeletKey;
pub use attempt::{AttemptInputs, attempt};
pub use commands::{Agent, Outcome};
pub use error::Error;
pub use machine::{Machine, detect_provider};
pub use retry::Retry;
pub use settings::{Kubelet, Listen, Settings};
pub use state::Joined;
pub use status::Status;

/// The agent reports this version to the verifier.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
