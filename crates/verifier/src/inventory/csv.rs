//! The inventory as a spreadsheet saves it.

use csv::{ReaderBuilder, StringRecord};
use nodeproof_protocol::Fingerprint;

use super::machines::{Cell, Row, some};
use crate::Error;
use crate::yaml::Source;

pub const NO_HEADER: &str = "no line near the top has both a `name` and an `address` heading. Add \
                             such a line, with commas, semicolons or tabs between the headings";
/// Titles and notes above the headings.
const MOST_LINES_ABOVE: usize = 20;
/// Follows the last line. If it is not a record of its own, a quote was left open.
const END: &str = "\u{1}";

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Name,
    Hostname,
    Address,
    Ipv6,
    ExtraAddresses,
    Group,
    ProviderId,
    EndorsementKey,
}

/// Only their letters and digits count. The first is the documented one.
const HEADINGS: [(Column, &[&str]); 8] = [
    (Column::Name, &["name", "node", "nodename", "servername"]),
    (Column::Hostname, &["hostname", "host", "fqdn"]),
    (
        Column::Address,
        &["address", "ip", "ipaddress", "ipv4", "ipv4address", "nodeip", "internalip", "privateip"],
    ),
    (Column::Ipv6, &["ipv6", "ip6", "ipv6address"]),
    (Column::ExtraAddresses, &["extra_addresses"]),
    (Column::Group, &["group", "nodegroup", "hostgroup", "groupname"]),
    (Column::ProviderId, &["provider_id"]),
    (Column::EndorsementKey, &["endorsement_key"]),
];

pub struct Header {
    /// How many lines are above it.
    above: usize,
    delimiter: u8,
    headings: Vec<String>,
}

impl Header {
    pub fn find(text: &str) -> Option<Self> {
        let lines = text
            .lines()
            .take(MOST_LINES_ABOVE + 1)
            .enumerate()
            .filter(|(_, line)| !is_comment(line));
        let mut tries =
            lines.flat_map(|line| [b',', b';', b'\t'].map(|delimiter| (line, delimiter)));
        tries.find_map(|((above, line), delimiter)| {
            let record = records(line, delimiter).next()?;
            let header = Self {
                above,
                delimiter,
                headings: record.iter().map(|text| unquoted(text).to_owned()).collect(),
            };
            let has = |wanted: [Column; 2]| {
                header
                    .headings
                    .iter()
                    .filter_map(|text| column(text))
                    .any(|own| wanted.contains(&own))
            };
            (has([Column::Name, Column::Hostname]) && has([Column::Address, Column::Ipv6]))
                .then_some(header)
        })
    }

    /// With notes.
    pub fn rows(&self, source: &Source) -> Result<(Vec<Row>, Vec<String>), Error> {
        let columns =
            self.columns().map_err(|problem| source.error_on(self.above as u64 + 1, problem))?;
        // Before parsing: a quote in a comment would swallow the rows after it.
        let body = source
            .text
            .split_inclusive('\n')
            .skip(self.above + 1)
            .map(|line| if is_comment(line) { "\n" } else { line });
        let body: String = body.chain(["\n", END]).collect();
        let (mut rows, mut line, mut counted) = (Vec::new(), self.above as u64 + 2, 0);
        for record in records(&body, self.delimiter) {
            // A record's position is before the empty lines that precede it.
            let start = record.position().map_or(0, |at| at.byte() as usize);
            let start = body.len() - body[start..].trim_start_matches('\n').len();
            line += body[counted..start].matches('\n').count() as u64;
            counted = start;
            let cells: Vec<_> = record.iter().map(unquoted).collect();
            if cells == [END] || cells.iter().all(|cell| cell.is_empty()) {
                continue;
            }
            rows.push(
                row(&columns, &cells, line).map_err(|problem| source.error_on(line, problem))?,
            );
        }
        let ignored = self
            .headings
            .iter()
            .zip(&columns)
            .filter(|(text, column)| column.is_none() && !text.is_empty());
        let ignored: Vec<_> = ignored.map(|(text, _)| text.as_str()).collect();
        Ok((
            rows,
            Vec::from_iter(
                (!ignored.is_empty())
                    .then(|| format!("columns that are not read: {}", some(&ignored))),
            ),
        ))
    }

