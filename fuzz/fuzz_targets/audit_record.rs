//! Passes forged audit records through every output format. A record must not be able to inject
//! control characters into a terminal, or tags into the HTML report.
#![no_main]

use jiff::Timestamp;
use nodeproof_audit::Record;
use nodeproof_audit::query::explain::{self, NodeHistory};
use nodeproof_audit::query::report::{Integrity, Report};
use nodeproof_audit::query::{Format, Rows};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn assert_harmless(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut life, mut report) = (NodeHistory::default(), Report::new(NOW));
    for line in bytes.split(|byte| *byte == b'\n') {
        let Some(record) = Record::parse(line) else { continue };
        for format in [Format::Table, Format::JsonLines, Format::Csv, Format::Ocsf] {
            let mut out = Vec::new();
            Rows::start(&mut out, format).unwrap().add(&record, line).unwrap();
            assert_harmless(&String::from_utf8(out).unwrap().replace("\r\n", "\n"));
        }
        assert_harmless(&explain::record(&record, None));
        life.add(record.clone());
        report.add(record);
    }
    assert_harmless(&life.render("node", NOW));
    let marks = |report: &Report| {
        let integrity = Integrity { is_intact: None, lines: Vec::new() };
        report.to_html("", &integrity).matches('<').count()
    };
    assert_eq!(marks(&report), marks(&Report::new(NOW)));
});
