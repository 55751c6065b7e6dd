//! The stages of an agent's join, in the order of the table in the crate's documentation.

pub(crate) mod admitted;
pub(crate) mod adoption;
pub(crate) mod answered;
pub(crate) mod claimed;
pub(crate) mod endorsement;
pub(crate) mod located;
pub(crate) mod recognition;
pub(crate) mod tpm;
