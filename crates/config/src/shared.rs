//! The config file as a verifier shows it to the cluster, for new replicas and for commands on other hosts.

use crate::file::File;
use crate::yaml::Spanned;
use crate::yaml::{PathOr, Source};

/// Stands for a URL that may be a secret.
pub const HIDDEN_URL: &str = "https://hidden.invalid/";
/// An object in etcd is limited to 1.5 MiB, and this one is written every few seconds.
const MAX_BYTES: usize = 256 * 1024;

/// Leaves out the audit webhook's URL, and every comment, since one may hold an earlier URL. It also leaves out
/// the inventory's command, which may hold a token.
pub(super) fn text(source: &Source, file: &File) -> Option<String> {
    let webhook = file.audit.as_ref().and_then(|audit| match &audit.value {
        PathOr::Section(section) => section.webhook.as_ref(),
        PathOr::Path(_) => None,
    });
    let text = String::from_iter(
        source
            .text
            .lines()
            .map(without_comment)
            .filter(|line| !line.is_empty())
            .flat_map(|line| [line, "\n"]),
    );
    let text = match webhook.and_then(|webhook| webhook.value.url.as_ref()) {
        Some(url) => text.contains(&url.value).then(|| text.replace(&url.value, HIDDEN_URL))?,
        None => text,
    };
    let text = match &file.inventory {
        Some(Spanned { value: PathOr::Section(_), .. }) => {
            let mut keys: serde_json::Value = Source::new(&source.path, text).parse().ok()?;
            keys["inventory"]["command"] = [HIDDEN_URL].as_slice().into();
            keys.to_string()
        }
        _ => text,
    };
    (text.len() <= MAX_BYTES).then_some(text)
}

/// A comment starts at a `#` that follows a blank, outside quotes.
fn without_comment(line: &str) -> &str {
    let (mut quote, mut previous) = (None, ' ');
    for (at, next) in line.char_indices() {
        match (quote, next) {
            (None, '#') if previous.is_whitespace() => return line[..at].trim_end(),
            (None, '"' | '\'') if " \t[{,:'".contains(previous) => quote = Some(next),
            (Some('"'), '"') if previous == '\\' => {}
            (Some(open), _) if open == next => quote = None,
            _ => {}
        }
        previous = next;
    }
    line.trim_end()
}
