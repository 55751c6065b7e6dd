//! Fuzzes signed identity documents and STS's replies.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nodeproof_providers::fuzzing::replies(bytes));
