//! Tells an inventory's encoding and format from what is in it. Its name only breaks a tie.

use std::path::Path;

use super::machines::{Machines, Rules};
use super::{ansible, csv, native};
use crate::Error;
use crate::yaml::Source;

pub fn parse(path: &Path, bytes: &[u8], rules: &Rules) -> Result<Machines, Error> {
    if bytes.starts_with(b"PK\x03\x04") {
        return Err(Error::file(path, "this is a workbook or an archive; save it as CSV"));
    }
    let source = &Source::new(path, decode(bytes));
    let mut lines = source
        .text
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with(['#', ';']));
    let Some(first) = lines.clone().next() else {
        return Err(source.error_on(1, "no machine and no heading is here. The file is empty, or all comments; for nobody, write `nodes: []`"));
    };
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_named = |extensions: &[&str]| extensions.iter().any(|own| extension == *own);
    let has_key = first.split_whitespace().next().is_some_and(|word| word.ends_with(':'));
    let looks_like_yaml =
        has_key || first.starts_with(['{', '-', '%']) || first.starts_with("nodes:");

    let (rows, notes) = if let Some(header) = csv::Header::find(&source.text) {
        header.rows(source)?
    } else if is_named(&["csv", "tsv"])
        || !looks_like_yaml && !first.contains(['=', '[']) && first.contains([',', ';'])
    {
        return Err(source.error_on(1, csv::NO_HEADER));
    } else if !looks_like_yaml
        && (first.starts_with('[') || first.contains('=') || !is_named(&["yaml", "yml", "json"]))
    {
        ansible::from_ini(source)?.rows(source, rules)?
    } else if lines.any(has_ansible_key) {
        ansible::from_yaml(source)?.rows(source, rules)?
    } else {
        (native::rows(source)?, Vec::new())
    };
    let mut machines = Machines::of(rows, source, rules)?;
    machines.notes = notes;
    Ok(machines)
}

fn has_ansible_key(line: &str) -> bool {
    let code = line.split(" #").next().unwrap_or_default();
    ["hosts:", "children:", "\"hosts\":", "\"children\":"].iter().any(|key| code.contains(key))
}

/// Every value that is read is ASCII. So a note in some code page does no harm, and a name in one is
/// refused later, with its line.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |read: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &bytes.as_chunks().0.iter().map(|pair| read(*pair)).collect::<Vec<_>>(),
        )
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}
