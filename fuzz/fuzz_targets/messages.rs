//! Fuzzes the join's requests and replies, and the callback's frames.
#![no_main]

use nodeproof_protocol::Exporter;
use nodeproof_protocol::attestation::{Answer, Open, Reply};
use nodeproof_protocol::callback::{Challenge, answer};
use nodeproof_protocol::message::{Finish, Grant, Hello, Proof, Recognised, Refused, Welcome};
use serde::Serialize;
use serde::de::DeserializeOwned;

fn round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    let write = |message: T| serde_json::to_vec(&message).unwrap();
    if let Ok(once) = serde_json::from_slice(bytes).map(write) {
        assert_eq!(write(serde_json::from_slice(&once).unwrap()), once);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    round_trip::<Hello>(bytes);
    round_trip::<Open>(bytes);
    round_trip::<Reply>(bytes);
    round_trip::<Answer>(bytes);
    round_trip::<Welcome>(bytes);
    round_trip::<Proof>(bytes);
    round_trip::<Recognised>(bytes);
    round_trip::<Finish>(bytes);
    round_trip::<Grant>(bytes);
    round_trip::<Refused>(bytes);

    // Without the session's secret, no challenge gets a valid answer and no answer is accepted.
    let exporter = Exporter::from([7; 32]);
    if let Some((challenge, frame)) = bytes.first_chunk().zip(bytes.first_chunk()) {
        assert!(answer(&exporter, challenge).ends_with(&[0; 32]));
        assert!(!Challenge::fresh(&exporter).is_answered_by(frame));
    }
});
