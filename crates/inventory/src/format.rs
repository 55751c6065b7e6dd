//! Reads an inventory file, or each file in an inventory directory. The format is detected from a
//! file's contents; the file name only decides ambiguous cases.

use std::path::Path;

use nodeproof_config::yaml::Source;
use nodeproof_system::Error;

use crate::ansible::{Hosts, MAX_DEPTH};
use crate::builder::{Builder, Rules};
use crate::files::Files;
use crate::{Machines, csv, native};

/// Ansible ignores these names and endings in an inventory directory, by its own defaults or by
/// kubespray's.
const IGNORED_NAMES: [&str; 5] =
    ["host_vars", "group_vars", "vars_plugins", "artifacts", "credentials"];
const IGNORED_ENDINGS: [&str; 14] = [
    "~", ".bak", ".cfg", ".creds", ".gpg", ".md", ".orig", ".pyc", ".pyo", ".retry", ".rpm",
    ".rst", ".swp", ".txt",
];

struct Reader<'a> {
    builder: Builder<'a>,
    hosts: Hosts,
    has_content: bool,
}

/// Without a `path`, the inventory has only the InventoryMachine objects.
pub fn read(path: Option<&Path>, rules: &Rules, files: &mut Files) -> Result<Machines, Error> {
    let Some(path) = path else { return Ok(with_objects(Builder::new(rules))) };
    let Some(names) = files.list(path)? else { return parse(&files.read(path)?, rules, files) };
    let mut reader = Reader::new(rules);
    reader.directory(path, names, files, 0)?;
    if !reader.has_content {
        return Err(Error::file(path, "this directory has no inventory file"));
    }
    reader.finish(path, files)
}

/// Reads a single file, with any `host_vars` and `group_vars` beside it.
pub fn parse(source: &Source, rules: &Rules, files: &mut Files) -> Result<Machines, Error> {
    let mut reader = Reader::new(rules);
    reader.file(source)?;
    if !reader.has_content {
        return Err(source.error_on(1, "found no machines and no headings. The file is empty, or all comments; for an empty inventory, write `nodes: []`"));
    }
    reader.finish(source.path.parent().unwrap_or(Path::new("")), files)
}

impl<'a> Reader<'a> {
    fn new(rules: &'a Rules) -> Self {
        Self { builder: Builder::new(rules), hosts: Hosts::default(), has_content: false }
    }

    fn directory(
        &mut self,
        path: &Path,
        names: Vec<String>,
        files: &mut Files,
        depth: usize,
    ) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(Error::file(path, "this is over the limit of 16 nested directories"));
        }
        let is_ignored = |name: &str| {
            name.starts_with('.')
                || IGNORED_NAMES.contains(&name)
                || IGNORED_ENDINGS.iter().any(|end| name.ends_with(end))
        };
        for path in names.iter().filter(|name| !is_ignored(name)).map(|name| path.join(name)) {
            match files.list(&path)? {
                Some(names) => self.directory(&path, names, files, depth + 1)?,
                None => {
                    let source = files.read(&path)?;
                    // kubespray keeps kubeadm's patches beside the hosts.
                    match source.text.lines().any(|line| line.starts_with("apiVersion:")) {
                        true => self.builder.note(format!(
                            "skipped {}, which is a Kubernetes manifest",
                            path.display()
                        )),
                        false => self.file(&source)?,
                    }
                }
            }
        }
        Ok(())
    }

    fn file(&mut self, source: &Source) -> Result<(), Error> {
        if let Some(problem) = unreadable_kind(&source.text) {
            return Err(source.error_on(1, problem));
        }
        let mut lines = source
            .text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with(['#', ';']));
        let Some(first) = lines.clone().next() else { return Ok(()) };
        self.has_content = true;
        let extension = source.path.extension().unwrap_or_default().to_ascii_lowercase();
        let is_named = |extensions: &[&str]| extensions.iter().any(|own| extension == *own);
        let has_key = first.split_whitespace().next().is_some_and(|word| word.ends_with(':'));
        let looks_like_yaml =
            has_key || first.starts_with(['{', '-', '%']) || first.starts_with("nodes:");
        if let Some(header) = csv::Header::find(&source.text) {
            header.read(source, &mut self.builder)
        } else if is_named(&["csv", "tsv"])
            || !looks_like_yaml && !first.contains(['=', '[']) && first.contains([',', ';'])
        {
            Err(source.error_on(1, csv::NO_HEADER))
        } else if !looks_like_yaml
            && (first.starts_with('[')
                || first.contains('=')
                || !is_named(&["yaml", "yml", "json"]))
        {
            self.hosts.read_ini(source)
        } else if lines.any(has_ansible_key) {
            self.hosts.read_yaml(source)
        } else {
            native::read(source, &mut self.builder)
        }
    }

    /// `base` is the directory that contains `host_vars` and `group_vars`.
    fn finish(mut self, base: &Path, files: &mut Files) -> Result<Machines, Error> {
        self.hosts.finish(base, files, &mut self.builder)?;
        Ok(with_objects(self.builder))
    }
}

fn with_objects(mut builder: Builder) -> Machines {
    let verdicts = native::read_objects(&mut builder);
    let mut machines = builder.finish();
    machines.verdicts = verdicts;
    machines
}

fn unreadable_kind(text: &str) -> Option<&'static str> {
    if text.starts_with("PK\x03\x04") {
        Some("this is a workbook or an archive; save it as CSV")
    } else if text.contains('\0') {
        Some("this is not UTF-8 text, nor UTF-16 with a byte order mark; save it as UTF-8")
    } else if text.starts_with("$ANSIBLE_VAULT") {
        Some("this is encrypted with ansible-vault. Give the output of `ansible-inventory --list`")
    } else if text.starts_with("#!/") || text.lines().any(|line| line.starts_with("plugin:")) {
        Some(
            "this is a program or a plugin's config. Have `inventory.command` run `ansible-inventory --list` on it",
        )
    } else {
        None
    }
}

fn has_ansible_key(line: &str) -> bool {
    let code = line.split(" #").next().unwrap_or_default();
    let keys = ["hosts:", "children:", "vars:", "\"hosts\"", "\"children\"", "\"_meta\""];
    keys.iter().any(|key| code.contains(key))
}
