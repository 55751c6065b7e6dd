//! These helpers run programs, and wait for conditions with a timeout.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

/// Only a failing test ever waits this long.
const TIMEOUT: Duration = Duration::from_secs(120);

/// Returns the path of a workspace binary from the same build as this program.
pub fn binary(name: &str) -> PathBuf {
    let own = std::env::current_exe().unwrap();
    let found = own.ancestors().skip(1).take(2).map(|dir| dir.join(name)).find(|at| at.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; build or test the whole workspace"))
}

#[track_caller]
pub fn wait_until(what: &str, done: impl FnMut() -> bool) {
    assert!(poll(TIMEOUT, done), "gave up waiting until {what}");
}

fn poll(time_limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < time_limit {
        if done() {
            return true;
        }
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(5), TIMEOUT / 200));
    }
    false
}

#[derive(Debug)]
pub struct Finished {
    /// The code is `None` if a signal ended the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    /// Splits `words` at whitespace, and adds each word as an argument.
    fn words(&mut self, words: &str) -> &mut Self;
    fn run(&mut self) -> Finished;
    fn start(&mut self) -> Daemon;
}

impl Run for Command {
    fn words(&mut self, words: &str) -> &mut Self {
        self.args(words.split_whitespace())
    }

    fn run(&mut self) -> Finished {
        let output = self.output().unwrap_or_else(|cause| panic!("{self:?}: {cause}"));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Finished {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    fn start(&mut self) -> Daemon {
        let log = NamedTempFile::new().unwrap();
        let to_log = || log.as_file().try_clone().unwrap();
        let child = self.stdin(Stdio::null()).stdout(to_log()).stderr(to_log()).spawn();
        let name =
            format!("{:?} {:?}", self.get_program(), self.get_args().take(3).collect::<Vec<_>>());
        Daemon { child: child.unwrap_or_else(|cause| panic!("{name}: {cause}")), log, name }
    }
}

impl Finished {
    #[track_caller]
    pub fn assert_success(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.assert_success()).unwrap()
    }

    /// Asserts the exit code and that the output contains `words`. Returns all of the output.
    #[track_caller]
    pub fn fails(self, code: i32, words: &str) -> String {
        let printed = self.stdout + &self.stderr;
        assert!(printed.contains(words), "no {words:?} in: {printed}");
        assert_eq!(self.code, Some(code), "{printed}");
        printed
    }
}

/// A daemon runs in the background until this value is dropped. A failing test prints its log.
pub struct Daemon {
    child: Child,
    log: NamedTempFile,
    name: String,
}

impl Daemon {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_for(&mut self, words: &str) {
        wait_until(&format!("the log has {words:?}"), || {
            self.has_ended() || self.log().contains(words)
        });
        assert!(self.log().contains(words), "it ended without saying {words:?}");
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once the child has been reaped, another process may have its ID.
        if !self.has_ended() {
            kill(Pid::from_raw(self.id() as i32), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn wait(mut self) -> Finished {
        wait_until("the program has ended", || self.has_ended());
        Finished {
            code: self.child.wait().unwrap().code(),
            stdout: self.log(),
            stderr: String::new(),
        }
    }

    #[track_caller]
    pub fn stop(mut self) -> Finished {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {}\n{}", self.name, lines[lines.len().saturating_sub(15)..].join("\n"));
        }
        self.signal(Signal::SIGTERM);
        if !poll(Duration::from_secs(10), || self.has_ended()) {
            self.signal(Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}
