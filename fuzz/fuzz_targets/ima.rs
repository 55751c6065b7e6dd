//! Parses, replays and judges an IMA list, and reads the same bytes as a key, as systemd's files and
//! as a Keylime policy.
#![no_main]

use nodeproof_tpm::ima::{self, Findings, Policy, Position, Rules};
use nodeproof_tpm::{SigningKey, systemd};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let quoted = Position::START.values(bytes).last().unwrap_or(Position::START.value);
    if let Ok((position, entries)) = Position::START.advance(bytes, quoted) {
        assert!(position.bytes <= bytes.len() as u64 && position.value == quoted);
        let mut findings = Findings::default();
        Policy::try_from(Rules::default()).unwrap().check(&entries, &mut findings);
        assert_eq!(findings.verdict().is_ok(), entries.is_empty());
    }
    let _ = (ima::files_in(bytes), SigningKey::from_der(bytes));
    nodeproof::fuzzing::keylime(bytes);
    let _ = systemd::complete_log(bytes.into(), bytes, Some(bytes));
});
