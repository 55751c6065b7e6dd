//! Reads an inventory in CSV, as spreadsheets save it.

use std::io::{Cursor, SeekFrom};

use csv::{Position, Reader, ReaderBuilder, StringRecord};
use ipnet::IpNet;
use nodeproof_config::yaml::Source;
use nodeproof_protocol::{Fingerprint, NodeName, parse_ip};
use nodeproof_system::Error;

use crate::builder::Builder;
use crate::row::{Cell, Line, Row, short, some};

pub const NO_HEADER: &str = "no line near the top has both a `name` and an `address` heading. Add \
                             such a line, with commas, semicolons or tabs between the headings";
/// At most this many lines of titles and notes may come before the headings.
const MAX_LINES_BEFORE_HEADER: usize = 20;
/// A spreadsheet has at most 16,384 columns, and an export of NetBox's about 50.
const MAX_HEADER_BYTES: usize = 256 * 1024;
/// Excel's limit for a cell is 32,767 characters.
const MAX_ROW_BYTES: usize = 1 << 20;
/// This marker is appended after the last line. If it is not parsed as a record of its own, a quote
/// was left open.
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

/// These are the accepted headings for each column, starting with the documented one. Only letters
/// and digits are compared.
const HEADINGS: [(Column, &[&str]); 8] = [
    (Column::Name, &["name", "node", "nodename", "servername"]),
    (Column::Hostname, &["hostname", "host", "fqdn"]),
    (
        Column::Address,
        &[
            "address",
            "ip",
            "ipaddress",
            "ipv4",
            "ipv4address",
            "nodeip",
            "internalip",
            "privateip",
            "primaryip",
            "primaryip4",
            "primaryipv4",
            "primaryipaddress",
        ],
    ),
    (Column::Ipv6, &["ipv6", "ip6", "ipv6address", "primaryip6", "primaryipv6"]),
    (Column::ExtraAddresses, &["extra_addresses"]),
    (Column::Group, &["group", "nodegroup", "hostgroup", "groupname"]),
    (Column::ProviderId, &["provider_id"]),
    (Column::EndorsementKey, &["endorsement_key"]),
];

pub struct Header {
    /// `line` is the header's line number, and `end` is the byte offset at which the rows start.
    line: u64,
    end: usize,
    delimiter: u8,
    headings: Vec<String>,
}

