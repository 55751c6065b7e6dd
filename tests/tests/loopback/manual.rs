//! These tests check that the manual's links resolve, and that the tests that it names exist.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

pub fn files(path: &Path, extension: &str) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path(), extension)).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().filter(|own| *own == extension).map(|_| path.into()))
        }
    }
}

fn all(places: &str, extension: &str) -> Vec<PathBuf> {
    places.split(' ').flat_map(|place| files(&Path::new(ROOT).join(place), extension)).collect()
}

fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
}

#[test]
fn every_link_has_its_file_and_its_heading() {
    let mut broken = Vec::new();
    for page in all("README.md CHANGELOG.md SECURITY.md CONTRIBUTING.md docs proto", "md") {
        let text = read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { page.clone() } else { page.with_file_name("").join(file) };
            let has_heading = |text: String| {
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            if !(target.exists()
                && (wanted.is_empty() || read_to_string(&target).is_ok_and(has_heading)))
            {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn each_known_failure_and_each_threat_names_tests_that_exist() {
    let code: String =
        all("crates tests", "rs").iter().map(|file| read_to_string(file).unwrap()).collect();
    for (page, least) in [("troubleshooting.md", 34), ("threat-model.md", 20)] {
        let text = read_to_string(Path::new(ROOT).join("docs").join(page)).unwrap();
        let table = text.split_once("| Test |\n").unwrap().1.lines().skip(1);
        let rows: Vec<_> = table.take_while(|row| row.starts_with('|')).collect();
        assert!(rows.len() >= least);
        for row in rows {
            let names: Vec<_> =
                row.rsplit('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect();
            assert!(!names.is_empty(), "{row}");
            names.iter().for_each(|name| assert!(code.contains(&format!("fn {name}")), "{name}"));
        }
    }
}
