//! Builds the files of a release once, from the binaries under test.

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

/// Resolves a path relative to the repository's root.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

pub fn dist() -> &'static Path {
    &DIST
}

/// Returns a directory with the first release's `source`, and its packages in `dist`.
pub fn first_release() -> PathBuf {
    std::env::var_os("NODEPROOF_FIRST_RELEASE").expect("run this with tests/run --long").into()
}

/// Returns the program's release file for this architecture whose name ends with `ending`.
pub fn artifact(program: &str, ending: &str) -> PathBuf {
    dist().join(format!("{program}-{VERSION}-{}{ending}", std::env::consts::ARCH))
}

/// Returns the shell blocks under a heading of the manual.
pub fn blocks(page: &str, heading: &str) -> Vec<String> {
    let page = std::fs::read_to_string(source("docs").join(page)).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    section.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().into()).collect()
}

/// Runs a script with the Python that has the validators that `tests/run` installs.
pub fn python(script: &str) -> Command {
    let python = std::env::var("NODEPROOF_PYTHON").expect("run the lab with tests/run");
    let mut command = Command::new(python);
    command.args(["-c", script]);
    command
}