impl Header {
    pub fn find(text: &str) -> Option<Self> {
        let starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1));
        let starts = starts.take(MAX_LINES_BEFORE_HEADER + 1).zip(1..);
        let is_heading = |rest: &str| !rest.starts_with('\n') && !is_comment(rest);
        let lines = starts.filter(|(start, _)| is_heading(&text[*start..]));
        let mut tries =
            lines.flat_map(|line| [b',', b';', b'\t'].map(|delimiter| (line, delimiter)));
        tries.find_map(|((start, line), delimiter)| {
            let rest = &text[start..text.floor_char_boundary(start + MAX_HEADER_BYTES)];
            let (mut reader, mut record) = (reader(rest, delimiter), StringRecord::new());
            reader.read_record(&mut record).ok()?;
            let headings = Vec::from_iter(record.iter().map(|text| unquoted(text).to_owned()));
            let columns = Vec::from_iter(headings.iter().filter_map(|text| column(text)));
            let has = |wanted: [Column; 2]| columns.iter().any(|own| wanted.contains(own));
            let end = start + reader.position().byte() as usize;
            (has([Column::Name, Column::Hostname]) && has([Column::Address, Column::Ipv6]))
                .then_some(Self { line, end, delimiter, headings })
        })
    }

    pub fn read(&self, source: &Source, builder: &mut Builder) -> Result<(), Error> {
        let columns = self.columns().map_err(|problem| source.error_on(self.line, problem))?;
        let text = format!("{}\n{END}", source.text);
        let (mut reader, mut record) = (reader(&text, self.delimiter), StringRecord::new());
        let (mut start, mut counted, mut number, mut unaddressed) = (self.end, 0, 1, Vec::new());
        while start < source.text.len() {
            number += text[counted..start].matches('\n').count() as u64;
            counted = start;
            let (line, rest) = (Line::of(source, number), &text[start..]);
            let first_line = rest.split_inclusive('\n').next().unwrap_or_default();
            if first_line.len() > MAX_ROW_BYTES {
                return Err(line.error("this line is over the limit of 1 MiB"));
            }
            // Comments are skipped before parsing, because the parser would let a quote in a
            // comment swallow the following rows.
            if first_line.trim().is_empty() || self.is_skipped(&columns, first_line, &line)? {
                start += first_line.len();
                continue;
            }
            if reader.position().byte() != start as u64 {
                let position = Position::new().set_byte(start as u64).clone();
                reader
                    .seek_raw(SeekFrom::Start(start as u64), position)
                    .map_err(|cause| line.error(cause))?;
            }
            reader.read_record(&mut record).map_err(|cause| line.error(cause))?;
            start = reader.position().byte() as usize;
            let raw = &text[counted..start];
            if raw.trim_end().contains('\n')
                && !raw.ends_with(END)
                && !has_paired_quotes(raw, self.delimiter)
            {
                return Err(line.error(
                    "a quote on this line is not closed, and would swallow the next rows; close it",
                ));
            }
            let cells = Vec::from_iter(record.iter().map(unquoted));
            match self.row(&columns, &cells, &line).map_err(|problem| line.error(problem))? {
                Some(row) if row.addresses.is_empty() => {
                    if row.name.text.parse::<NodeName>().is_ok() {
                        builder.add_unaddressed(&row.name)?;
                    }
                    unaddressed.push(row.name.text);
                }
                Some(row) => builder.add(&row)?,
                None => {}
            }
        }
        if !unaddressed.is_empty() {
            let names = Vec::from_iter(unaddressed.iter().map(String::as_str));
            builder.note(format!("these rows have no address, and cannot join: {}", some(&names)));
        }
        let ignored = self
            .headings
            .iter()
            .zip(&columns)
            .filter(|(text, column)| column.is_none() && !text.is_empty());
        let ignored = Vec::from_iter(ignored.map(|(text, _)| text.as_str()));
        if !ignored.is_empty() {
            builder.note(format!("columns that are not read: {}", some(&ignored)));
        }
        Ok(())
    }

    /// Returns whether the line is a comment. A `#` may also start a value in an ignored first
    /// column. Such a line is an error if it contains an IP address: skipping it could deny a
    /// machine, and reading it could admit one.
    fn is_skipped(
        &self,
        columns: &[Option<Column>],
        text: &str,
        line: &Line,
    ) -> Result<bool, Error> {
        let Some(rest) = text.trim_start_matches(' ').strip_prefix('#') else { return Ok(false) };
        if rest.starts_with([' ', '\n']) {
            return Ok(true);
        }
        let cells = Vec::from_iter(rest.trim_end().split(char::from(self.delimiter)).map(unquoted));
        if is_formula_error(cells[0]) {
            return Ok(false);
        }
        let is_address = |cell: &&str| cell.split([' ', '/']).any(|word| parse_ip(word).is_ok());
        match columns[0].is_none() && cells.iter().any(is_address) {
            true => Err(line.error("this may be a row or a comment. Put the first value in quotes, or a blank after the #")),
            false => Ok(true),
        }
    }

    /// Maps the headings to columns. Unknown columns are ignored, so a heading that is close to a
    /// known one is an error: a typo in `endorsement_key` would let machines join with no TPM.
    fn columns(&self) -> Result<Vec<Option<Column>>, String> {
        let mut columns: Vec<_> = self.headings.iter().map(|text| column(text)).collect();
        // If there is no name column, `hostname` serves as the name, and any `fqdn` column then
        // gives the host name.
        let hostname = self
            .headings
            .iter()
            .position(|text| matches!(plain(text).as_str(), "hostname" | "host"));
        if let Some(at) = hostname.or(columns.iter().position(|own| *own == Some(Column::Hostname)))
            && !columns.contains(&Some(Column::Name))
        {
            columns[at] = Some(Column::Name);
        }
        let missing = HEADINGS.iter().filter(|(own, _)| !columns.contains(&Some(*own)));
        let missing = Vec::from_iter(missing.flat_map(|(_, names)| names.iter().copied()));
        for (at, heading) in self.headings.iter().enumerate() {
            if let Some(first) =
                columns[at].and_then(|_| columns[..at].iter().position(|own| *own == columns[at]))
                && !columns[at].is_some_and(Column::is_an_address)
            {
                let both = some(&[&self.headings[first], heading]);
                return Err(format!(
                    "the columns {both} mean the same. Rename the one that nodeproof should not read"
                ));
            }
            if columns[at].is_some() {
                continue;
            }
            let is_near = |name: &&str| {
                name.len() > 4
                    && heading.len() < 64
                    && strsim::damerau_levenshtein(&plain(name), &plain(heading))
                        <= 1 + name.len() / 12
            };
            if let Some(meant) = missing.iter().copied().find(is_near) {
                return Err(format!(
                    "the heading \"{}\" is nearly {meant:?}. Correct it, or rename the column",
                    short(heading)
                ));
            }
        }
        Ok(columns)
    }

    /// Returns `None` for an empty row. A row with no address is returned, not rejected.
    fn row(
        &self,
        columns: &[Option<Column>],
        cells: &[&str],
        line: &Line,
    ) -> Result<Option<Row>, String> {
        if cells.iter().any(|cell| cell.ends_with(END)) {
            return Err("a quote that opens here is never closed".into());
        } else if cells.iter().all(|cell| cell.is_empty()) {
            return Ok(None);
        } else if cells.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
            return Err("this line has more values than there are headings. Put a value that has the separator in quotes".into());
        } else if cells.iter().zip(columns).any(|(cell, column)| {
            column.is_none() && cell.starts_with("sha256:") && cell.parse::<Fingerprint>().is_ok()
        }) {
            return Err("a key's hash is in a column that is not read. If it is the TPM's, name that column endorsement_key; otherwise remove the prefix sha256:".into());
        }
        // NetBox shows a dash for a value that is not set.
        let filled = cells
            .iter()
            .zip(columns)
            .zip(&self.headings)
            .filter(|((text, _), _)| !["", "\u{2014}"].contains(text));
        let of = |wanted| filled.clone().filter(move |((_, column), _)| **column == Some(wanted));
        let one = |wanted| of(wanted).next().map(|((text, _), _)| line.cell(*text));
        let mut addresses = Vec::<(Cell, &str)>::new();
        for ((text, _), heading) in of(Column::Address).chain(of(Column::Ipv6)) {
            for cell in several_addresses(text, line) {
                let address = parse_ip(&cell.text).ok();
                let is_of_its_family = |(earlier, _): &&(Cell, &str)| {
                    parse_ip(&earlier.text).ok().map(|own| own.is_ipv4())
                        == address.map(|own| own.is_ipv4())
                };
                match addresses.iter().find(is_of_its_family) {
                    Some((earlier, _))
                        if address.is_some() && parse_ip(&earlier.text).ok() == address => {}
                    Some((_, other)) if other != heading => {
                        return Err(format!(
                            "the columns {} have different addresses. Rename the one that nodeproof should not read",
                            some(&[other, heading])
                        ));
                    }
                    _ => addresses.push((cell, heading)),
                }
            }
        }
        let has_address_cell =
            columns.iter().take(cells.len()).flatten().any(|own| own.is_an_address());
        let name = match one(Column::Name) {
            _ if !has_address_cell => return Err("this line ends before its address".into()),
            Some(name) => name,
            None if addresses.is_empty() => return Ok(None),
            None => return Err("this line has no name. Give it one, or start it with #".into()),
        };
        // IPv4 is put first, because NetBox's primary IP column has the IPv6 address of a device
        // that has both.
        let mut addresses = Vec::from_iter(addresses.into_iter().map(|(cell, _)| cell));
        if of(Column::Address).count() > 1 {
            addresses.sort_by_key(|cell| cell.text.contains(':'));
        }
        Ok(Some(Row {
            hostname: one(Column::Hostname),
            addresses,
            extra_addresses: of(Column::ExtraAddresses)
                .flat_map(|((text, _), _)| several_addresses(text, line))
                .collect(),
            group: one(Column::Group),
            provider_id: one(Column::ProviderId),
            endorsement_key: one(Column::EndorsementKey),
            ..Row::named(name)
        }))
    }
}

