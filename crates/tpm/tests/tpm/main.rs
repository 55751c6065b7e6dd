//! Tests simulated TPMs and boots, and data from real machines that other projects publish.

mod attest;
mod boot_policy;
mod firmware;
mod fleet;
mod ima;
mod published;
mod real_boots;
mod words;
