//! Parses the deny list, which is the revoker's input. The list comes from a less trusted process
//! and ends up inside CEL string literals, so only digits, node names and hashes are accepted.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::str::FromStr;

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

/// This limit is larger than the largest object that etcd accepts.
const MAX_BYTES: u64 = 2 << 20;

/// The deny list. Its file has one line for each entry (`serial N`, `disconnect N`, `node NAME` or
/// `certificate SHA256`), followed by the line `end`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct List {
    pub serial: u64,
    /// The revoker closes connections each time that this number changes.
    pub disconnect: u64,
    pub nodes: BTreeSet<String>,
    /// The SHA-256 hashes of the denied certificates, in hex.
    pub certificates: BTreeSet<String>,
}

impl List {
    /// Reads the list. Root does not own the directory, so this neither follows a symbolic link nor
    /// blocks on a pipe.
    pub fn read(path: &Path) -> io::Result<Self> {
        let file =
            OpenOptions::new().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
        io::read_to_string(file.take(MAX_BYTES))?.parse().map_err(io::Error::other)
    }
}

impl FromStr for List {
    /// An error never quotes the text, which may come from a file that only root can read.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let whole = text.strip_suffix("end\n").ok_or("the list is incomplete, or over 2 MiB")?;
        let mut list = Self::default();
        for (line, number) in whole.lines().zip(1..) {
            list.add(line).ok_or_else(|| format!("line {number} is not an entry"))?;
        }
        Ok(list)
    }
}

impl List {
    fn add(&mut self, line: &str) -> Option<()> {
        let is_name = |text: &str| {
            (1..=253).contains(&text.len())
                && text.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-'))
        };
        match line.split_once(' ')? {
            ("serial", number) => self.serial = number.parse().ok()?,
            ("disconnect", number) => self.disconnect = number.parse().ok()?,
            ("node", name) if is_name(name) => drop(self.nodes.insert(name.into())),
            ("certificate", hash) if is_name(hash) => drop(self.certificates.insert(hash.into())),
            _ => return None,
        }
        Some(())
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "serial {}\ndisconnect {}", self.serial, self.disconnect)?;
        self.nodes.iter().try_for_each(|name| writeln!(f, "node {name}"))?;
        self.certificates.iter().try_for_each(|hash| writeln!(f, "certificate {hash}"))?;
        writeln!(f, "end")
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_set;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(14), ..ProptestConfig::default() })]

        #[test]
        fn a_list_reads_back_whole_or_not_at_all(
            serial: u64,
            disconnect: u64,
            nodes in btree_set("[a-z0-9][a-z0-9.-]{0,20}[0-9]", 0..5),
            certificates in btree_set("[0-9a-f]{64}", 0..3),
            cut: prop::sample::Index,
        ) {
            let list = List { serial, disconnect, nodes, certificates };
            let text = list.to_string();
            prop_assert!(text[..cut.index(text.len())].parse::<List>().is_err());
            prop_assert_eq!(text.parse(), Ok(list));
        }

        #[test]
        fn nothing_that_could_end_a_quote_is_taken(kind in "node|certificate", odd in "[^a-z0-9.\n-]") {
            let text = format!("{kind} a{odd}b\nend\n");
            prop_assert_eq!(text.parse::<List>(), Err("line 1 is not an entry".into()));
        }
    }

    #[test]
    fn a_link_and_a_file_past_the_limit_are_refused() {
        let dir = tempfile::tempdir().unwrap();
        let [file, link] = ["file", "link"].map(|name| dir.path().join(name));
        std::fs::write(&file, "end\n").unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        assert!(List::read(&file).is_ok() && List::read(&link).is_err());
        std::fs::write(&file, "node a\n".repeat(MAX_BYTES as usize / 7) + "node b\nend\n").unwrap();
        assert!(List::read(&file).unwrap_err().to_string().contains("over 2 MiB"));
    }
}
