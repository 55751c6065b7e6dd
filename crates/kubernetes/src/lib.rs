//! This crate makes every call to Kubernetes, and parses everything that Kubernetes sends to the
//! verifier.
//!
//! The crate makes no decisions. It converts objects into the facts that `nodeproof-decision`
//! evaluates, and acts on the results. No Kubernetes API type leaves this crate.

pub mod api_servers;
pub mod audit_chunks;
mod cache;
mod cluster;
mod controller;
mod crds;
mod credential;
mod deny_list;
pub mod kops;
pub mod ledger;
pub mod machines;
pub mod manifests;
pub mod names;
pub mod nodes;
pub mod objects;
pub mod permissions;
pub mod pods;
pub mod probe;
pub mod replicas;
mod requester;
pub mod resources;
pub mod review;
pub mod services;
pub mod signing;
mod tokens;
mod watch;

pub use cache::Cache;
pub use cluster::{Cluster, Error};
pub use controller::Requeue;
pub use watch::WatchStatus;
