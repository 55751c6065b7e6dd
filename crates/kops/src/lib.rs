//! The bootstrap protocol of kOps's nodeup: its tokens, its messages, its certificates and its
//! callback. Who is served is for `nodeproof_decision::stock` to say.

pub mod callback;
pub mod controller;
mod kind;
mod message;
mod token;

pub use kind::{BACKDATE, Kind, certified_names, instance_group, lifetime};
pub use message::{Challenge, MAX_REQUEST_BYTES, NodeConfig, Reply, Request, Wanted};
pub use token::parse_token;

pub const PATH: &str = "/bootstrap";
/// Where nodeup dials.
pub const PORT: u16 = 3988;
