//! Verifies the evidence from a TPM 2.0. This crate does no I/O, reads no clock, and needs no TPM
//! software stack (TSS).
//!
//! | Question | Answered by |
//! |---|---|
//! | Is this a real TPM's key? | [`Endorsement`], and [`Roots::check`] for its certificate |
//! | Does that TPM hold this attestation key? | [`Endorsement::challenge`] |
//! | What do its PCRs hold now? | [`AttestationKey::check_quote`], the only way to a [`Quoted`] |
//! | What do those values mean? | [`EventLog`], and [`Policy::check`] |
//! | What has run since the boot? | [`ima::Position::advance`], and [`ima::Policy::check`] |
//!
//! All input is untrusted: each length is checked against the remaining bytes before it is used.

mod attest;
mod certificate;
mod credential;
pub mod eventlog;
mod hash;
pub mod ima;
mod key;
mod policy;
mod public;
mod reader;
mod signing_key;
pub mod systemd;
pub mod tools;

pub use attest::{Counters, Pcrs, Quote, Quoted};
pub use certificate::{Roots, certified_key, claimed_issuer};
pub use credential::{Challenge, Secret};
pub use eventlog::EventLog;
pub use hash::{Hash, Sha256};
pub use key::Key;
pub use policy::{Boot, Learned, Policy, Rules};
pub use public::{AttestationKey, Endorsement, Public};
pub use signing_key::SigningKey;

/// The PCRs that a join quotes. PCR 10 is left out because IMA keeps extending it. Those above 15
/// are left out because software can either reset them or never extend them.
pub const QUOTED_PCRS: [u8; 15] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15];

/// An error, with a message for an operator.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T> = std::result::Result<T, Error>;

macro_rules! error {
    ($($words:tt)*) => { $crate::Error(format!($($words)*)) };
}

macro_rules! ensure {
    ($holds:expr, $($words:tt)*) => {
        if !$holds {
            return Err($crate::error!($($words)*));
        }
    };
}
use {ensure, error};
