//! [`Sources`] presents several directories and archives as one log.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;

use crate::line::Header;
use crate::segment::Lines;
use crate::{Checkpoint, Error, SegmentName};

/// A callback that receives the number of bytes processed since its previous call.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// A directory or an archive that holds log files. Its methods block.
pub trait Store: Send + Sync {
    /// Returns the file's path or URL, for use in messages.
    fn locate(&self, name: &str) -> String;

    /// Lists the files directly in `directory`, which must be empty or end in a slash.
    fn list(&self, directory: &str) -> Result<Vec<FileInfo>, Error>;

    fn open(&self, name: &str) -> Result<Option<File>, Error>;
}

#[derive(Debug, Clone)]
pub struct FileInfo {
    pub name: String,
    pub size: u64,
    /// The store sets this time itself, so that no writer can fake it; otherwise it is `None`. No
    /// record in the file is later.
    pub stored_at: Option<Timestamp>,
}

/// A directory on this host, or one file in it.
pub struct Directory {
    directory: PathBuf,
    only: Option<String>,
}

#[derive(Clone, Default)]
pub struct Sources(pub Vec<Arc<dyn Store>>);

#[derive(Clone)]
pub struct Segment {
    pub number: u64,
    pub info: FileInfo,
    store: Arc<dyn Store>,
    /// These other copies of the file are only compared with it. Records are not read from them.
    pub(crate) other_copies: Vec<Segment>,
}

impl Directory {
    pub fn at(path: &Path) -> Self {
        let only = path.file_name().filter(|_| path.is_file());
        match only.zip(path.parent()) {
            Some((name, directory)) => {
                Self { directory: directory.into(), only: Some(name.to_string_lossy().into()) }
            }
            None => Self { directory: path.into(), only: None },
        }
    }
}

impl Store for Directory {
    fn locate(&self, name: &str) -> String {
        self.directory.join(name).display().to_string()
    }

    fn list(&self, directory: &str) -> Result<Vec<FileInfo>, Error> {
        let (is_top, directory) = (directory.is_empty(), self.directory.join(directory));
        let names = match &self.only {
            Some(name) if is_top => Ok(vec![name.clone()]),
            _ if !is_top && !directory.is_dir() => Ok(Vec::new()),
            _ => directory.read_dir().and_then(|entries| {
                entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
            }),
        };
        let mut info = Vec::new();
        for name in names.map_err(Error::at(&directory))? {
            let path = directory.join(&name);
            match path.metadata() {
                Ok(file) if file.is_file() => {
                    info.push(FileInfo { name, size: file.len(), stored_at: None })
                }
                Err(cause) if cause.kind() != ErrorKind::NotFound => {
                    return Err(Error::at(&path)(cause));
                }
                _ => {}
            }
        }
        Ok(info)
    }

    fn open(&self, name: &str) -> Result<Option<File>, Error> {
        let path = self.directory.join(name);
        match File::open(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).map_err(Error::at(&path)),
        }
    }
}

impl Sources {
    pub fn directory(path: &Path) -> Self {
        Self(vec![Arc::new(Directory::at(path))])
    }

    /// Returns each chain's files in order. Among copies of one file, it prefers a copy that has
    /// the original name, then the longest, then the first found.
    pub fn chains(&self) -> Result<BTreeMap<String, Vec<Segment>>, Error> {
        let mut found = BTreeMap::<SegmentName, Vec<(bool, Segment)>>::new();
        for store in &self.0 {
            for info in store
                .list("")?
                .into_iter()
                .filter(|file| file.name.ends_with(SegmentName::EXTENSION))
            {
                let segment =
                    Segment { number: 0, info, store: store.clone(), other_copies: Vec::new() };
                let own_name = SegmentName::parse(&segment.info.name);
                let name = own_name.clone().map_or_else(|| segment.name_by_content(), Ok)?;
                let segment = Segment { number: name.number, ..segment };
                found.entry(name).or_default().push((own_name.is_some(), segment));
            }
        }
        let mut chains = BTreeMap::<_, Vec<_>>::new();
        for (name, mut copies) in found {
            copies.sort_by_key(|(has_own_name, copy)| Reverse((*has_own_name, copy.info.size)));
            let mut copies = copies.into_iter().map(|(_, copy)| copy);
            chains.entry(name.chain).or_default().extend(
                copies.next().map(|best| Segment { other_copies: copies.collect(), ..best }),
            );
        }
        Ok(chains)
    }

    /// Returns the files that seem to belong to a chain but cannot be read, for example because
    /// gzip or logrotate renamed them.
    pub fn unreadable_files(&self) -> Result<Vec<String>, Error> {
        let mut places = Vec::new();
        for store in &self.0 {
            let is_stray = |name: &str| {
                let start = name.split_inclusive(SegmentName::EXTENSION).next();
                start.is_some_and(|start| {
                    start != name && !name.starts_with('.') && SegmentName::parse(start).is_some()
                })
            };
            places.extend(
                store
                    .list("")?
                    .iter()
                    .filter(|file| is_stray(&file.name))
                    .map(|file| store.locate(&file.name)),
            );
        }
        Ok(places)
    }

    pub fn size(&self) -> Result<u64, Error> {
        Ok(self.chains()?.values().flatten().map(|segment| segment.info.size).sum())
    }

    /// Returns the location of each checkpoint file, with `None` if the file is not a valid
    /// checkpoint.
    pub fn checkpoints(&self) -> Result<Vec<(String, Option<Checkpoint>)>, Error> {
        let mut found = Vec::new();
        for store in &self.0 {
            for FileInfo { name, .. } in store.list(Checkpoint::DIRECTORY)? {
                let name = format!("{}{name}", Checkpoint::DIRECTORY);
                let read = store.open(&name)?.map(|file| serde_json::from_reader(file.take(4096)));
                found.push((store.locate(&name), read.and_then(Result::ok)));
            }
        }
        Ok(found)
    }
}

impl Segment {
    pub fn place(&self) -> String {
        self.store.locate(&self.info.name)
    }

    pub(crate) fn open(&self) -> Result<File, Error> {
        self.store.open(&self.info.name)?.ok_or_else(|| self.error(ErrorKind::NotFound.into()))
    }

    pub(crate) fn error(&self, cause: std::io::Error) -> Error {
        Error::Io { path: self.place().into(), cause }
    }

    /// Reads the chain's name from a renamed file, and assumes that it is that chain's first file.
    fn name_by_content(&self) -> Result<SegmentName, Error> {
        let mut lines = Lines::new(self.open()?);
        lines.advance().map_err(|cause| self.error(cause))?;
        let chain =
            Header::parse(lines.line()).map_or(self.info.name.as_str(), |header| header.chain);
        Ok(SegmentName { chain: chain.into(), number: 1 })
    }
}
