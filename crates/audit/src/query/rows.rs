//! This module streams records as a table, JSON or CSV.

use std::io::{self, Write};

use nodeproof_protocol::printable;

use super::summary::clause;
use super::{Finding, ocsf};
use crate::{Record, ascii};

const COLUMNS: [&str; 17] = [
    "time",
    "id",
    "event",
    "node",
    "instance",
    "group",
    "source",
    "proven",
    "reason",
    "finding",
    "what",
    "user",
    "serials",
    "expires_at",
    "replica",
    "chain",
    "seq",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    /// The output is a single JSON array.
    Json,
    JsonLines,
    Csv,
    /// The output has one OCSF event per line.
    Ocsf,
}

pub struct Rows<W> {
    out: W,
    format: Format,
    pub count: u64,
}

impl<W: Write> Rows<W> {
    pub fn start(mut out: W, format: Format) -> io::Result<Self> {
        match format {
            Format::Json => out.write_all(b"[")?,
            Format::Csv => write!(out, "{}\r\n", COLUMNS.join(","))?,
            Format::Table | Format::JsonLines | Format::Ocsf => {}
        }
        Ok(Self { out, format, count: 0 })
    }

    /// Writes one row. `record` must be the parsed form of `line`.
    pub fn add(&mut self, record: &Record, line: &[u8]) -> io::Result<()> {
        let (out, is_first) = (&mut self.out, self.count == 0);
        self.count += 1;
        let json = || ascii(String::from_utf8_lossy(line).trim_end()).into_owned();
        match self.format {
            Format::Table => {
                if is_first {
                    table_row(out, ["TIME", "ID", "EVENT", "NODE", "SOURCE", "WHAT"])?;
                }
                let source = record.source().map_or("-".into(), |source| source.ip().to_string());
                let (time, node) = (format!("{:.0}", record.time), record.subject().unwrap_or("-"));
                table_row(out, [&time, &record.id, &record.name, node, &source, &record.headline()])
            }
            Format::Json => write!(out, "{}\n{}", if is_first { "" } else { "," }, json()),
            Format::JsonLines => writeln!(out, "{}", json()),
            Format::Csv => {
                let mut row = csv::WriterBuilder::new()
                    .terminator(csv::Terminator::CRLF)
                    .buffer_capacity(1024)
                    .from_writer(Vec::new());
                row.write_record(cells(record).map(|cell| escape_formulas(&cell)))?;
                out.write_all(&row.into_inner().map_err(|error| error.into_error())?)
            }
            Format::Ocsf => ocsf::events(record, line)
                .try_for_each(|event| writeln!(out, "{}", ascii(&event.to_string()))),
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    pub fn finish(mut self) -> io::Result<()> {
        if self.format == Format::Json {
            self.out.write_all(b"\n]\n")?;
        }
        self.flush()
    }
}

/// The columns have fixed widths, so that a row can be printed before later rows are read.
fn table_row(out: &mut impl Write, cells: [&str; 6]) -> io::Result<()> {
    let [time, id, event, node, source, what] = cells.map(printable);
    writeln!(out, "{time:20}  {id:24}  {event:9}  {node:20}  {source:15}  {what}")
}

fn cells(record: &Record) -> [String; COLUMNS.len()] {
    let text = |field: Option<&str>| clause("", field);
    [
        record.time.to_string(),
        record.id.clone(),
        record.name.clone(),
        text(record.node()),
        text(record.instance()),
        text(record.group()),
        clause("", record.source().map(|source| source.ip())),
        clause("", record.attempt().map(|attempt| attempt.proven)),
        text(record.reason()),
        clause("", Finding::of(record).map(Finding::title)),
        record.headline(),
        text(record.user()),
        record.all_certificates().map(|one| one.serial.as_str()).collect::<Vec<_>>().join(" "),
        clause("", record.all_certificates().map(|one| one.expires_at).min()),
        record.replica.clone(),
        record.chain.clone(),
        record.seq.to_string(),
    ]
}

/// Escapes a cell so that a spreadsheet does not run it as a formula. A spreadsheet may split cells
/// on `;`, or on a quoted `,`, so the text after each of them is escaped too.
fn escape_formulas(cell: &str) -> String {
    let defuse =
        |part: &str| match part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']) {
            true => format!("'{part}"),
            false => part.into(),
        };
    printable(cell).split_inclusive([',', ';']).map(defuse).collect()
}
