//! The revoker is the only part of nodeproof that runs as root on a control-plane host.
//!
//! It reads a [`List`] that the unprivileged `nodeproof follow` writes, and does two things: it
//! puts authorizers that can only deny into the API server's config, and it closes that server's
//! connections. It opens no IP socket and holds no credential. An attacker who controls its input
//! can deny nodes, but cannot allow anybody whom the rest of the config would refuse.

pub mod authorizers;
pub mod cli;
mod list;
pub mod sockets;

pub use authorizers::{Probe, UNREACHABLE_URL};
pub use list::List;
