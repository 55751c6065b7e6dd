//! The verifier's half of each cloud: it verifies a machine's evidence, and asks the cloud's API
//! about the machine. `nodeproof-evidence` has the agent's half.

mod alibaba;
pub mod aws;
mod azure;
mod digitalocean;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod gce;
mod hetzner;
pub mod kops;
mod linode;
pub mod lookup;
mod openstack;
mod pkcs7;
mod provider;
#[cfg(test)]
mod recorded;
pub mod registry;
mod scaleway;
mod verified;

pub use error::CallError;
pub use provider::{Caller, CallerClass, Provider, error_chain};
