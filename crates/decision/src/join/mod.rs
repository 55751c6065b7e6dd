//! The stages of an agent's join, in the order of the table in the crate's documentation.

pub(crate) mod admitted;
mod adoption;
pub(crate) mod answered;
mod checks;
pub(crate) mod claimed;
pub(crate) mod context;
pub(crate) mod endorsement;
pub(crate) mod located;
mod recognition;
pub(crate) mod requested;
pub(crate) mod tpm;
