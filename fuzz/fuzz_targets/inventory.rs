//! Fuzzes the inventory parser, in each format and encoding.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nodeproof::fuzzing::inventory(bytes));
