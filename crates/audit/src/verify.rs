//! Checking a log. With a head that was kept elsewhere, this also finds a chain that was cut short,
//! deleted or written anew.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::chain::FILE_SUFFIX;
use crate::line::{Line, MAX_LINE_BYTES};
use crate::{Error, Head};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize)]
#[serde(into = "String")]
pub enum Damage {
    #[error("is not an audit record")]
    NotARecord,
    #[error("has format version {0}, which this release does not know")]
    UnknownVersion(u32),
    #[error("was edited: it does not match its hash")]
    Edited,
    #[error("is record {found}: records were removed, repeated or moved")]
    OutOfOrder { found: u64 },
    #[error("does not follow the record before it: one of the two was replaced")]
    BrokenLink,
    #[error("differs from the head that was given: the chain was written anew up to here")]
    Rewritten,
    #[error("is missing: the head that was given is at record {head}")]
    CutShort { head: u64 },
}

impl From<Damage> for String {
    fn from(damage: Damage) -> Self {
        damage.to_string()
    }
}

#[derive(Debug, Serialize)]
pub struct ChainReport {
    pub file: PathBuf,
    /// The last good record. Its `seq` is their number.
    pub head: Head,
    /// How many good records there are of each event.
    pub events: BTreeMap<String, u64>,
    /// What is wrong with the line after `head`.
    pub damage: Option<Damage>,
    /// Whether the file ends in part of a line, as after a crash or during a write.
    pub torn_tail: bool,
}

/// Checks one file, or every `*.jsonl` in a folder, and that each of `heads` is in its chain.
pub fn verify(path: &Path, heads: &[Head]) -> Result<Vec<ChainReport>, Error> {
    let io = |path: &Path| {
        let path = path.to_owned();
        |cause| Error::Io { path, cause }
    };
    let mut reports = Vec::new();
    for file in files(path).map_err(io(path))? {
        reports.push(verify_file(&file, heads).map_err(io(&file))?);
    }
    for head in heads {
        if !reports.iter().any(|report| report.head.chain == head.chain) {
            let mut deleted = ChainReport::new(path.join(head.chain.clone() + FILE_SUFFIX));
            deleted.damage = Some(Damage::CutShort { head: head.seq });
            reports.push(deleted);
        }
    }
    Ok(reports)
}

/// The chains' files in a folder, or the one file that `path` is.
pub fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.metadata()?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files: Vec<_> =
        path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "jsonl"));
    files.sort();
    Ok(files)
}

fn verify_file(file: &Path, heads: &[Head]) -> io::Result<ChainReport> {
    let mut report = ChainReport::new(file.to_owned());
    let mut reader = BufReader::new(File::open(file)?);
    let mut line = Vec::new();
    while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        if !line.ends_with(b"\n") && (line.len() as u64) < MAX_LINE_BYTES {
            report.torn_tail = true;
            break;
        }
        if let Err(damage) = report.advance(&line, heads) {
            report.damage = Some(damage);
            return Ok(report);
        }
        line.clear();
    }
    let beyond = |head: &&Head| head.chain == report.head.chain && head.seq > report.head.seq;
    report.damage = heads.iter().find(beyond).map(|head| Damage::CutShort { head: head.seq });
    Ok(report)
}

impl ChainReport {
    fn new(file: PathBuf) -> Self {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let head = Head::start(name.strip_suffix(FILE_SUFFIX).unwrap_or(&name));
        Self { file, head, events: BTreeMap::new(), damage: None, torn_tail: false }
    }

    fn advance(&mut self, line: &[u8], heads: &[Head]) -> Result<(), Damage> {
        let Line { head, prev, event } = Line::parse(line)?;
        if self.head.seq == 0 {
            // The records name the chain, so that a copy under another file name verifies too.
            self.head = Head::start(&head.chain);
        }
        if head.seq != self.head.seq + 1 {
            return Err(Damage::OutOfOrder { found: head.seq });
        }
        if (prev, &head.chain) != (self.head.hash, &self.head.chain) {
            return Err(Damage::BrokenLink);
        }
        if heads
            .iter()
            .any(|kept| (&kept.chain, kept.seq) == (&head.chain, head.seq) && *kept != head)
        {
            return Err(Damage::Rewritten);
        }
        *self.events.entry(event).or_default() += 1;
        self.head = head;
        Ok(())
    }
}
