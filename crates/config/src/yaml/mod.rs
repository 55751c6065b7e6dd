//! Reads YAML files that people edit. Every error has the form `FILE:LINE: cause and fix`.

mod shapes;

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeproof_protocol::printable;
use serde::de::DeserializeOwned;
use serde_saphyr::Options;

pub use self::shapes::{
    Entries, PathOr, Spanned, Texts, Wanted, or_empty, present, present_or_empty,
};
use nodeproof_system::Error;

use crate::DAY;

#[derive(Clone)]
pub struct Source {
    pub path: Arc<Path>,
    pub text: String,
    /// The text was made from a Kubernetes object, so its path and its lines mean nothing to a reader.
    is_object: bool,
}

/// A config with 10,000 groups takes about 2 MiB.
const MAX_CONFIG_BYTES: u64 = 8 << 20;
/// These two limits also count what aliases repeat. A kubespray inventory of 50,000 hosts has
/// 500,000 values.
pub const MAX_VALUES: usize = 4_000_000;
const MAX_TEXT_BYTES: usize = 128 << 20;

/// Reads a file. Stops reading and returns `None` if the file is larger than `most` bytes.
pub fn read_at_most(path: &Path, most: u64) -> Result<Option<Vec<u8>>, Error> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes));
    read.map_err(|cause| Error::file(path, cause))?;
    Ok((bytes.len() as u64 <= most).then_some(bytes))
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let too_large = || Error::file(path, "this is over the limit of 8 MiB; check the path");
        let bytes = read_at_most(path, MAX_CONFIG_BYTES)?.ok_or_else(too_large)?;
        let text = nodeproof_system::text::decode_strictly(&bytes)
            .map_err(|cause| Error::file(path, cause))?;
        Ok(Self::new(path, text))
    }

    pub fn new(path: &Path, text: String) -> Self {
        Self { path: path.into(), text, is_object: false }
    }

    pub fn of_object(path: &Path, object: &serde_json::Value) -> Self {
        Self { path: path.into(), text: format!("{object:#}"), is_object: true }
    }

    pub fn is_object(&self) -> bool {
        self.is_object
    }

    pub fn hash(&self) -> nodeproof_protocol::Fingerprint {
        nodeproof_protocol::Fingerprint::of(self.text.as_bytes())
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.parse_with(serde_saphyr::options! {}, serde_saphyr::from_str_with_options)
    }

    /// Parses a file of several documents, as kubectl reads it.
    pub fn parse_documents(&self) -> Result<Vec<serde_json::Value>, Error> {
        self.parse_with(
            serde_saphyr::options! { legacy_octal_numbers: true },
            serde_saphyr::from_multiple_with_options,
        )
    }

    /// Parses as Ansible does: as YAML 1.1, where the last of two equal keys wins.
    pub fn parse_as_ansible<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.parse_with(
            serde_saphyr::options! {
                       duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
                       legacy_octal_numbers: true,
            non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString, },
            serde_saphyr::from_str_with_options,
        )
    }

    fn parse_with<'a, T>(
        &'a self,
        mut options: Options,
        parse: impl FnOnce(&'a str, Options) -> Result<T, serde_saphyr::Error>,
    ) -> Result<T, Error> {
        // The parser's default budget is too small for a large inventory.
        options.budget = serde_saphyr::budget! {
            max_nodes: MAX_VALUES,
            max_events: 2 * MAX_VALUES,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
            max_aliases: MAX_VALUES,
            max_anchors: MAX_VALUES,
            max_merge_keys: MAX_VALUES,
            enforce_alias_anchor_ratio: false,
        };
        parse(&self.text, options).map_err(|error| {
            // The error must not quote the file, because a path given by mistake may point to a
            // private key.
            let error = error.without_snippet();
            let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            let message = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            let line = error.location().map_or(1, |location| location.line());
            self.error_on(line, format_args!("{}{}", printable(message), self.hint(line, message)))
        })
    }

    pub fn error<T>(&self, at: &Spanned<T>, problem: impl Display) -> Error {
        self.error_on(line_of(at), problem)
    }

    /// Converts each of the values. An error points to the line on which the values start.
    pub fn each<T, E: Display>(
        &self,
        texts: &Spanned<Texts>,
        convert: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Vec<T>, Error> {
        let converted = texts.value.0.iter().map(|text| convert(text.trim()));
        converted.collect::<Result<_, _>>().map_err(|problem| self.error(texts, problem))
    }

    pub(crate) fn duration(
        &self,
        key: &str,
        text: &Option<Spanned<String>>,
        range: RangeInclusive<Duration>,
    ) -> Result<Option<Duration>, Error> {
        let Some(text) = text else { return Ok(None) };
        let parsed =
            humantime::parse_duration(&text.value).ok().filter(|time| range.contains(time));
        parsed.map(Some).ok_or_else(|| {
            let show = |time: &Duration| match time.as_secs() / DAY.as_secs() {
                0 => humantime::format_duration(*time).to_string(),
                days => format!("{days}d"),
            };
            let (least, most) = (show(range.start()), show(range.end()));
            self.error(text, format!("{key} takes a time with its unit, from {least} to {most}"))
        })
    }

    /// Resolves a path that is written in this file, relative to the file's directory.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path).components().collect()
    }

    pub fn error_on(&self, line: u64, problem: impl Display) -> Error {
        if self.is_object {
            return Error::Usage(problem.to_string());
        }
        Error::Usage(format!("{}:{line}: {problem}", self.path.display()))
    }

    fn hint(&self, line: u64, message: &str) -> &'static str {
        let line = self.text.lines().nth(line.saturating_sub(1) as usize).unwrap_or_default();
        if self.is_object {
            ""
        } else if message.contains("budget") || message.contains("limit") {
            ". With its aliases written out, the file is past the limits in docs/limits.md"
        } else if line.contains("]:") && !line.contains(['"', '\'']) {
            ". In YAML, an address like \"[fd00::1]:3988\" needs its quotes"
        } else if line.trim_start_matches(' ').starts_with('\t') {
            ". Indent with spaces, not tabs"
        } else if line.contains('\u{a0}') {
            ". This line has a no-break space; type an ordinary one"
        } else if self.text.trim().is_empty() {
            ". The file is empty"
        } else if message.starts_with("missing field") {
            " in the section that has this line"
        } else if message.starts_with("null is not allowed") {
            ". Give this key a value"
        } else if message.starts_with("expected mapping") && line.contains(": ") {
            ". This key takes keys of its own, or {} for their defaults"
        } else if message.starts_with("expected mapping") {
            ". Write `key: value`, with a space after the colon"
        } else {
            ""
        }
    }
}

pub fn line_of<T>(value: &Spanned<T>) -> u64 {
    value.line
}
