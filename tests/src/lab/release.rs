//! The files of a release, packed once from the binaries under test.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::{Run, binary, once_per_run};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

static DIST: LazyLock<PathBuf> = LazyLock::new(|| once_per_run("release", pack).join("dist"));

fn pack(directory: &Path) {
    let (programs, dist) = (directory.join("programs"), directory.join("dist"));
    let default = std::env::var("NODEPROOF_DEFAULT_AGENT").expect("run the lab with tests/run");
    for (built, name) in [
        (binary("nodeproof"), "nodeproof"),
        (binary("nodeproof-revoker"), "nodeproof-revoker"),
        (binary("nodeproof-agent"), "nodeproof-agent-tpm"),
        (default.into(), "nodeproof-agent"),
    ] {
        Command::new("install")
            .arg("-Ds")
            .arg(built)
            .arg(programs.join(name))
            .run()
            .assert_success();
    }
    Command::new(source("packaging/pack")).arg(programs).arg(&dist).run().assert_success();
}

/// A path in the project.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

pub fn dist() -> &'static Path {
    &DIST
}

/// The file of this program for this machine, whose name ends so.
pub fn artifact(program: &str, ending: &str) -> PathBuf {
    dist().join(format!("{program}-{VERSION}-{}{ending}", std::env::consts::ARCH))
}

/// The shell blocks under a heading of the manual.
pub fn blocks(page: &str, heading: &str) -> Vec<String> {
    let page = std::fs::read_to_string(source("docs").join(page)).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    section.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().into()).collect()
}

/// With the validators that `tests/run` installs.
pub fn python(script: &str) -> Command {
    let python = std::env::var("NODEPROOF_PYTHON").expect("run the lab with tests/run");
    let mut command = Command::new(python);
    command.args(["-c", script]);
    command
}
