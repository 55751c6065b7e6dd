//! This module writes and parses one line of the log. The hash and the signature cover the bytes as
//! written, so verification never depends on re-encoding JSON. The fields that link the chain have
//! fixed positions at the start and the end of the line.

use std::borrow::Cow;
use std::fmt::Write;

use jiff::Timestamp;
use nodeproof_protocol::{AuditId, Bytes, Fingerprint};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Damage, Event, Head, PublicKey, Signer};

pub const FORMAT_VERSION: u32 = 1;

/// This limit bounds a reader's memory. A writer shortens any record that would be longer.
pub(crate) const MAX_LINE_BYTES: usize = 1 << 20;

/// This limit leaves space for the fields that every record has.
const MAX_EVENT_BYTES: usize = MAX_LINE_BYTES - 16 * 1024;
const PREV: &[u8] = br#","prev":"sha256:"#;
const SIGNATURE: &[u8] = br#","sig":""#;
const HASH: &[u8] = br#","hash":"sha256:"#;

/// The fields in every record that identify its writer.
#[derive(Debug, Clone, Serialize)]
pub struct WriterInfo {
    pub replica: String,
    pub version: &'static str,
    /// This is the hash of the policy in force. Records that commands write have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Fingerprint>,
}

#[derive(Serialize)]
struct Written<'a, E> {
    v: u32,
    chain: &'a str,
    seq: u64,
    id: &'a AuditId,
    time: Timestamp,
    #[serde(flatten)]
    event: &'a E,
    #[serde(flatten)]
    stamp: &'a WriterInfo,
    /// Only a file's first record has the previous record's time. It shows how old the earlier
    /// files were, even after they are removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    prev_time: Option<Timestamp>,
    prev: Fingerprint,
}

/// A shortened replacement for an event that is too long.
#[derive(Serialize)]
struct Truncated {
    event: Value,
    truncated: bool,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// The first fields of a line, which are enough to sort or skip the line without parsing the rest.
pub(crate) struct Header<'a> {
    pub chain: &'a str,
    pub seq: u64,
    time: &'a str,
    pub event: &'a str,
}

/// A line that matches its own hash.
pub(crate) struct Line<'a> {
    pub header: Header<'a>,
    pub prev: Fingerprint,
    pub hash: Fingerprint,
    signed: &'a [u8],
    signature: &'a [u8],
}

impl Head {
    /// Returns the position before a chain's first record.
    pub(crate) fn start(chain: &str) -> Self {
        Self { chain: chain.to_owned(), seq: 0, hash: Fingerprint::of(chain.as_bytes()) }
    }

    /// Appends the next line to `out`, and advances this head to that line.
    pub(crate) fn write_next(
        &mut self,
        out: &mut Vec<u8>,
        (id, event): &(AuditId, Event),
        (time, prev_time): (Timestamp, Option<Timestamp>),
        (stamp, signer): (&WriterInfo, &Signer),
    ) {
        self.seq += 1;
        let (chain, seq, prev) = (self.chain.as_str(), self.seq, self.hash);
        let written =
            Written { v: FORMAT_VERSION, chain, seq, id, time, event, stamp, prev_time, prev };
        let mut json = to_ascii(&written);
        if json.len() > MAX_EVENT_BYTES {
            let event = &Truncated::of(event);
            let v = FORMAT_VERSION;
            json = to_ascii(&Written { v, chain, seq, id, time, event, stamp, prev_time, prev });
        }
        let start = out.len();
        out.extend(json.as_bytes());
        out.pop(); // The closing brace comes after the hash.
        let signature = String::from(signer.sign(&out[start..]));
        out.extend([SIGNATURE, signature.as_bytes(), b"\""].concat());
        self.hash = Fingerprint::of(&out[start..]);
        out.extend([HASH, self.hash.hex().as_bytes(), b"\"}\n"].concat());
    }
}

impl Truncated {
    /// Shortens every string, list and map, using the largest of a few limits at which the event
    /// fits.
    fn of(event: &Event) -> Self {
        let whole = serde_json::to_value(event).expect("every event is a JSON object");
        let within = |most: usize| {
            let fields = whole.as_object().into_iter().flatten().filter(|(key, _)| *key != "event");
            let fields = fields.map(|(key, value)| (key.clone(), shortened(value, most))).collect();
            Self { event: whole["event"].clone(), truncated: true, fields }
        };
        let fits = |short: &Self| to_ascii(short).len() <= MAX_EVENT_BYTES;
        [16_384, 1024, 128].into_iter().map(within).find(fits).unwrap_or_else(|| within(0))
    }
}

