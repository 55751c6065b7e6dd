//! Parses and replays the firmware's event log, in the crypto-agile or the SHA-1 format.
//!
//! A quote covers only each PCR's digests and their order. An event's type and data are only hints
//! until its digest has been shown to be the hash of that data.

mod describe;
mod variable;

use std::collections::BTreeMap;

pub(crate) use self::variable::{Variable, utf16};
use crate::reader::Reader;
use crate::{Hash, Pcrs, Result, ensure, error};

/// The largest real logs have about 100 KiB and a few hundred events.
pub const MAX_BYTES: usize = 512 * 1024;
const MAX_EVENTS: usize = 10_000;
const MAX_ALGORITHMS: u32 = 16;
const PCR_COUNT: u32 = 24;

pub(crate) const NO_ACTION: u32 = 3;
pub(crate) const SEPARATOR: u32 = 4;
pub(crate) const VARIABLE_CONFIG: u32 = 0x8000_0001;
pub(crate) const ACTION: u32 = 0x8000_0007;
const HCRTM: u32 = 0x8000_0010;
pub(crate) const VARIABLE_AUTHORITY: u32 = 0x8000_00e0;

const EXIT_INVOKED: &[u8] = b"Exit Boot Services Invocation";
const EXIT_FAILED: &[u8] = b"Exit Boot Services Returned with Failure";
const EXIT_SUCCEEDED: &[u8] = b"Exit Boot Services Returned with Success";

#[derive(Debug)]
pub struct EventLog<'a> {
    pub banks: Vec<Hash>,
    pub events: Vec<Event<'a>>,
    /// The number of bytes before any padding.
    pub(crate) length: usize,
    /// The last byte of PCR 0's starting value.
    locality: u8,
}

#[derive(Debug)]
pub struct Event<'a> {
    /// The event's position in the log, counted from 0 as in tpm2_eventlog.
    pub number: usize,
    pub pcr: u32,
    pub kind: u32,
    pub digests: Vec<(Hash, &'a [u8])>,
    pub data: &'a [u8],
}

impl<'a> EventLog<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        ensure!(bytes.len() <= MAX_BYTES, "the event log has more than {MAX_BYTES} bytes");
        ensure!(!bytes.is_empty(), "the event log is empty");
        // The padding is measured once. Otherwise a log of zeros that ends in a one would take
        // quadratic time.
        let padding = bytes.last().filter(|last| matches!(last, 0 | 0xff));
        let padded = bytes.iter().rev().take_while(|byte| Some(*byte) == padding).count();

        let mut reader = Reader::new("the event log", bytes);
        let (mut events, mut sizes) = (Vec::new(), None);
        while reader.rest().len() > padded {
            let number = events.len();
            ensure!(number < MAX_EVENTS, "the event log has more than {MAX_EVENTS} events");
            let event = Event::read(&mut reader, number, sizes.as_ref());
            let event = event.map_err(|problem| match number {
                0 => error!("this is no TCG event log: at event 0, {problem}"),
                _ => error!("at event {number}, {problem}"),
            })?;
            if number == 0
                && event.kind == NO_ACTION
                && event.data.starts_with(b"Spec ID Event03\0")
            {
                sizes = Some(digest_sizes(event.data)?);
            }
            events.push(event);
        }
        let banks = sizes
            .map_or(vec![Hash::Sha1], |sizes| sizes.into_keys().filter_map(Hash::known).collect());
        Ok(Self {
            banks,
            length: bytes.len() - reader.rest().len(),
            locality: locality(&events)?,
            events,
        })
    }

    /// Returns the replayed value of each PCR that the log extends, for each bank in which every
    /// event has a digest.
    pub fn pcrs(&self) -> Pcrs {
        let bank = |&hash: &Hash| {
            let used = (0..PCR_COUNT as u8).filter(|&index| self.extending(index).next().is_some());
            let values = used.map(|index| Some((index, self.replay(hash, index).ok()?)));
            Some((
                hash,
                values.collect::<Option<BTreeMap<_, _>>>().filter(|values| !values.is_empty())?,
            ))
        };
        self.banks.iter().filter_map(bank).collect()
    }

    /// Computes a PCR's value from the log. A PCR with no events is replayed too; otherwise an
    /// attacker could pass by deleting all of its events.
    pub fn replay(&self, hash: Hash, index: u8) -> Result<Vec<u8>> {
        let mut value = self.initial_value(hash, index);
        for event in self.extending(index) {
            let digest = event
                .digest(hash)
                .ok_or_else(|| error!("event {} has no {hash} digest", event.number))?;
            let extended = hash.of(&[&value, digest]);
            value.copy_from_slice(extended.as_ref());
        }
        Ok(value)
    }

    pub(crate) fn initial_value(&self, hash: Hash, index: u8) -> Vec<u8> {
        let mut value = vec![if (17..=22).contains(&index) { 0xff } else { 0 }; hash.size()];
        if index == 0 {
            value[hash.size() - 1] = self.locality;
        }
        value
    }

    /// Checks that the log accounts for everything that was measured into this PCR.
    pub fn check_explains(&self, hash: Hash, index: u8, actual: &[u8]) -> Result<()> {
        let replayed = self.replay(hash, index)?;
        // Some firmware measures these actions into PCR 5 without logging them.
        let unlogged: [&[&[u8]]; 3] = [
            &[EXIT_INVOKED, EXIT_SUCCEEDED],
            &[EXIT_INVOKED, EXIT_FAILED],
            &[EXIT_INVOKED, EXIT_FAILED, EXIT_SUCCEEDED],
        ];
        let with = |actions: &[&[u8]]| {
            let extend = |value: Vec<u8>, action: &&[u8]| {
                hash.of(&[&value, hash.of(&[action]).as_ref()]).as_ref().to_vec()
            };
            actions.iter().fold(replayed.clone(), extend)
        };
        let count = self.extending(index).count();
        ensure!(
            replayed == actual
                || index == 5 && unlogged.iter().any(|actions| with(actions) == actual),
            "the log's {count} events for PCR {index} do not give its value: the log was edited or \
             cut, or something else has extended that PCR"
        );
        Ok(())
    }

    pub(crate) fn extending(&self, index: u8) -> impl Iterator<Item = &Event<'a>> {
        self.events
            .iter()
            .filter(move |event| event.pcr == u32::from(index) && event.kind != NO_ACTION)
    }
}

