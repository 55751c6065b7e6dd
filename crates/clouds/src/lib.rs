//! The providers. Each has two sides, each behind its own feature, so that the agent links
//! nothing that only the verifier needs:
//!
//! - `evidence`: the agent asks the machine's metadata service for its identity and evidence.
//! - `lookup`: the verifier checks that evidence and asks the cloud about the machine.
//!
//! AWS uses its SDK and has its own top-level module. Every other cloud is a module in `registry`.

#![cfg(any(feature = "evidence", feature = "lookup"))]

pub mod aws;
#[cfg(feature = "lookup")]
mod batch;
#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(feature = "lookup")]
pub mod lookup;
pub mod metadata;
#[cfg(feature = "lookup")]
pub mod pace;
#[cfg(feature = "lookup")]
mod pkcs7;
#[cfg(feature = "lookup")]
mod provider;
#[cfg(all(test, feature = "lookup"))]
mod recorded;
pub mod registry;
#[cfg(feature = "lookup")]
pub mod stock;

#[cfg(feature = "lookup")]
pub use batch::{Batcher, CallError, Listing, Page};
#[cfg(feature = "lookup")]
pub use provider::{Caller, Provider, Standing, error_chain};
