//! Files that people type. Every error has the form `FILE:LINE: cause and fix`.

mod shapes;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use nodeproof_protocol::printable;
use serde::de::DeserializeOwned;
pub use serde_saphyr::Spanned;

pub use self::shapes::{Entries, PathOr, Texts, Wanted, or_empty, present, present_or_empty};
use crate::Error;

pub struct Source {
    pub path: PathBuf,
    pub text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let bytes = std::fs::read(path).map_err(|cause| Error::file(path, cause))?;
        let text = String::from_utf8(bytes)
            .map_err(|_| Error::file(path, "this is not UTF-8 text; save it as UTF-8"))?;
        Ok(Self::new(path, text))
    }

    pub fn new(path: &Path, text: String) -> Self {
        Self { path: path.to_owned(), text }
    }

    pub fn hash(&self) -> nodeproof_protocol::Fingerprint {
        nodeproof_protocol::Fingerprint::of(self.text.as_bytes())
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        // The default budget ends below the size of a large inventory. Aliases keep their limits.
        let options = serde_saphyr::options! { budget: None };
        serde_saphyr::from_str_with_options(&self.text, options).map_err(|error| {
            // No snippet: a path given by mistake may be that of a key.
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

    /// Converts each of the values, and blames the line on which they start.
    pub fn each<T, E: Display>(
        &self,
        texts: &Spanned<Texts>,
        convert: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Vec<T>, Error> {
        let converted = texts.value.0.iter().map(|text| convert(text.trim()));
        converted.collect::<Result<_, _>>().map_err(|problem| self.error(texts, problem))
    }

    /// A path in a file is relative to that file.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path).components().collect()
    }

    pub fn error_on(&self, line: u64, problem: impl Display) -> Error {
        Error::Usage(format!("{}:{line}: {problem}", self.path.display()))
    }

    fn hint(&self, line: u64, message: &str) -> &'static str {
        let line = self.text.lines().nth(line.saturating_sub(1) as usize).unwrap_or_default();
        if line.contains("]:") && !line.contains(['"', '\'']) {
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
        } else if message.starts_with("expected mapping") {
            ". Write `key: value`, with a space after the colon"
        } else {
            ""
        }
    }
}

pub fn line_of<T>(value: &Spanned<T>) -> u64 {
    value.referenced.line()
}
