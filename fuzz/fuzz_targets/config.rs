//! The verifier's config, with the boot policies in it.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nodeproof::fuzzing::config(bytes));
