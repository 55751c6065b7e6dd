//! Tracks which files another program is still writing. A partly written file can be
//! valid but wrong: a truncated address is still an address, and a truncated entry may lack its
//! endorsement key.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};
use tokio::time::Instant;

use crate::files::Files;

/// A file that stays open and unchanged for longer than this is read as it is.
const LONGEST_STALL: Duration = Duration::from_secs(600);

pub struct Writers {
    inotify: Option<Inotify>,
    watched: HashMap<WatchDescriptor, PathBuf>,
    /// These files have been written to and not closed since. Each has the time of its last write.
    open: HashMap<PathBuf, Instant>,
}

impl Default for Writers {
    fn default() -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
        let inotify = inotify.inspect_err(|cause| {
            tracing::warn!("cannot watch files for writes ({cause}); update them by a rename")
        });
        Self { inotify: inotify.ok(), watched: HashMap::new(), open: HashMap::new() }
    }
}

impl Writers {
    /// Watches the files' directories, and also `main` itself, which may be bind-mounted from
    /// another directory.
    pub fn watch(&mut self, main: Option<&Path>, files: &Files) {
        let Some(inotify) = &self.inotify else { return };
        let directory = |path: PathBuf| {
            if path.is_dir() { Some(path) } else { path.parent().map(Path::to_owned) }
        };
        let directories = files.paths().filter_map(|path| directory(path.canonicalize().ok()?));
        let events =
            Flags::IN_MODIFY | Flags::IN_CLOSE_WRITE | Flags::IN_MOVED_TO | Flags::IN_DELETE;
        for path in
            BTreeSet::from_iter(directories.chain(main.and_then(|main| main.canonicalize().ok())))
        {
            self.watched.extend(inotify.add_watch(&path, events).map(|watch| (watch, path)));
        }
    }

    /// Processes pending inotify events. The kernel's queue is bounded, so call this often.
    pub fn poll(&mut self) {
        while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
            for event in events {
                let Some(watched) = self.watched.get(&event.wd) else {
                    // The queue has overflowed, and the lost events may include any file's close.
                    self.open.clear();
                    continue;
                };
                let path = event.name.map_or_else(|| watched.clone(), |name| watched.join(name));
                if event.mask.contains(Flags::IN_MODIFY) {
                    self.open.insert(path, Instant::now());
                } else if event.mask.contains(Flags::IN_IGNORED) {
                    self.watched.remove(&event.wd);
                } else {
                    self.open.remove(&path);
                }
            }
        }
        self.open.retain(|_, written_at| written_at.elapsed() < LONGEST_STALL);
    }

    pub fn still_writing(&mut self, files: &Files) -> Option<PathBuf> {
        self.poll();
        files
            .paths()
            .filter_map(|path| path.canonicalize().ok())
            .find(|path| self.open.contains_key(path))
    }
}
