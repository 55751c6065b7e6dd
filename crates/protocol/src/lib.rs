//! Defines the messages that the agent and the verifier exchange. This crate does no I/O.
//!
//! Every type here is valid by construction: parsing is the only way to get a value, so a value
//! that came off the wire is safe to put in a path, a URL, a certificate or a log line.

mod address;
pub mod attestation;
mod aws;
mod binding;
pub mod callback;
mod claim;
mod cloud;
mod key;
mod label;
pub mod message;
mod name;
pub mod pem;
mod reason;
mod text;
mod token;
pub mod tpm;

#[cfg(test)]
mod contract;

pub use address::{ApiEndpoint, parse_endpoint, parse_ip};
pub use aws::{AwsAccount, AwsInstanceId, AwsRegion};
pub use binding::{Binding, EXPORTER_LABEL, Exporter, Keys, Session};
pub use claim::{AwsEvidence, Claim, Evidence, StsTarget};
pub use cloud::{CloudEvidence, CloudInstance};
pub use key::{Bytes, Fingerprint, PublicKey, random};
pub use label::{LabelKey, LabelValue, Labels};
pub use name::{AgentVersion, AuditId, ClusterName, DnsName, GroupName, NodeName, ProviderId};
pub use reason::ReasonCode;
pub use text::{Invalid, printable};
pub use token::BootstrapToken;

/// The version of the join protocol. It is part of the binding.
pub const VERSION: u32 = 1;

/// The port on which the verifier listens by default.
pub const JOIN_PORT: u16 = 3988;

/// The port on which the agent answers the callback by default.
pub const CALLBACK_PORT: u16 = 3987;
