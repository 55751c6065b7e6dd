//! Implements the bootstrap protocol of kOps's nodeup: its tokens, messages, certificates and
//! callback. `nodeproof_decision::kops` decides which machines are served.

pub mod callback;
pub mod controller;
mod kind;
mod message;
mod token;

pub use kind::{BACKDATE, Kind, certified_names, instance_group, lifetime};
pub use message::{Challenge, MAX_REQUEST_BYTES, NodeConfig, Reply, Request, RequestKind};
pub use token::parse_token;

pub const PATH: &str = "/bootstrap";
/// The port that nodeup dials.
pub const PORT: u16 = 3988;