impl<'a> Event<'a> {
    /// Reads one event. If `sizes` is `None`, the event is in the SHA-1 format.
    fn read(
        reader: &mut Reader<'a>,
        number: usize,
        sizes: Option<&BTreeMap<u16, u16>>,
    ) -> Result<Self> {
        let (pcr, kind) = (reader.u32_le()?, reader.u32_le()?);
        ensure!(pcr < PCR_COUNT || kind == NO_ACTION, "there is no PCR {pcr}");
        let mut digests = Vec::new();
        if let Some(sizes) = sizes {
            let count = reader.u32_le()?;
            ensure!(count <= MAX_ALGORITHMS, "there are {count} digests");
            for _ in 0..count {
                let id = reader.u16_le()?;
                let digest = reader.take(
                    *sizes
                        .get(&id)
                        .ok_or_else(|| error!("the header lacks the algorithm {id:#06x}"))?,
                )?;
                if let Some(hash) = Hash::known(id) {
                    ensure!(
                        digests.iter().all(|(earlier, _)| *earlier != hash),
                        "there are two {hash} digests"
                    );
                    digests.push((hash, digest));
                }
            }
        } else {
            digests.push((Hash::Sha1, reader.take(20)?));
        }
        let size = reader.u32_le()?;
        Ok(Self { number, pcr, kind, digests, data: reader.take(size)? })
    }

    /// Encodes an event in the crypto-agile format, with the SHA-256 of its data as its only digest.
    pub(crate) fn encode(pcr: u8, kind: u32, data: &[u8]) -> Vec<u8> {
        let head = [pcr.into(), kind, 1].map(u32::to_le_bytes);
        [
            head.as_flattened(),
            &(Hash::Sha256 as u16).to_le_bytes(),
            Hash::Sha256.of(&[data]).as_ref(),
            &(data.len() as u32).to_le_bytes(),
            data,
        ]
        .concat()
    }

    pub fn digest(&self, hash: Hash) -> Option<&'a [u8]> {
        self.digests.iter().find(|(bank, _)| *bank == hash).map(|(_, digest)| *digest)
    }
}

fn digest_sizes(header: &[u8]) -> Result<BTreeMap<u16, u16>> {
    let mut reader = Reader::new("the event log's header", header);
    let (_signature_and_version, count) = (reader.take(24)?, reader.u32_le()?);
    ensure!((1..=MAX_ALGORITHMS).contains(&count), "the event log's header has {count} algorithms");
    let mut sizes = BTreeMap::new();
    for _ in 0..count {
        let (id, size) = (reader.u16_le()?, reader.u16_le()?);
        let fits = Hash::known(id).is_none_or(|hash| hash.size() == usize::from(size));
        ensure!(
            fits && sizes.insert(id, size).is_none(),
            "the event log's header is wrong about the algorithm {id:#06x}"
        );
    }
    Ok(sizes)
}

/// Returns the startup locality that the log states. Only the replay verifies it: a wrong locality
/// gives the wrong value for PCR 0.
fn locality(events: &[Event]) -> Result<u8> {
    let (mut startup_locality, mut is_extended) = (None, false);
    for event in events.iter().filter(|event| event.pcr == 0) {
        match (event.kind, event.data.strip_prefix(b"StartupLocality\0")) {
            (NO_ACTION, Some(&[locality])) => {
                ensure!(
                    startup_locality.is_none() && !is_extended,
                    "event {} gives a startup locality again, or too late",
                    event.number
                );
                startup_locality = Some(locality);
            }
            (NO_ACTION, _) => {}
            (HCRTM, _) if !is_extended => (startup_locality, is_extended) = (Some(4), true),
            _ => is_extended = true,
        }
    }
    Ok(startup_locality.unwrap_or(0))
}
