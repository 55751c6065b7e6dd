//! Watches the inventory's files, and loads a change only once its writer has finished.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use nodeproof_protocol::Fingerprint;
use nodeproof_system::Error;
use tokio::time::{Instant, sleep};

use crate::files::Files;
use crate::writers::Writers;
use crate::{Machines, Rules, format};

/// A change is read only after this delay, so that a program that writes several files can finish.
const SETTLE_DELAY: Duration = Duration::from_millis(100);
/// A file that no longer ends with a line break is loaded only after this delay, because its writer
/// may still append the rest.
const UNTERMINATED_FILE_DELAY: Duration = Duration::from_secs(10);

pub struct Source {
    path: Option<PathBuf>,
    rules: Arc<Rules>,
    /// These are the files that were last loaded, whether or not they were valid.
    pub files: Files,
    /// This is a newer read of the files, which is held back until their writer has finished.
    pending: Option<Reading>,
    writers: Writers,
    checked_at: Instant,
}

/// The inventory as another config's rules read it.
pub struct Reread {
    rules: Arc<Rules>,
    files: Files,
    machines: Machines,
}

impl Reread {
    pub fn hash(&self) -> Fingerprint {
        self.files.hash()
    }
}

struct Reading {
    files: Files,
    machines: Result<Machines, Error>,
    since: Instant,
    is_reported: bool,
}

impl Source {
    pub fn open(path: Option<&Path>, rules: &Rules) -> Result<(Self, Machines), Error> {
        let (mut files, mut writers) = (Files::default(), Writers::default());
        let machines = format::read(path, rules, &mut files)?;
        writers.watch(path, &files);
        let (path, rules) = (path.map(PathBuf::from), Arc::new(rules.clone()));
        Ok((
            Self { path, rules, files, pending: None, writers, checked_at: Instant::now() },
            machines,
        ))
    }

    /// Returns the new inventory if the files have changed. Callers that asked before the latest
    /// check began share that check and get `None`.
    pub async fn change(&mut self, asked_at: Instant) -> Option<Result<Machines, Error>> {
        if self.checked_at > asked_at {
            return None;
        }
        let checked_at = Instant::now();
        self.writers.poll();
        if self.pending.as_ref().map_or(&self.files, |pending| &pending.files).has_changed() {
            self.pending = self
                .read(self.rules.clone())
                .await
                .filter(|reading| !reading.files.is_same_as(&self.files));
        }
        self.checked_at = checked_at;
        let pending = self.pending.as_mut()?;
        if let Some(path) = self.writers.still_writing(&pending.files) {
            if !std::mem::replace(&mut pending.is_reported, true) {
                tracing::info!(
                    "waiting until the program that writes {} closes it",
                    path.display()
                );
            }
            return None;
        }
        let pending = self.pending.as_ref()?;
        let is_cut = self.is_cut(&pending.files);
        if pending.files.has_changed()
            || is_cut && pending.since.elapsed() < UNTERMINATED_FILE_DELAY
        {
            return None;
        }
        let Reading { files, machines, .. } = self.pending.take()?;
        self.files = files;
        Some(machines)
    }

    /// Reads the files by other rules, and changes nothing. Fails while they are being written.
    pub async fn reread(&mut self, rules: Rules) -> Result<Reread, Error> {
        let rules = Arc::new(rules);
        let reading = self.read(rules.clone()).await;
        self.writers.poll();
        let is_whole = |Reading { files, .. }: &Reading| {
            self.writers.still_writing(files).is_none()
                && !files.has_changed()
                && !self.is_cut(files)
        };
        let reading = reading.filter(is_whole);
        let busy = || Error::Temporary("the inventory is being written; trying again".into());
        let Reading { files, machines, .. } = reading.ok_or_else(busy)?;
        Ok(Reread { rules, files, machines: machines? })
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.clone()
    }

    /// Follows the files by the other rules from now on.
    pub fn adopt(&mut self, Reread { rules, files, machines }: Reread) -> Machines {
        (self.rules, self.files, self.pending) = (rules, files, None);
        machines
    }

    fn is_cut(&self, files: &Files) -> bool {
        files.unterminated.iter().any(|path| !self.files.unterminated.contains(path))
    }

    async fn read(&mut self, rules: Arc<Rules>) -> Option<Reading> {
        if self.path.is_some() {
            sleep(SETTLE_DELAY).await;
        }
        let path = self.path.clone();
        let read = move || {
            let mut files = Files::default();
            (format::read(path.as_deref(), &rules, &mut files), files)
        };
        let (machines, files) = tokio::task::spawn_blocking(read).await.ok()?;
        self.writers.watch(self.path.as_deref(), &files);
        Some(Reading { files, machines, since: Instant::now(), is_reported: false })
    }
}
