//! This module appends to one chain. The chain's files stay valid after any failure or crash.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nodeproof_protocol::{AuditId, Fingerprint};
use nodeproof_system::files::{make_directory, open_or_create, preallocate};

use crate::line::{Header, Line, is_torn};
use crate::segment::{Lines, Tail};
use crate::{Checkpoint, Damage, Error, Event, Head, SegmentName, Signer, WriterInfo};

/// This is enough to recognise a partly written line, and stays small even if every byte needs
/// escaping.
const TORN_BYTES_KEPT: usize = 16 * 1024;

/// This much disk space is reserved so that a few hundred commands can still be recorded once the
/// disk is full.
const RESERVED_FOR_COMMANDS: i64 = 256 * 1024;
/// Each command holds the lock for only one write, so a longer wait means that a command is stuck.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// The location, key and settings with which one state directory's chains are written.
#[derive(Clone)]
pub struct LogDir {
    pub directory: PathBuf,
    pub signer: Arc<Signer>,
    pub stamp: WriterInfo,
    /// A file that has reached this size is closed before the next write.
    pub segment_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// `serve` writes this chain. A second `serve` in the same directory is an error.
    Verifier,
    /// Short-lived commands share this chain, and wait for each other.
    Admin,
}

/// A `Chain` holds the chain's lock, so it is the only writer until it is dropped.
pub struct Chain {
    home: LogDir,
    _lock: File,
    /// New records are appended to this file.
    segment: SegmentName,
    file: File,
    /// This many bytes of the file are known to be durable.
    len: u64,
    head: Head,
    /// This is the time of the last record.
    time: Option<Timestamp>,
    /// This is true if the file may have bytes past `len`, from a write that was never
    /// acknowledged.
    dirty: bool,
}

impl Role {
    fn as_str(self) -> &'static str {
        match self {
            Self::Verifier => "verifier",
            Self::Admin => "admin",
        }
    }

    pub fn writes(self, chain: &str) -> bool {
        chain.split_once('.').is_some_and(|(role, _)| role == self.as_str())
    }

    /// Locks the directory against other writers of this role until the returned file is closed.
    pub fn lock(self, directory: &Path) -> Result<File, Error> {
        let path = directory.join(format!(".{}.lock", self.as_str()));
        // The mode is 0600 because anyone who can read the file could hold the lock.
        let file = make_directory(directory).and_then(|()| open_or_create(&path, 0o600));
        let (file, start) = (file.map_err(Error::at(directory))?, Instant::now());
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::Error(cause)) => return Err(Error::at(&path)(cause)),
                Err(TryLockError::WouldBlock) if self == Self::Verifier => {
                    return Err(Error::InUse { path: directory.into() });
                }
                Err(TryLockError::WouldBlock) if start.elapsed() > LOCK_TIMEOUT => {
                    return Err(Error::Busy { path });
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
            }
        }
    }
}

impl LogDir {
    pub fn chain(&self, role: Role) -> String {
        format!("{}.{}", role.as_str(), self.signer.public().id())
    }

    /// Returns the chain's files, oldest first.
    pub fn segments(&self, chain: &str) -> Result<Vec<SegmentName>, Error> {
        let mut found = Vec::new();
        for entry in self.directory.read_dir().map_err(Error::at(&self.directory))? {
            let name = entry.map_err(Error::at(&self.directory))?.file_name();
            found.extend(name.to_str().and_then(SegmentName::parse).filter(|s| s.chain == chain));
        }
        found.sort();
        Ok(found)
    }

    pub(crate) fn path(&self, segment: &SegmentName) -> PathBuf {
        self.directory.join(segment.to_string())
    }

    /// Reserves disk space for the records that commands write, if the disk has any left.
    pub fn reserve(&self) -> Result<(), Error> {
        let _lock = Role::Admin.lock(&self.directory)?;
        let last = self.segments(&self.chain(Role::Admin))?.pop();
        let path = last.map_or_else(|| self.spare(), |last| self.path(&last));
        let file = open_or_create(&path, 0o640).map_err(Error::at(&path))?;
        preallocate(&file, RESERVED_FOR_COMMANDS).map_err(Error::at(&path))
    }