impl Column {
    fn is_an_address(self) -> bool {
        matches!(self, Self::Address | Self::Ipv6)
    }
}

/// Splits a cell into addresses, and strips the prefix length that NetBox adds. A network address
/// keeps its prefix length, so that it is rejected later.
fn several_addresses(text: &str, line: &Line) -> impl Iterator<Item = Cell> {
    let parts = text.split(|c: char| c.is_whitespace() || ",;".contains(c));
    parts.filter(|part| !part.is_empty()).map(|part| match part.parse::<IpNet>() {
        Ok(net) if net.addr() != net.network() || net.max_prefix_len() - net.prefix_len() <= 1 => {
            line.cell(net.addr().to_string())
        }
        _ => line.cell(part),
    })
}

/// Whether a line above the rows is a comment. A `#` that is a whole heading does not start one.
fn is_comment(text: &str) -> bool {
    let rest = text.trim_start_matches(' ').strip_prefix('#');
    rest.is_some_and(|rest| !rest.starts_with([',', ';', '\t']))
}

/// Whether `text` is what follows the `#` of a spreadsheet's formula error, such as `#N/A`, in any
/// language.
fn is_formula_error(text: &str) -> bool {
    let is_upper_case = !text.contains(|c: char| c.is_lowercase() || c == '.' || c == ' ');
    // "Not available" is the only one that may end in neither mark.
    let not_available = ["N/A", "N/B", "N/D", "I/T", "NV", "NB", "SAKNAS", "\u{41d}/\u{414}"];
    let is_marked = text.ends_with(['!', '?']) || not_available.contains(&text);
    is_upper_case && is_marked
}

fn reader(text: &str, delimiter: u8) -> Reader<Cursor<&str>> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(Cursor::new(text))
}

/// Returns whether each closing quote ends its cell. The parser goes on if one does not.
fn has_paired_quotes(row: &str, delimiter: u8) -> bool {
    let ends_cell = |after: &str| {
        after
            .trim_start_matches(' ')
            .bytes()
            .next()
            .is_none_or(|next| [delimiter, b'\r', b'\n'].contains(&next))
    };
    row.matches('"').count().is_multiple_of(2) && row.split('"').skip(2).step_by(2).all(ends_cell)
}

/// Strips the quotes that the parser keeps when a space comes before a quoted value.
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
