//! The running verifier: the I/O around `nodeproof-decision`.
//!
//! Start at `join`, which is one join from top to bottom. This crate fetches facts for `decision`,
//! and performs the actions that come back.

pub mod agent_binary;
pub mod agentless;
mod attestation;
pub mod audit;
mod background;
mod callback;
mod commit;
pub mod deny_list;
pub mod departures;
pub mod enforcement;
pub mod export;
mod gc;
mod heard;

mod join;
pub mod kops;
mod limits;
pub mod listeners;
mod metrics;
mod nodeup;
mod outages;
pub mod providers;
mod replicas;
pub mod resources;
pub mod restore;
mod s3;
mod status;
mod takeover;
mod verifier;

const VERSION: &str = env!("CARGO_PKG_VERSION");
