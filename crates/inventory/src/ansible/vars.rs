//! Reads the `host_vars` and `group_vars` directories.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use nodeproof_config::yaml::{Entries, line_of};
use nodeproof_system::Error;

use super::MAX_DEPTH;
use super::budget::Budget;
use super::value::{VAULT, Value, Variables};
use crate::files::Files;
use crate::row::Line;

/// Ansible reads the first file that exists with one of these endings.
const ENDINGS: [&str; 4] = ["", ".yml", ".yaml", ".json"];

pub struct Directory {
    path: PathBuf,
    names: HashSet<String>,
}

/// The variables that the files of one host or group set.
#[derive(Default)]
pub struct Loaded {
    pub variables: Variables,
    /// This points to the first line of a file that ansible-vault has encrypted as a whole.
    pub encrypted: Option<Line>,
}

impl Directory {
    pub fn open(path: PathBuf, files: &mut Files) -> Result<Self, Error> {
        Ok(Self { names: files.list(&path)?.into_iter().flatten().collect(), path })
    }

    pub fn load(&self, name: &str, files: &mut Files, budget: &Budget) -> Result<Loaded, Error> {
        let mut loaded = Loaded::default();
        let mut candidates = ENDINGS
            .iter()
            .take_while(|_| !self.names.is_empty())
            .map(|ending| format!("{name}{ending}"));
        if let Some(file) = candidates.find(|file| self.names.contains(file)) {
            loaded.add(&self.path.join(file), files, budget, 0)?;
        }
        Ok(loaded)
    }
}

impl Loaded {
    fn add(
        &mut self,
        path: &Path,
        files: &mut Files,
        budget: &Budget,
        depth: usize,
    ) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(Error::file(path, "this is over the limit of 16 nested directories"));
        }
        if let Some(names) = files.list(path)? {
            for name in names.iter().filter(|name| !name.starts_with('.') && !name.ends_with('~')) {
                let (ending, path) =
                    (name.rfind('.').map_or("", |dot| &name[dot..]), path.join(name));
                if ending.is_empty() || ENDINGS.contains(&ending) && !path.is_dir() {
                    self.add(&path, files, budget, depth + 1)?;
                }
            }
            return Ok(());
        }
        let source = files.read(path)?;
        if source.text.starts_with(VAULT) {
            self.encrypted = Some(Line::of(&source, 1));
            return Ok(());
        }
        for (name, value) in
            source.parse_as_ansible::<Option<Entries<Value>>>()?.unwrap_or_default().0
        {
            let line = Line::of(&source, line_of(&name));
            budget.store(name.value.len() + value.size());
            budget.check(&line)?;
            self.variables.set(name.value, value, &line);
        }
        Ok(())
    }
}
