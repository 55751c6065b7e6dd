//! Fuzzes nodeup's request body and token, and kops-controller's config.
#![no_main]

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_kops::controller::Controller;
use nodeproof_kops::{Request, parse_token};
use nodeproof_protocol::{Bytes, Fingerprint};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = Request::parse(text.as_bytes()).map(|request| request.hash_of_keys());
    if let Ok(Ok(controller)) = serde_json::from_str(text).map(Controller::new) {
        let _ = (controller.cluster_tags(), controller.has_cluster_api());
    }

    // Most tokens are in base64, which a fuzzer cannot see through.
    let encoded = text
        .split_once(' ')
        .map(|(prefix, payload)| format!("{prefix} {}", String::from(Bytes(payload.into()))));
    for header in encoded.as_deref().into_iter().chain([text]) {
        let _ = parse_token(header, Fingerprint::of(b""), Timestamp::UNIX_EPOCH, Duration::MAX);
    }
});
