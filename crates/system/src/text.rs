//! The one way to read a text file that a person may have saved.

use std::borrow::Cow;
use std::io;
use std::path::Path;

pub fn read(path: &Path) -> io::Result<String> {
    decode_strictly(&std::fs::read(path)?)
}

/// Decodes UTF-8, or the UTF-16 that a byte order mark announces. An invalid byte becomes U+FFFD,
/// for a caller that ignores parts of a file and checks the rest.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Works like [`decode`], but refuses an invalid byte.
pub fn decode_strictly(bytes: &[u8]) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (_, _, true) => Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "this is not UTF-8 text; save it as UTF-8",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_is_followed_and_another_encoding_is_refused() {
        assert_eq!(decode_strictly(b"\xef\xbb\xbfZ\xc3\xbc").unwrap(), "Zü");
        assert_eq!(decode_strictly(b"\xff\xfeZ\0\xfc\0").unwrap(), "Zü");
        assert!(decode_strictly(b"Z\xfc").unwrap_err().to_string().contains("save it as UTF-8"));
    }
}
