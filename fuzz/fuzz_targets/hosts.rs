//! Fuzzes the handling of a node's hosts file.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nodeproof_agent::fuzzing::hosts(bytes));
