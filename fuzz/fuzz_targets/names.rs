//! Fuzzes names, claims and addresses. An accepted value must survive a round trip through its text
//! form, and must contain no control characters.
#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use nodeproof_decision::{NamePattern, Taint};
use nodeproof_protocol::*;

fn round_trip<T: FromStr<Err: Display> + Display + PartialEq + Debug>(text: &str) {
    match text.parse::<T>() {
        Ok(value) => {
            let shown = value.to_string();
            assert!(shown.bytes().all(|byte| byte.is_ascii_graphic()), "{shown:?}");
            assert_eq!(shown.parse::<T>().ok(), Some(value));
        }
        Err(problem) => assert!(!problem.to_string().contains(char::is_control)),
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Claim>(text);
    round_trip::<NodeName>(text);
    round_trip::<DnsName>(text);
    round_trip::<ClusterName>(text);
    round_trip::<GroupName>(text);
    round_trip::<ProviderId>(text);
    round_trip::<AgentVersion>(text);
    round_trip::<AuditId>(text);
    round_trip::<LabelKey>(text);
    round_trip::<LabelValue>(text);
    round_trip::<Fingerprint>(text);
    let _ = (text.parse::<Taint>(), text.parse::<NamePattern>());
    let _ = nodeproof_providers::aws::Arn::parse(text).map(|arn| arn.name_of("role"));
    if let Ok(endpoint) = parse_endpoint(text, JOIN_PORT) {
        assert_eq!(parse_endpoint(&endpoint.to_string(), 0), Ok(endpoint));
    }
});