    /// Columns of the operator's own are ignored, so one that is nearly ours is an error: a slip in
    /// `endorsement_key` would let machines in with no TPM.
    fn columns(&self) -> Result<Vec<Option<Column>>, String> {
        let mut columns: Vec<_> = self.headings.iter().map(|text| column(text)).collect();
        // With no name, `hostname` is that, and an `fqdn` beside it says more.
        let hostname = self
            .headings
            .iter()
            .position(|text| matches!(plain(text).as_str(), "hostname" | "host"));
        if let Some(at) = hostname.or(columns.iter().position(|own| *own == Some(Column::Hostname)))
            && !columns.contains(&Some(Column::Name))
        {
            columns[at] = Some(Column::Name);
        }
        for (at, heading) in self.headings.iter().enumerate() {
            if let Some(first) =
                columns[..at].iter().position(|own| own.is_some() && *own == columns[at])
            {
                return Err(format!(
                    "the columns {:?} and {heading:?} mean the same. Rename the one that nodeproof should not read",
                    self.headings[first]
                ));
            }
            let is_near = |name: &&str| {
                name.len() > 4
                    && strsim::damerau_levenshtein(&plain(name), &plain(heading))
                        <= 1 + name.len() / 12
            };
            let mut missing = HEADINGS
                .iter()
                .filter(|(own, _)| !columns.contains(&Some(*own)))
                .flat_map(|(_, names)| names.iter().copied());
            if let (None, Some(meant)) = (columns[at], missing.find(is_near)) {
                return Err(format!(
                    "the heading {heading:?} is nearly {meant:?}. Correct it, or rename the column"
                ));
            }
        }
        Ok(columns)
    }
}

fn row(columns: &[Option<Column>], cells: &[&str], line: u64) -> Result<Row, &'static str> {
    if cells.iter().any(|cell| cell.ends_with(END)) {
        return Err("a quote that opens here is never closed");
    }
    if cells.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
        return Err(
            "this line has more values than there are headings. Put a value that has the separator in quotes",
        );
    }
    if cells[0].starts_with('#') {
        return Err("this may be a row or a comment. Drop the #, or put a blank after it");
    }
    if cells
        .iter()
        .zip(columns)
        .any(|(cell, column)| column.is_none() && cell.parse::<Fingerprint>().is_ok())
    {
        return Err(
            "a key's hash is in a column that is not read. If it is the TPM's, head that column endorsement_key; else drop its sha256:",
        );
    }
    let text = |wanted| {
        cells
            .get(columns.iter().position(|own| *own == Some(wanted))?)
            .filter(|text| !text.is_empty())
    };
    let cell = |text: &str| Cell { text: text.into(), line };
    let one = |wanted| text(wanted).map(|text| cell(text));
    let several = |wanted| {
        let parts = text(wanted)
            .into_iter()
            .flat_map(|text| text.split(|c: char| c.is_whitespace() || ",;".contains(c)));
        parts.filter(|part| !part.is_empty()).map(cell)
    };
    Ok(Row {
        name: one(Column::Name).ok_or("this line has no name. Give it one, or start it with #")?,
        hostname: one(Column::Hostname),
        addresses: several(Column::Address).chain(several(Column::Ipv6)).collect(),
        extra_addresses: several(Column::ExtraAddresses).collect(),
        group: one(Column::Group),
        provider_id: one(Column::ProviderId),
        endorsement_key: one(Column::EndorsementKey),
    })
}

/// A spreadsheet may head a column `#`, and number its rows `#1`.
fn is_comment(line: &str) -> bool {
    line.trim_start()
        .strip_prefix('#')
        .is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit() || ",;\t".contains(c)))
}

/// Reading from text, with no fixed width, has nothing to fail on.
fn records(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(text.as_bytes())
        .into_records()
        .map_while(Result::ok)
}

/// The parser keeps the quotes of a value that follows a blank.
fn unquoted(text: &str) -> &str {
    let text = text.trim();
    text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).map_or(text, str::trim)
}

fn column(heading: &str) -> Option<Column> {
    let wanted = plain(heading);
    HEADINGS
        .iter()
        .find(|(_, names)| names.iter().any(|name| plain(name) == wanted))
        .map(|(column, _)| *column)
}

fn plain(heading: &str) -> String {
    heading.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}
