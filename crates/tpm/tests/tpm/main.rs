//! Made-up TPMs and boots, and real ones that other projects publish.

mod attest;
mod boot_policy;
mod firmware;
mod published;
mod words;
