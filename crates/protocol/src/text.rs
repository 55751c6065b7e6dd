//! Provides the macro for validated string types, and the error for a string that fails validation.

/// A value that failed validation. The message quotes and escapes the value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{value:?} is not a valid {what}: {rule}")]
pub struct Invalid {
    what: &'static str,
    value: String,
    rule: &'static str,
}

impl Invalid {
    pub fn new(what: &'static str, value: &str, rule: &'static str) -> Self {
        // 80 characters are enough to recognise the value, and keep a caller from filling the log.
        Self { what, value: value.chars().take(80).collect(), rule }
    }
}

/// Makes untrusted text safe for a terminal or a log. The result is one line of limited length,
/// with no control characters.
pub fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 1000;
    let mut shown = String::new();
    for c in text.chars().take(MAX_CHARS) {
        match c {
            ' '..='~' => shown.push(c),
            _ => shown.extend(c.escape_default()),
        }
    }
    shown
}

/// Returns whether the length of `text` is within `length`, and each character is an ASCII letter,
/// a digit or one of `others`.
pub(crate) fn is_word(text: &str, length: std::ops::RangeInclusive<usize>, others: &str) -> bool {
    length.contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

pub(crate) fn is_lower_hex(text: &str) -> bool {
    text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
}

/// Defines a string type that can only be built through `$accept`, which validates the text and
/// returns its normalized form.
macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $what:literal, $rule:literal, $accept:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let accept: fn(&str) -> Option<String> = $accept;
                accept(text).map(Self).ok_or_else(|| $crate::Invalid::new($what, text, $rule))
            }
        }

        impl TryFrom<String> for $name {
            type Error = $crate::Invalid;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}
pub(crate) use checked_string;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_text_cannot_start_a_line_or_drive_a_terminal() {
        assert_eq!(printable("a\nb\x1b[2J\u{202e}"), "a\\nb\\u{1b}[2J\\u{202e}");
        assert_eq!(printable(r#"it's "a\b""#), r#"it's "a\b""#);
        assert_eq!(printable(&"x".repeat(5000)).len(), 1000);
    }

    #[test]
    fn an_error_shows_a_short_escaped_value() {
        let shown = Invalid::new("name", &"\n".repeat(5000), "rule").to_string();
        assert!(!shown.contains('\n') && shown.len() < 200, "{shown}");
    }
}