fn shortened(value: &Value, most: usize) -> Value {
    let text = |text: &str| String::from_iter(text.chars().take(most));
    match value {
        Value::String(whole) => text(whole).into(),
        Value::Array(items) => items.iter().take(most).map(|item| shortened(item, most)).collect(),
        Value::Object(fields) => fields
            .iter()
            .take(most)
            .map(|(key, value)| (text(key), shortened(value, most)))
            .collect(),
        Value::Null | Value::Bool(_) | Value::Number(_) => value.clone(),
    }
}

fn to_ascii(record: &impl Serialize) -> String {
    let json = serde_json::to_string(record).expect("every event is a JSON object");
    match ascii(&json) {
        Cow::Borrowed(_) => json,
        Cow::Owned(escaped) => escaped,
    }
}

impl<'a> Header<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let mut rest = line;
        let mut field = |before: &[u8], end: u8| {
            let text = rest.strip_prefix(before)?;
            let (value, after) = text.split_at(memchr::memchr(end, text)?);
            rest = after;
            str::from_utf8(value).ok()
        };
        let chain = field(br#"{"v":1,"chain":""#, b'"')?;
        let seq = field(br#"","seq":"#, b',')?.parse().ok()?;
        field(br#","id":""#, b'"')?;
        let time = field(br#"","time":""#, b'"')?;
        Some(Self { chain, seq, time, event: field(br#"","event":""#, b'"')? })
    }

    pub fn time(&self) -> Option<Timestamp> {
        self.time.parse().ok()
    }
}

impl<'a> Line<'a> {
    /// Reads a whole line, with its newline.
    pub fn parse(line: &'a [u8]) -> Result<Self, Damage> {
        let read = || {
            let (hashed, hash) = last_field(line.strip_suffix(b"}\n")?, HASH, 64)?;
            let (signed, signature) = last_field(hashed, SIGNATURE, 88)?;
            let prev = Fingerprint::from_hex(last_field(signed, PREV, 64)?.1)?;
            let hash =
                Fingerprint::from_hex(hash).filter(|hash| *hash == Fingerprint::of(hashed))?;
            Some(Self { header: Header::parse(line)?, prev, hash, signed, signature })
        };
        read().ok_or_else(|| diagnose(line))
    }

    pub fn head(&self) -> Head {
        Head { chain: self.header.chain.into(), seq: self.header.seq, hash: self.hash }
    }

    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        let signature = Bytes::try_from(String::from_utf8_lossy(self.signature).into_owned());
        signature.is_ok_and(|signature| key.signed(self.signed, &signature.0))
    }
}

/// Splits off the last field, which must start with `key` and have a value of `length` bytes.
fn last_field<'a>(bytes: &'a [u8], key: &[u8], length: usize) -> Option<(&'a [u8], &'a [u8])> {
    let bytes = bytes.strip_suffix(b"\"")?;
    let (before, value) = bytes.split_at(bytes.len().checked_sub(length)?);
    Some((before.strip_suffix(key)?, value))
}

fn diagnose(line: &[u8]) -> Damage {
    #[derive(Deserialize)]
    struct Marks {
        v: u32,
        sig: Option<serde::de::IgnoredAny>,
    }
    if line.ends_with(b"}\r\n") || line.starts_with("\u{feff}".as_bytes()) {
        return Damage::Reencoded;
    }
    match serde_json::from_slice(line) {
        Ok(Marks { v: FORMAT_VERSION, sig: Some(_) }) => Damage::Edited,
        Ok(Marks { v: FORMAT_VERSION, sig: None }) => Damage::Unsigned,
        Ok(Marks { v: version, .. }) => Damage::UnknownVersion { version },
        Err(_) => Damage::NotARecord,
    }
}

/// Returns whether a crash could have left `rest` after the last newline. A crash leaves the start
/// of a line, possibly followed by zeros from blocks that never reached the disk.
pub(crate) fn is_torn(rest: &[u8]) -> bool {
    const START: &[u8] = br#"{"v":1,"chain":""#;
    let written = &rest[..rest.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)];
    let whole = memchr::memmem::find(written, HASH).map(|at| at + HASH.len() + 64 + 2);
    rest.len() < MAX_LINE_BYTES
        && (written.starts_with(START) || START.starts_with(written))
        && whole.is_none_or(|whole| written.len() <= whole)
}

/// Returns equivalent JSON in printable ASCII, so that it cannot send control sequences to a
/// terminal.
pub fn ascii(json: &str) -> Cow<'_, str> {
    if json.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n')) {
        return json.into();
    }
    let mut plain = String::new();
    for c in json.chars() {
        match c {
            ' '..='~' | '\n' => plain.push(c),
            // In valid JSON, a raw tab or carriage return can only be whitespace between values.
            '\t' | '\r' => plain.push(' '),
            _ => c
                .encode_utf16(&mut [0; 2])
                .iter()
                .for_each(|unit| _ = write!(plain, "\\u{unit:04x}")),
        }
    }
    plain.into()
}

impl From<Head> for String {
    fn from(head: Head) -> Self {
        head.to_string()
    }
}
