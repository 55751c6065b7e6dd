//! The verifier: the I/O around `nodeproof-decision`, and the operator's commands.
//!
//! Start reading at `join`, which follows one join from start to end. Nothing in this crate decides
//! which machines are admitted: it fetches facts for `decision`, and acts on the result.

mod callback;
pub mod cli;
mod collector;
mod commands;
mod config;
mod deny_list;
mod departures;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod gate;
mod handover;
mod inventory;
mod issuer;
mod join;
mod kops;
mod last_error;
mod ledger;
mod limits;
mod metrics;
mod outages;
mod pki;
mod providers;
mod restore;
mod s3;
mod server;
mod state_file;
mod status;
mod trail;
mod turns;
mod verifier;
mod yaml;

pub use commands::run;
pub use error::Error;

const VERSION: &str = env!("CARGO_PKG_VERSION");