    /// This empty file holds the reserved space until commands have begun their chain.
    fn spare(&self) -> PathBuf {
        self.directory.join(".admin.spare")
    }

    /// Returns the head and time of a file's last record. The record must carry our own signature,
    /// because the next record that we sign would make it look authentic.
    pub fn last_record(&self, segment: &SegmentName) -> Result<Option<(Head, Timestamp)>, Error> {
        let path = self.path(segment);
        let tail =
            File::open(&path).and_then(|file| Tail::read(&file)).map_err(Error::at(&path))?;
        let read = || {
            let line = Line::parse(&tail.last_line)?;
            if line.header.chain != segment.chain || !line.is_signed_by(&self.signer.public()) {
                return Err(Damage::Forged);
            }
            Ok((line.head(), line.header.time().ok_or(Damage::NotARecord)?))
        };
        (tail.end > 0).then(read).transpose().map_err(|damage| Error::Damaged { path, damage })
    }

    /// Returns the head and time of the chain's last record, from which a writer continues.
    pub fn end(&self, chain: &str) -> Result<Option<(Head, Timestamp)>, Error> {
        self.segments(chain)?
            .iter()
            .rev()
            .find_map(|segment| self.last_record(segment).transpose())
            .transpose()
    }

    /// Returns whether the chain that ends at `end` passes through `earlier`. If the file that held
    /// `earlier` has been removed, the answer is true.
    pub fn passes_through(&self, earlier: &Head, end: &Head) -> Result<bool, Error> {
        if earlier.seq >= end.seq {
            return Ok(earlier == end);
        }
        for segment in self.segments(&end.chain)?.iter().rev() {
            let first = self.find(segment, |line| Some(Header::parse(line)?.seq))?;
            if first.is_some_and(|first| first <= earlier.seq) {
                let is_it = |line: &[u8]| {
                    Header::parse(line).filter(|header| header.seq == earlier.seq)?;
                    Some(Line::parse(line).is_ok_and(|line| line.head() == *earlier))
                };
                return Ok(self.find(segment, is_it)? == Some(true));
            }
        }
        Ok(true)
    }

    /// Returns the time of a file's first record.
    pub fn first_time(&self, segment: &SegmentName) -> Result<Option<Timestamp>, Error> {
        self.find(segment, |line| Header::parse(line)?.time())
    }

    /// Calls `look` on each line of a file, and returns the first `Some`.
    fn find<T>(
        &self,
        segment: &SegmentName,
        find_in_line: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let path = self.path(segment);
        let mut lines = Lines::new(File::open(&path).map_err(Error::at(&path))?);
        while lines.advance().map_err(Error::at(&path))? {
            if let Some(found) = find_in_line(lines.line()) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }
}

impl Chain {
    pub fn open(home: &LogDir, role: Role) -> Result<Self, Error> {
        let (_lock, name) = (role.lock(&home.directory)?, home.chain(role));
        let (head, time) = home.end(&name)?.unzip();
        let head = head.unwrap_or_else(|| Head::start(&name));

        let segment = home.segments(&name)?.pop().unwrap_or(SegmentName { chain: name, number: 1 });
        let path = home.path(&segment);
        if role == Role::Admin && !path.exists() {
            let _there_may_be_none = std::fs::rename(home.spare(), &path);
        }
        let file = open_or_create(&path, 0o640).map_err(Error::at(&path))?;
        let Tail { end: len, rest, .. } = Tail::read(&file).map_err(Error::at(&path))?;
        let dirty = !rest.is_empty();
        let mut chain = Self { home: home.clone(), _lock, segment, file, len, head, time, dirty };
        if dirty {
            let text = String::from_utf8_lossy(&rest[..rest.len().min(TORN_BYTES_KEPT)]).into();
            chain.record(Event::TornLine { text, by_a_crash: is_torn(&rest) })?;
        }
        Ok(chain)
    }

