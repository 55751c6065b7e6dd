//! Keeps the source in the shape that `docs/architecture.md` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

use crate::manual::{ROOT, files};

fn crates() -> Vec<PathBuf> {
    let entries = Path::new(ROOT).join("crates").read_dir().unwrap();
    entries.map(|entry| entry.unwrap().path().join("src")).collect()
}

/// Returns each file's top-level module, and its code without tests and comments.
fn sources(src: &Path) -> Vec<(String, String)> {
    let left_out = Regex::new(r"//.*|(?s:#\[cfg\(test\)\]\n\S* ?mod tests \{.*)").unwrap();
    let read = |file: PathBuf| {
        let path = file.strip_prefix(src).unwrap().with_extension("");
        let module = path.iter().next().unwrap().to_string_lossy().into();
        let code = left_out.replace_all(&read_to_string(&file).unwrap(), "").into();
        path.iter().all(|part| part != "tests").then_some((module, code))
    };
    files(src, "rs").into_iter().filter_map(read).collect()
}

#[test]
fn no_crate_has_over_a_quarter_of_the_source() {
    let lines =
        |src: &PathBuf| sources(src).iter().map(|(_, code)| code.lines().count()).sum::<usize>();
    let total: usize = crates().iter().map(lines).sum();
    crates().iter().for_each(|src| assert!(lines(src) * 4 <= total, "{src:?}"));
}

#[test]
fn no_modules_import_each_other() {
    let export = Regex::new(r"use (?:self::)?(\w+)::([^;]*);").unwrap();
    let import = Regex::new(r"crate::(\{[^;]*|\w+)").unwrap();
    let first_name = Regex::new(r"(\w+)(?:::(?:\{[^}]*\}|\w+))*").unwrap();
    let names =
        |list: &str| Vec::from_iter(first_name.captures_iter(list).map(|name| name[1].to_owned()));
    for src in crates() {
        let (roots, modules): (Vec<_>, Vec<_>) =
            sources(&src).into_iter().partition(|(name, _)| name == "lib" || name == "main");
        let exports = roots.iter().flat_map(|(_, code)| export.captures_iter(code));
        let mut module_of = BTreeMap::from_iter(exports.flat_map(|found| {
            names(&found[2]).into_iter().map(move |name| (name, found[1].to_owned()))
        }));
        module_of.extend(modules.iter().map(|(name, _)| (name.clone(), name.clone())));

        let mut imports = BTreeSet::new();
        for (from, code) in &modules {
            let used = import.captures_iter(code).flat_map(|found| names(&found[1]));
            imports.extend(
                used.filter_map(|name| module_of.get(&name))
                    .filter(|to| *to != from)
                    .map(|to| (from, to)),
            );
        }
        // Repeatedly removing the imports of modules that import nothing leaves only cycles.
        for _ in &modules {
            let importers = BTreeSet::from_iter(imports.iter().map(|(from, _)| *from));
            imports.retain(|(_, to)| importers.contains(to));
        }
        assert!(imports.is_empty(), "{src:?}: {imports:?}");
    }
}
