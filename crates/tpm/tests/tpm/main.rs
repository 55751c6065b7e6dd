//! Tests simulated TPMs and boots, and data from real machines that other projects publish.

mod attest;
mod boot_policy;
mod firmware;
mod published;
mod words;