    pub fn record(&mut self, event: Event) -> Result<(), Error> {
        self.append(&[(AuditId::fresh(), event)], Timestamp::now())
    }

    /// Sets the policy that later records name, and returns the one before.
    pub fn set_policy(&mut self, policy: Option<Fingerprint>) -> Option<Fingerprint> {
        std::mem::replace(&mut self.home.stamp.policy, policy)
    }

    /// Returns once all of the records are durable. After an error, none of them is part of the
    /// chain.
    pub fn append(&mut self, records: &[(AuditId, Event)], now: Timestamp) -> Result<(), Error> {
        if self.len >= self.home.segment_bytes {
            self.close_segment()?;
        }
        let (mut head, mut lines) = (self.head.clone(), Vec::new());
        for record in records {
            let prev_time = self.time.filter(|_| self.len == 0 && lines.is_empty());
            head.write_next(
                &mut lines,
                record,
                (now, prev_time),
                (&self.home.stamp, &self.home.signer),
            );
        }
        self.prepare_for_write()
            .and_then(|()| self.write(&lines))
            .map_err(Error::at(&self.path()))?;
        (self.head, self.time, self.len) = (head, Some(now), self.len + lines.len() as u64);
        Ok(())
    }

    /// Starts a new file, unless the current file is empty.
    pub fn close_segment(&mut self) -> Result<(), Error> {
        if self.len > 0 {
            self.prepare_for_write().map_err(Error::at(&self.path()))?;
            let next = SegmentName { number: self.segment.number + 1, ..self.segment.clone() };
            let path = self.home.path(&next);
            let file = open_or_create(&path, 0o640).map_err(Error::at(&path))?;
            if Role::Admin.writes(&next.chain) {
                match preallocate(&file, RESERVED_FOR_COMMANDS) {
                    // The old file still has its reserved space, so it stays open.
                    Err(cause) if cause.kind() == io::ErrorKind::StorageFull => {
                        return std::fs::remove_file(&path).map_err(Error::at(&path));
                    }
                    _ => drop(self.file.set_len(self.len)),
                }
            }
            (self.segment, self.file, self.len) = (next, file, 0);
        }
        Ok(())
    }

    /// Returns the time of the first record in the open file.
    pub fn open_since(&self) -> Result<Option<Timestamp>, Error> {
        self.home.first_time(&self.segment)
    }

    pub fn head(&self) -> &Head {
        &self.head
    }

    /// `archived` is the number of records that the archive has.
    pub fn checkpoint(&self, archived: u64) -> Checkpoint {
        Checkpoint::new(self.head.clone(), archived, &self.home.signer, &self.home.stamp.replica)
    }

    pub fn descends_from(&self, earlier: &Head) -> Result<bool, Error> {
        self.home.passes_through(earlier, &self.head)
    }

    fn path(&self) -> PathBuf {
        self.home.path(&self.segment)
    }

    /// Checks that nothing else has changed the file, and truncates any unacknowledged bytes.
    /// Without the check, a write to a deleted, replaced or truncated file would succeed and the
    /// record would be lost.
    fn prepare_for_write(&mut self) -> io::Result<()> {
        let (ours, named) = (self.file.metadata()?, self.path().metadata()?);
        let same_file = (ours.dev(), ours.ino()) == (named.dev(), named.ino());
        if !same_file || ours.len() < self.len || ours.len() > self.len && !self.dirty {
            let problem = "something else changed the file; verify it and restart the verifier";
            return Err(io::Error::other(problem));
        }
        if self.dirty {
            self.file.set_len(self.len)?;
            self.file.sync_all()?;
            self.dirty = false;
        }
        Ok(())
    }

    fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        let written = self.file.write_all_at(lines, self.len).and_then(|()| self.file.sync_data());
        // After a failed fsync the kernel may mark lost pages as clean, so a second fsync could
        // falsely succeed. The file is truncated instead.
        written.inspect_err(|_| {
            self.dirty = true;
            let _ = self.file.set_len(self.len);
        })
    }
}
