//! Replays the measurement list of Linux's Integrity Measurement Architecture (IMA), and judges it.
//!
//! A quote of PCR 10 covers each entry's data and the entries' order. It does not cover a template's name,
//! and the path in the data is only what the process called the file. So nothing passes by either.

mod policy;

use serde::{Deserialize, Serialize};

pub use self::policy::{FileDigest, Findings, Policy, Rules};
use crate::reader::Reader;
use crate::{Boot, Result, Sha256, ensure, error};

pub const PCR: u8 = 10;
/// This is about 100,000 entries. A host that measures only programs and modules has a few thousand.
pub const MAX_BYTES: usize = 12 << 20;
/// The kernel extends the PCR with this for a violation.
const VIOLATION: Sha256 = Sha256([0xff; 32]);

/// How far a list has been replayed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub bytes: u64,
    pub value: Sha256,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry<'a> {
    File {
        digest: FileDigest,
        path: &'a [u8],
        signature: &'a [u8],
    },
    /// A file was measured while it was open for writing, so its digest may not be of what was used. No
    /// quote covers anything else that the list says of a violation.
    Violation,
}

/// One record of the binary list.
struct Record<'a> {
    pcr: u32,
    is_violation: bool,
    data: &'a [u8],
}

impl Position {
    pub const START: Self = Self { bytes: 0, value: Sha256::ZERO };

    /// Replays `list`, which goes on from here, until PCR 10 has the value `quoted`. Returns the entries up
    /// to there. The kernel logs before it extends, so the list may have more, which a later quote covers.
    pub fn advance(self, list: &[u8], quoted: Sha256) -> Result<(Self, Vec<Entry<'_>>)> {
        let (mut entries, mut steps, mut position) = (Vec::new(), self.steps(list)?, self);
        while position.value != quoted {
            let step = steps.next().ok_or_else(|| error!("the IMA list does not lead to the quoted PCR 10: it was cut, reordered or edited, or the kernel is older than 5.8"))?;
            let record;
            (position, record) = step?;
            entries.push(record.entry()?);
        }
        Ok((position, entries))
    }

    /// Returns each value that PCR 10 has while `list` is replayed from here.
    pub fn values(self, list: &[u8]) -> impl Iterator<Item = Sha256> {
        self.steps(list).into_iter().flatten().map_while(|step| Some(step.ok()?.0.value))
    }

    fn steps(self, list: &[u8]) -> Result<impl Iterator<Item = Result<(Self, Record<'_>)>>> {
        ensure!(list.len() <= MAX_BYTES, "the IMA list has more than {MAX_BYTES} bytes");
        let (mut reader, mut value) = (Reader::new("the IMA list", list), self.value);
        Ok(std::iter::from_fn(move || {
            while !reader.rest().is_empty() {
                let record = match Record::read(&mut reader) {
                    Ok(record) => record,
                    Err(problem) => return Some(Err(problem)),
                };
                // An IMA policy can send entries to another PCR. One that is only labelled so breaks the replay.
                if record.pcr == u32::from(PCR) {
                    value = value.extended(if record.is_violation {
                        VIOLATION
                    } else {
                        Sha256::of(record.data)
                    });
                    return Some(Ok((
                        Self {
                            bytes: self.bytes + (list.len() - reader.rest().len()) as u64,
                            value,
                        },
                        record,
                    )));
                }
            }
            None
        }))
    }
}

/// Returns a whole list's entries after `boot_aggregate`, with no quote to verify them.
pub fn files_in(list: &[u8]) -> Result<Vec<Entry<'_>>> {
    Position::START.steps(list)?.skip(1).map(|step| step?.1.entry()).collect()
}

/// Checks that a list's first entries tie it to this boot and show that IMA is at work. Returns the rest.
pub fn after_boot_aggregate<'e, 'a>(
    entries: &'e [Entry<'a>],
    boot: &Boot,
) -> Result<&'e [Entry<'a>]> {
    let Some((Entry::File { digest, .. }, files)) = entries.split_first() else {
        return Err(error!(
            "the machine has no IMA list; its kernel needs IMA and the TPM's driver built in"
        ));
    };
    // Kernels before 5.8 stop at PCR 7. systemd extends some of these PCRs later.
    let aggregate = |last: u8| {
        Ok(FileDigest::from(Sha256::of(
            &(0..=last)
                .map(|index| Ok(boot.settled(index)?.0))
                .collect::<Result<Vec<_>>>()?
                .concat(),
        )))
    };
    ensure!(
        *digest == aggregate(9)? || *digest == aggregate(7)?,
        "the IMA list's boot_aggregate is not the SHA-256 of this boot's PCRs; boot with ima_hash=sha256"
    );
    ensure!(
        !files.is_empty(),
        "IMA has measured nothing, not even the agent; load an IMA policy at boot"
    );
    Ok(files)
}

impl<'a> Record<'a> {
    fn read(reader: &mut Reader<'a>) -> Result<Self> {
        let (pcr, is_violation) = (reader.u32_le()?, reader.array()? == [0; 20]);
        ensure!(
            field(reader)? != b"ima",
            "the IMA list has the template `ima`; boot with ima_template=ima-ng"
        );
        Ok(Self { pcr, is_violation, data: field(reader)? })
    }

    /// Every template starts with a digest and a name. Those that have a signature put it next.
    fn entry(&self) -> Result<Entry<'a>> {
        if self.is_violation {
            return Ok(Entry::Violation);
        }
        let mut fields = Reader::new("an entry of the IMA list", self.data);
        let (digest, path) = (FileDigest::from_field(field(&mut fields)?)?, field(&mut fields)?);
        Ok(Entry::File {
            digest,
            path: path.strip_suffix(&[0]).unwrap_or(path),
            signature: field(&mut fields).unwrap_or_default(),
        })
    }
}

fn field<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8]> {
    let length = reader.u32_le()?;
    reader.take(length)
}
