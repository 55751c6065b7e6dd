//! Reads the files that make up an inventory, and detects whether any has changed since.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nodeproof_config::yaml::{Source, read_at_most};
use nodeproof_protocol::Fingerprint;
use nodeproof_system::Error;
use ring::digest::{Context, SHA256};

/// 50,000 hosts take 7 MiB in Ansible's YAML.
pub(crate) const MAX_BYTES: u64 = 64 << 20;
const MAX_PATHS: usize = 200_000;

/// The files and directories that one read of the inventory looked at, with their metadata.
pub struct Files {
    seen: BTreeMap<PathBuf, Option<FileVersion>>,
    /// These files end in a letter or digit, so they may be only partly written.
    pub unterminated: Vec<PathBuf>,
    bytes: u64,
    digest: Context,
}

/// The metadata that shows whether a file has changed. It is read through symlinks, so the symlink
/// swap that updates a ConfigMap volume is noticed.
#[derive(Clone, Copy, PartialEq)]
struct FileVersion {
    inode: (u64, u64),
    length: u64,
    changed: (i64, i64),
}

impl Default for Files {
    fn default() -> Self {
        Self {
            seen: BTreeMap::new(),
            unterminated: Vec::new(),
            bytes: 0,
            digest: Context::new(&SHA256),
        }
    }
}

impl Files {
    /// Notes the files' versions without reading them.
    pub fn at(paths: &[PathBuf]) -> Self {
        let version =
            |path: &PathBuf| (path.clone(), path.metadata().ok().as_ref().map(FileVersion::of));
        Self { seen: paths.iter().map(version).collect(), ..Self::default() }
    }

    pub fn read(&mut self, path: &Path) -> Result<Source, Error> {
        self.note(path)?;
        let too_large =
            || Error::file(path, "with this, the inventory is over the limit of 64 MiB");
        let bytes = read_at_most(path, MAX_BYTES - self.bytes)?.ok_or_else(too_large)?;
        self.bytes += bytes.len() as u64;
        self.digest.update(&bytes);
        let source = decode(path, &bytes);
        if source.text.ends_with(|last: char| last.is_ascii_alphanumeric()) {
            self.unterminated.push(path.into());
        }
        Ok(source)
    }

    /// Returns a directory's entry names in sorted order, or `None` if there is no such directory.
    pub fn list(&mut self, directory: &Path) -> Result<Option<Vec<String>>, Error> {
        if !self.note(directory)?.is_some_and(|found| found.is_dir()) {
            return Ok(None);
        }
        let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let names = directory
            .read_dir()
            .and_then(|all| all.take(MAX_PATHS).map(|entry| entry.map(name)).collect());
        let mut names: Vec<_> = names.map_err(|cause| Error::file(directory, cause))?;
        names.sort();
        Ok(Some(names))
    }

    pub fn has_changed(&self) -> bool {
        self.seen
            .iter()
            .any(|(path, stamp)| path.metadata().ok().as_ref().map(FileVersion::of) != *stamp)
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.seen == other.seen
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.seen.keys().map(PathBuf::as_path)
    }

    pub fn changed_at(&self) -> Option<Timestamp> {
        let (seconds, nanos) = self.seen.values().flatten().map(|stamp| stamp.changed).max()?;
        Timestamp::new(seconds, nanos as i32).ok()
    }

    /// Returns the hash of the files' contents, in the order in which they were read.
    pub fn hash(&self) -> Fingerprint {
        let hex = hex::encode(self.digest.clone().finish());
        Fingerprint::from_hex(hex.as_bytes()).expect("this is a SHA-256 digest")
    }

    fn note(&mut self, path: &Path) -> Result<Option<Metadata>, Error> {
        if self.seen.len() >= MAX_PATHS {
            return Err(Error::file(
                path,
                "with this, the inventory is over the limit of 200,000 files",
            ));
        }
        let found = path.metadata();
        self.seen.entry(path.into()).or_insert(found.as_ref().ok().map(FileVersion::of));
        match found {
            Ok(found) => Ok(Some(found)),
            Err(cause) if cause.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
            // To take it for absent could lose the endorsement keys in a host_vars directory.
            Err(cause) => Err(Error::file(
                path,
                format!("this, or what it links to, cannot be reached: {cause}"),
            )),
        }
    }
}

impl FileVersion {
    fn of(file: &Metadata) -> Self {
        Self {
            inode: (file.dev(), file.ino()),
            length: file.len(),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

/// Decodes a file, replacing invalid UTF-8. Every value that nodeproof reads is ASCII, so a comment
/// in a legacy encoding does no harm, and a name in such an encoding is rejected later with its
/// line number.
pub fn decode(path: &Path, bytes: &[u8]) -> Source {
    let text = nodeproof_system::text::decode(bytes);
    Source::new(path, text.replace("\r\n", "\n").replace('\r', "\n"))
}
