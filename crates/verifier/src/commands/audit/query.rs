//! `audit query` and `audit export` print records as they are read.

use std::io::{self, BufWriter, IsTerminal};
use std::time::Duration;

use indicatif::ProgressBar;
use nodeproof_audit::Cursor;
use nodeproof_audit::query::{Filter, Format, Rows};
use nodeproof_protocol::ReasonCode;
use nodeproof_system::Error;
use tokio::task::block_in_place;

use super::{Log, print_to_stderr, progress};

const POLL: Duration = Duration::from_millis(250);
/// This error stops the query when stdout is closed, as by `head`. It is not reported as a failure.
const STDOUT_CLOSED: &str = "the reader has seen enough";

pub fn run(
    log: &Log,
    filter: &Filter,
    format: Format,
    last: Option<usize>,
    follow: bool,
) -> Result<(), Error> {
    match print(log, filter, format, last, follow) {
        Err(Error::Failed(cause)) if cause == STDOUT_CLOSED => Ok(()),
        result => result,
    }
}

fn print(
    log: &Log,
    filter: &Filter,
    format: Format,
    last: Option<usize>,
    follow: bool,
) -> Result<(), Error> {
    let out = BufWriter::with_capacity(64 * 1024, io::stdout());
    let (mut rows, mut cursor) =
        (Rows::start(out, format).map_err(print_error)?, Cursor::default());
    // A progress bar would be drawn over the rows.
    let is_in_the_way = io::stdout().is_terminal() && last.is_none();
    let bar =
        if is_in_the_way { ProgressBar::hidden() } else { progress("reading", &[log.sources()])? };
    let mut held = Vec::new();
    match last {
        Some(count) => {
            cursor = block_in_place(|| log.sources().end())?;
            held = log.last(count, &cursor, filter, &bar)?;
        }
        None => log.each_past(&mut cursor, filter, &bar, |record, line| {
            rows.add(&record, line).map_err(print_error)
        })?,
    }
    drop(bar);
    held.iter().try_for_each(|(record, line)| rows.add(record, line)).map_err(print_error)?;
    if !follow {
        if rows.count == 0 {
            print_to_stderr(&format!(
                "No record matches.{}",
                filter.reason.as_deref().and_then(likely_reason).unwrap_or_default()
            ));
        }
        return rows.finish().map_err(print_error);
    }
    loop {
        rows.flush().map_err(print_error)?;
        std::thread::sleep(POLL);
        log.each_past(&mut cursor, filter, &ProgressBar::hidden(), |record, line| {
            rows.add(&record, line).map_err(print_error)
        })?;
    }
}

fn likely_reason(typed: &str) -> Option<String> {
    let likeness = |code: &&str| (1000.0 * strsim::jaro_winkler(code, typed)) as u32;
    let nearest = ReasonCode::ALL.iter().map(|code| code.as_str()).max_by_key(likeness)?;
    (850..1000).contains(&likeness(&nearest)).then(|| format!(" Did you mean --reason {nearest}?"))
}

fn print_error(cause: io::Error) -> Error {
    Error::Failed(match cause.kind() {
        io::ErrorKind::BrokenPipe => STDOUT_CLOSED.into(),
        _ => format!("cannot print the result: {cause}"),
    })
}
