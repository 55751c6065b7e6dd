//! These tests cover what other programs read: the records' schema, OCSF, and the signatures.

use std::collections::BTreeSet;
use std::process::Command;

use nodeproof_audit::{Chain, Role};
use nodeproof_protocol::Bytes;
use nodeproof_tests::lab::{Lab, Openssl};
use nodeproof_tests::sample::{self, Sample};
use nodeproof_tests::{Run, Site};
use serde_json::Value;

const SCHEMA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../proto/audit-record.schema.json");

/// This check is stricter than the published schema: the schema must name every field in a record.
const VALIDATE_RECORDS: &str = "
import json, sys, jsonschema
schema = dict(json.load(open(sys.argv[2])), unevaluatedProperties=False)
for name in ['cloud', 'tpm', 'certificate']: schema['$defs'][name]['additionalProperties'] = False
jsonschema.Draft202012Validator.check_schema(schema)
for line in open(sys.argv[1]): jsonschema.Draft202012Validator(schema).validate(json.loads(line))
";

const VALIDATE_OCSF: &str = "
import json, sys, jsonschema, ocsf_json_schema as ocsf
events = [json.loads(line) for line in open(sys.argv[1])]
published = ocsf.OcsfJsonSchemaEmbedded(ocsf.get_ocsf_schema(version=events[0]['metadata']['version']))
for uid in {event['class_uid'] for event in events}:
    validator = jsonschema.Draft202012Validator(published.get_class_schema(published.lookup_class_name_from_uid(uid)))
    for event in events:
        if event['class_uid'] == uid: validator.validate(event)
";

/// Returns a site whose log has a real verifier's records, followed by one record of every kind.
fn logged() -> Site {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    let (worker, verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());
    worker.join().assert_success();
    worker.renew().assert_success();
    site.claimant("worker-1", &lab.host("198.18.0.66")).join().fails(3, "callback_unreachable");
    verifier.stop().assert_success();
    let mut chain =
        Chain::open(&sample::home(&site.path("audit"), "control-1"), Role::Verifier).unwrap();
    for event in Sample::of_fleet(9).every_event("text \u{e9}", &chain.head().clone()) {
        chain.record(event).unwrap();
    }
    site
}

fn python(script: &str, site: &Site, lines: &str) -> nodeproof_tests::Finished {
    site.write("lines", lines);
    Command::new(std::env::var("NODEPROOF_PYTHON").unwrap_or("python3".into()))
        .args(["-c", script])
        .arg(site.path("lines"))
        .arg(SCHEMA)
        .run()
}

#[test]
fn every_record_fits_the_schema_and_the_manual_has_every_event() {
    let site = logged();
    let text = site.audit_text();
    python(VALIDATE_RECORDS, &site, &text).assert_success();
    python(VALIDATE_RECORDS, &site, &text.replace("\"proven\"", "\"sure\"")).fails(1, "proven");

    let schema: Value = serde_json::from_str(&std::fs::read_to_string(SCHEMA).unwrap()).unwrap();
    let described = schema["allOf"]
        .as_array()
        .unwrap()
        .iter()
        .map(|case| case["if"]["properties"]["event"]["const"].to_string());
    let written: BTreeSet<_> = text
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["event"].to_string())
        .collect();
    assert_eq!(written, nodeproof_audit::Event::NAMES.map(|name| format!("{name:?}")).into());
    assert_eq!(described.collect::<BTreeSet<_>>(), written);
    let manual = include_str!("../../../../docs/audit-format.md");
    written.iter().for_each(|event| assert!(manual.contains(&event.replace('"', "`")), "{event}"));
    assert!(!site.run("audit query").assert_success().contains("a later release"));
}

#[test]
fn the_export_is_valid_ocsf() {
    let site = logged();
    let export = site.run("audit export --format OCSF").assert_success();
    python(VALIDATE_OCSF, &site, &export).assert_success();
    python(VALIDATE_OCSF, &site, &export.replace("\"severity_id\":1", "\"severity_id\":77"))
        .fails(1, "77");

    let events: Vec<Value> =
        export.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let findings = site.run("audit query --findings --json").json().as_array().unwrap().len();
    assert_eq!(events.len(), site.audit_text().lines().count() + findings);
    let refusal =
        events.iter().find(|event| event["status_code"] == "callback_unreachable").unwrap();
    assert_eq!(
        (&refusal["status_id"], &refusal["src_endpoint"]["ip"]),
        (&2.into(), &"198.18.0.66".into())
    );
}

#[test]
fn openssl_checks_a_record_s_signature_as_the_manual_says() {
    let (site, ssl) = (logged(), Openssl::default());
    let (text, key) = (site.audit_text(), site.path("audit.pub"));
    let (signed, rest) = text.lines().nth(2).unwrap().split_once(",\"sig\":\"").unwrap();
    std::fs::write(ssl.path("line"), signed).unwrap();
    std::fs::write(ssl.path("sig"), Bytes::try_from(rest[..88].to_owned()).unwrap().0).unwrap();
    ssl.run(&format!(
        "pkeyutl -verify -pubin -inkey {} -rawin -in line -sigfile sig",
        key.display()
    ));
    ssl.run(&format!("pkey -in {} -pubout -out derived", site.path("audit.key").display()));
    assert_eq!(ssl.read("derived"), site.read("audit.pub"));
}
