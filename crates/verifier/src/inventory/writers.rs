//! Which of the inventory's files a program is still writing. Half of an address is an address
//! too, and an entry that is cut short has lost its TPM.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};
use tokio::time::Instant;

use super::files::Files;

/// A file that stays open and unchanged for longer is taken as it is.
const LONGEST_STALL: Duration = Duration::from_secs(600);

pub struct Writers {
    inotify: Option<Inotify>,
    watched: HashMap<WatchDescriptor, PathBuf>,
    /// These were written to, at these times, and not closed since.
    open: HashMap<PathBuf, Instant>,
}

impl Writers {
    pub fn new() -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
        let inotify = inotify.inspect_err(|cause| {
            tracing::warn!("cannot see who writes the inventory ({cause}); replace it by a rename")
        });
        Self { inotify: inotify.ok(), watched: HashMap::new(), open: HashMap::new() }
    }

    /// Watches the files' folders; and `main` itself, which may be mounted from another folder.
    pub fn watch(&mut self, main: &Path, files: &Files) {
        let Some(inotify) = &self.inotify else { return };
        let folder = |path: PathBuf| {
            if path.is_dir() { Some(path) } else { path.parent().map(Path::to_owned) }
        };
        let folders = files.paths().filter_map(|path| folder(path.canonicalize().ok()?));
        let events =
            Flags::IN_MODIFY | Flags::IN_CLOSE_WRITE | Flags::IN_MOVED_TO | Flags::IN_DELETE;
        for path in BTreeSet::from_iter(folders.chain(main.canonicalize())) {
            self.watched.extend(inotify.add_watch(&path, events).map(|watch| (watch, path)));
        }
    }

    /// Takes in what has happened. The kernel's queue is bounded, so call this often.
    pub fn poll(&mut self) {
        while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
            for event in events {
                let Some(watched) = self.watched.get(&event.wd) else {
                    // The queue has overflowed, and any close may be among what was lost.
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
