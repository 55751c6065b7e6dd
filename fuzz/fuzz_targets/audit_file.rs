//! Fuzzes a forged file of an audit chain, and the arguments of the audit commands. No key is
//! trusted, so nothing may verify.
#![no_main]

use std::sync::LazyLock;

use jiff::Timestamp;
use nodeproof_audit::query::{Serial, When};
use nodeproof_audit::{Checkpoint, Head, SegmentName, Sources, Trust};
use tempfile::TempDir;

static DIRECTORY: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(text) = str::from_utf8(bytes) {
        let _ = (text.parse::<Head>(), text.parse::<Serial>(), SegmentName::parse(text));
        let _ = serde_json::from_str(text).map(|checkpoint: Checkpoint| checkpoint.is_genuine());
        let when = When::parse(text, Timestamp::constant(1_800_000_000, 0));
        assert!(when.is_none_or(|when| when.start <= when.end));
    }
    std::fs::write(DIRECTORY.path().join("verifier.0-000001.jsonl"), bytes).unwrap();
    let reports = Sources::directory(DIRECTORY.path()).verify(&Trust::default(), &|_| {}).unwrap();
    assert!(reports.iter().all(|report| report.damage.is_some() || report.events.is_empty()));
});
