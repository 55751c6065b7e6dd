//! A Kubernetes bootstrap token.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::random;

const ALPHABET: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
const ID_LEN: usize = 6;
const SECRET_LEN: usize = 16;

/// A Kubernetes bootstrap token, written `ID.SECRET`. The ID has 6 lower-case letters or digits,
/// and the secret has 16.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct BootstrapToken(String);

impl BootstrapToken {
    pub fn fresh() -> Self {
        let characters = std::iter::repeat_with(random::<32>).flatten().filter_map(character);
        let mut text: String = characters.take(ID_LEN + SECRET_LEN).collect();
        text.insert(ID_LEN, '.');
        Self(text)
    }

    /// Returns the token's ID, which is not secret: it is part of the token's user name.
    pub fn id(&self) -> &str {
        &self.0[..ID_LEN]
    }

    pub fn secret(&self) -> &str {
        &self.0[ID_LEN + 1..]
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

/// Maps a random byte to a character. Bytes from 252 (7 * 36) up are rejected, because they would
/// favour the first characters.
fn character(byte: u8) -> Option<char> {
    (byte < 252).then(|| char::from(ALPHABET[usize::from(byte % 36)]))
}

impl TryFrom<String> for BootstrapToken {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let fits =
            |part: &str, len| part.len() == len && part.bytes().all(|b| ALPHABET.contains(&b));
        match text.split_once('.') {
            Some((id, secret)) if fits(id, ID_LEN) && fits(secret, SECRET_LEN) => Ok(Self(text)),
            _ => Err("expected a bootstrap token"),
        }
    }
}

impl fmt::Debug for BootstrapToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BootstrapToken").field("id", &self.id()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fresh_token_is_well_formed_and_prints_no_secret() {
        let token = BootstrapToken::fresh();
        assert_eq!(BootstrapToken::try_from(token.expose().to_owned()), Ok(token.clone()));
        assert_ne!(token, BootstrapToken::fresh());
        assert!(!format!("{token:?}").contains(token.secret()));
        for bad in
            ["", "abcdef.0123456789abcde", "abcdef.0123456789abcde\n", "ABCDEF.0123456789abcdef"]
        {
            assert!(BootstrapToken::try_from(bad.to_owned()).is_err(), "{bad}");
        }
    }

    #[test]
    fn every_character_is_as_likely_as_any_other() {
        for wanted in ALPHABET.map(char::from) {
            assert_eq!((0..=255).filter(|byte| character(*byte) == Some(wanted)).count(), 7);
        }
    }

    #[test]
    fn only_the_id_is_shown() {
        let token = BootstrapToken::try_from("abcdef.0123456789abcdef".to_owned()).unwrap();
        assert_eq!((token.id(), token.secret()), ("abcdef", "0123456789abcdef"));
        assert_eq!(format!("{token:?}"), r#"BootstrapToken { id: "abcdef", .. }"#);
    }
}
