//! Applies the deny list whenever it changes, until the process is stopped. After any failure the
//! last good list stays in force.

use std::io::Write;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use clap::Parser;
use nodeproof_revoker::cli::Cli;
use nodeproof_revoker::{List, authorizers, sockets};

const POLL: Duration = Duration::from_millis(200);
/// The revoker pauses this long after closing connections, so that no input can keep the API
/// server's clients from ever finishing a request.
const PAUSE_AFTER_CLOSING: Duration = Duration::from_secs(1);
/// This file holds the last `disconnect` value that was carried out, so that a restart does not
/// close connections again.
const CLOSED_FILE: &str = "revoked.closed";

fn main() {
    let mut cli = Cli::parse();
    // The API server is given paths in this directory, and it does not accept relative paths.
    cli.authorization_dir =
        std::path::absolute(&cli.authorization_dir).unwrap_or(cli.authorization_dir);
    let (mut reported, mut applied) = (None, None);
    loop {
        let stamps =
            [stamp(&cli.list), stamp(&cli.authorization_dir.join(authorizers::CONFIG_FILE))];
        if applied != Some(stamps) {
            let problem = apply(&cli).err();
            problem.iter().filter(|_| problem != reported).for_each(|problem| log(problem));
            applied = problem.is_none().then_some(stamps);
            reported = problem;
        }
        sleep(POLL);
    }
}

fn apply(Cli { list: path, authorization_dir: dir, port }: &Cli) -> Result<(), String> {
    let list = List::read(path)
        .map_err(|cause| format!("{}: {cause}; is `nodeproof follow` running?", path.display()))?;
    let write = |closed| {
        authorizers::write(dir, &list, closed).map_err(|cause| {
            let file = dir.join(authorizers::CONFIG_FILE);
            format!("{}: {cause}; run `nodeproof manifests --authorization-dir`", file.display())
        })
    };
    let cannot_close = |cause| {
        format!(
            "cannot close connections, so open watches continue: {cause}. Closing them needs CAP_NET_ADMIN, and a kernel with CONFIG_INET_DIAG_DESTROY"
        )
    };

    let memory = dir.join(CLOSED_FILE);
    let closed =
        std::fs::read_to_string(&memory).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
    let is_listened_on = sockets::check_kernel().and_then(|()| sockets::is_listened_on(*port));
    let can_close = is_listened_on.map_err(cannot_close).and_then(|is| {
        is.then_some(()).ok_or_else(|| {
            format!("nothing listens on port {port}; wait for the API server, or give --port")
        })
    });
    write(can_close.is_ok().then_some(closed))?;
    can_close?;
    if list.disconnect != closed {
        let count = sockets::close_all(*port).map_err(cannot_close)?;
        log(&format!("closed {count} connections to port {port}"));
        let written = write(Some(list.disconnect));
        let remembered = std::fs::write(&memory, list.disconnect.to_string());
        sleep(PAUSE_AFTER_CLOSING);
        written.and(remembered.map_err(|cause| format!("{}: {cause}", memory.display())))?;
    }
    Ok(())
}

fn stamp(path: &Path) -> Option<(u64, i64, i64)> {
    use std::os::unix::fs::MetadataExt;
    path.symlink_metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
}

fn log(line: &str) {
    // A failed write, such as to a closed pipe, must not end the process.
    let _ = writeln!(std::io::stderr(), "nodeproof-revoker: {line}");
}
