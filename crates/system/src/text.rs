//! The one way to read a text file that a person may have saved.

use std::borrow::Cow;
use std::io;
use std::path::Path;

pub fn read(path: &Path) -> io::Result<String> {
    Ok(decode(&std::fs::read(path)?).into_owned())
}

/// Decodes UTF-8, or the UTF-16 that a byte order mark announces. An invalid byte becomes U+FFFD.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}
