//! Fuzzes TPM keys, signatures and the files of tpm2-tools.
#![no_main]

use nodeproof_tpm::{AttestationKey, Endorsement, Quote, tools};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = tools::pcrs(bytes);
    // The input starts with a TPM2B_PUBLIC, so that files in that format can serve as seeds.
    let size = bytes.first_chunk().map_or(0, |size| 2 + usize::from(u16::from_be_bytes(*size)));
    let (first, rest) = bytes.split_at_checked(size).unwrap_or((bytes, bytes));
    if let Ok(key) = tools::key(first) {
        let quote = Quote { message: first, signature: rest };
        assert!(key.check_quote(quote, &[], &Default::default()).is_err());
        let _ = key.fingerprint();
    }
    if let Ok(endorsement) = Endorsement::parse(tools::public_area(first))
        && let Ok(key) = AttestationKey::parse(tools::public_area(rest), &endorsement)
    {
        let _ = endorsement.challenge(&key);
    }
});
