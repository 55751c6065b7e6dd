//! What a verifier needs to know of a TPM 2.0. No I/O, no clock, and no TSS.
//!
//! | Question | Answered by |
//! |---|---|
//! | Is this a real TPM's key? | [`Endorsement`], and [`Roots::check`] for its certificate |
//! | Does this attestation key live in it? | [`Endorsement::challenge`] |
//! | What do its PCRs hold now? | [`AttestationKey::check_quote`], the only way to a [`Quoted`] |
//! | What do they mean? | [`EventLog`], and [`Policy::check`] |
//!
//! All input is hostile: each length is checked against what remains before it is used.

mod attest;
mod certificate;
mod credential;
pub mod eventlog;
mod hash;
mod key;
mod policy;
mod public;
mod reader;
pub mod tools;

pub use attest::{Pcrs, Quote, Quoted};
pub use certificate::{Roots, certified_key};
pub use credential::{Challenge, Secret};
pub use eventlog::EventLog;
pub use hash::{Hash, Sha256};
pub use key::Key;
pub use policy::{Boot, Learned, Policy, Rules};
pub use public::{AttestationKey, Endorsement, Public};

/// What a join quotes. IMA keeps moving 10, and software can reset or never reach those above 15.
pub const QUOTED_PCRS: [u8; 15] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15];

/// What is wrong, in words for an operator.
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
