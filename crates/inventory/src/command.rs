//! Runs the program that prints an inventory.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use nodeproof_config::inventory::Command;
use nodeproof_protocol::printable;
use nodeproof_system::Error;

use crate::files::{self, Files, MAX_BYTES};
use crate::{Machines, Rules, format};

const POLL: Duration = Duration::from_millis(20);
const MAX_COMPLAINT_BYTES: u64 = 1 << 20;

/// Without these, Ansible prints an empty inventory and exits with 0 when a plug-in cannot reach its source.
const STRICT_ANSIBLE: [&str; 2] =
    ["ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED", "ANSIBLE_INVENTORY_UNPARSED_FAILED"];

/// Returns the program's output and its machines. `output` is where the verifier keeps that, and names it in errors.
pub fn run(command: &Command, output: &Path, rules: &Rules) -> Result<(Vec<u8>, Machines), Error> {
    let failed = |problem: &dyn std::fmt::Display| {
        Error::Temporary(printable(&format!(
            "the inventory's program {}: {problem}",
            command.program.display()
        )))
    };
    let printed = output_of(command).map_err(|cause| failed(&cause))?;
    let source = files::decode(output, &printed);
    if !source.text.ends_with(['\n', '}']) {
        return Err(failed(&"its output is empty or was cut: it must end with a line break"));
    }
    let machines =
        format::parse(&source, rules, &mut Files::default()).map_err(|error| failed(&error))?;
    Ok((printed, machines))
}

/// The output goes to files, so that a child that outlives the program cannot keep a pipe open.
fn output_of(command: &Command) -> io::Result<Vec<u8>> {
    let (scratch, stdout, stderr) =
        (tempfile::tempdir()?, tempfile::tempfile()?, tempfile::tempfile()?);
    let mut child = process::Command::new(&command.program)
        .args(&command.arguments)
        .current_dir(&command.directory)
        .envs(STRICT_ANSIBLE.map(|name| (name, "true")))
        .env("ANSIBLE_LOCAL_TEMP", scratch.path())
        .stdin(Stdio::null())
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .process_group(0)
        .spawn()?;
    let (began, exceeds) =
        (Instant::now(), |file: &File, limit| file.metadata().is_ok_and(|file| file.len() > limit));
    let is_too_long = || exceeds(&stdout, MAX_BYTES) || exceeds(&stderr, MAX_COMPLAINT_BYTES);
    let status = loop {
        match child.try_wait()? {
            None if began.elapsed() < command.timeout && !is_too_long() => std::thread::sleep(POLL),
            None => {
                killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL)?;
                break child.wait().map(|_| None)?;
            }
            ended => break ended,
        }
    };
    match status {
        _ if is_too_long() => {
            Err(io::Error::other("it printed over 64 MiB, or over 1 MiB of errors"))
        }
        None => Err(io::Error::other(format!(
            "it took over {:?}; raise inventory.timeout",
            command.timeout
        ))),
        Some(status) if status.success() => content(stdout, MAX_BYTES),
        Some(status) => Err(io::Error::other(format!(
            "it ended with {status}: {}",
            String::from_utf8_lossy(&content(stderr, 600)?).trim()
        ))),
    }
}

fn content(mut file: File, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}
