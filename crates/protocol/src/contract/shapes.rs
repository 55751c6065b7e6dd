//! Defines the OpenAPI pattern and length of each validated string type, and tests them against the
//! type's parser.

use std::ops::RangeInclusive;
use std::str::FromStr;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::*;

const DNS_NAME: &str =
    r"^[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?)*$";

struct Shape {
    name: &'static str,
    pattern: &'static str,
    length: RangeInclusive<usize>,
    accepts: fn(&str) -> bool,
}

fn shape<T: FromStr>(
    name: &'static str,
    pattern: &'static str,
    length: RangeInclusive<usize>,
) -> Shape {
    Shape { name, pattern, length, accepts: |text| text.parse::<T>().is_ok() }
}

fn shapes() -> Vec<Shape> {
    vec![
        shape::<NodeName>("NodeName", DNS_NAME, 1..=253),
        shape::<DnsName>("DnsName", DNS_NAME, 1..=253),
        shape::<ClusterName>("ClusterName", r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", 1..=253),
        shape::<GroupName>("GroupName", r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", 1..=63),
        shape::<ProviderId>("ProviderId", r"^[A-Za-z0-9_.:/-]+$", 1..=512),
        shape::<AgentVersion>("AgentVersion", r"^[A-Za-z0-9+.-]+$", 1..=64),
        shape::<AuditId>("AuditId", r"^[0-9a-f]{24}$", 24..=24),
        shape::<AwsAccount>("AwsAccount", r"^[0-9]{12}$", 12..=12),
        shape::<AwsRegion>("AwsRegion", r"^[a-z0-9-]*-[a-z0-9-]*[0-9]$", 4..=32),
        shape::<AwsInstanceId>("AwsInstanceId", r"^i-([0-9a-f]{8}|[0-9a-f]{17})$", 10..=19),
        shape::<LabelKey>(
            "LabelKey",
            r"^([a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$",
            1..=317,
        ),
        shape::<LabelValue>(
            "LabelValue",
            r"^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?$",
            0..=63,
        ),
        shape::<CloudInstance>(
            "CloudInstance",
            r"^[A-Za-z0-9_:][A-Za-z0-9_.:-]{0,89}(/[A-Za-z0-9_:][A-Za-z0-9_.:-]{0,89}){1,6}$",
            3..=636,
        ),
    ]
}

pub(super) fn add_to(schemas: &mut Value) {
    for Shape { name, pattern, length, .. } in shapes() {
        let schema = &mut schemas[name];
        (schema["minLength"], schema["maxLength"]) = (json!(length.start()), json!(length.end()));
        schema["pattern"] = json!(pattern);
    }
    schemas["Bytes"]["contentEncoding"] = json!("base64");
}

#[test]
fn a_shape_takes_what_its_type_takes() {
    for Shape { name, pattern, length, accepts } in shapes() {
        let regex = regex_lite::Regex::new(pattern).unwrap();
        let fitting = proptest::string::string_regex(&pattern[1..pattern.len() - 1]).unwrap();
        let config =
            Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let cases = (fitting, any::<prop::sample::Index>(), "[-_./:+ aA0]?");
        let agree = |(mut text, at, extra): (String, prop::sample::Index, String)| {
            text.insert_str(at.index(text.len() + 1), &extra);
            let fits = regex.is_match(&text) && length.contains(&text.len());
            // A pattern cannot limit the length of a key's domain separately from that of its name.
            let is_beyond = name == "LabelKey" && text.find('/') > Some(253);
            prop_assert!(is_beyond || accepts(&text) == fits, "{name}: {text}");
            Ok(())
        };
        TestRunner::new(config).run(&cases, agree).unwrap();
    }
}
