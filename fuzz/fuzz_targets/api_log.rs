//! Fuzzes the parser of kube-apiserver's audit log.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nodeproof::fuzzing::api_log(bytes));
