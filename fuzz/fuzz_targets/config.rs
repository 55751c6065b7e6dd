//! Fuzzes the verifier's config, including its boot policies.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nodeproof::fuzzing::config(bytes));
