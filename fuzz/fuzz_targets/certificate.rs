//! Fuzzes an EK certificate followed by its intermediates. No root is trusted, so no input may
//! pass.
#![no_main]

use nodeproof_tpm::{Roots, certified_key};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let (Ok(key), Ok(roots)) = (certified_key(bytes), Roots::new(Vec::new(), true)) {
        assert!(roots.check(&key, bytes, bytes, jiff::Timestamp::UNIX_EPOCH).is_err());
    }
});
