//! Parses, describes and replays a log, and learns a policy from it as if a TPM agreed.
#![no_main]

use nodeproof_tpm::Learned;
use nodeproof_tpm::{Boot, EventLog, Hash, QUOTED_PCRS, Sha256};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(log) = EventLog::parse(bytes) else { return };
    for event in &log.events {
        let _ = (event.type_name(), event.text());
    }
    let _ = log.pcrs();
    let value =
        |index| Some((index, Sha256(log.replay(Hash::Sha256, index).ok()?.try_into().ok()?)));
    let _ = Learned::from_boots(
        &[Boot::recorded(QUOTED_PCRS.into_iter().filter_map(value).collect(), bytes)],
        &[0],
        Vec::new(),
    );
});
