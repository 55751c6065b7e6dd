//! The operator's commands. Each returns a report, which is printed as text or as JSON.

mod adopt;
pub mod audit;
mod authorization;
mod ca;
mod check;
mod config;
mod demo;
mod enforce;
mod follow;
pub mod host;
mod init;
mod install;
mod ledger;
mod lint;
mod manifests;
mod manuals;
mod nodes;
mod on_nodes;
mod serve;
mod status;
pub mod tpm;
mod userdata;

use std::io::Write;
use std::time::Duration;

use nodeproof_system::Error;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cli::cluster::Ca;
use crate::cli::{Cli, Command, Ledger};

pub(crate) struct Report {
    text: String,
    json: Value,
    /// This lets a command print a report and still fail.
    verdict: Result<(), Error>,
}

pub async fn run(Cli { command, json }: Cli) -> Result<(), Error> {
    // Every HTTP client uses the process's default crypto provider, which may already be installed.
    let _ = nodeproof_system::tls::crypto_provider().install_default();
    let report = match command {
        Command::Serve { config, listen, no_publish, no_watch } => {
            return serve::run(&config.path, listen, !no_publish, !no_watch, json).await;
        }
        Command::Follow { config, api_server } => {
            return follow::run(&config.path, api_server, json).await;
        }
        Command::Demo { dir } => demo::run(dir).await,
        Command::Install(options) => Box::pin(install::run(options)).await,
        Command::Uninstall(options) => Box::pin(install::uninstall(options)).await,
        Command::Adopt(options) => adopt::run(options).await,
        Command::Enforce(options) => enforce::run(options).await,
        Command::Status(config) => status::run(&config).await,
        Command::Ca(Ca::Rotate(options)) => ca::rotate(options).await,
        Command::Lint { config, resources } => lint::run(config.as_deref(), &resources),
        Command::Init(options) => init::run(&options),
        Command::Check { config, admin_kubeconfig } => {
            check::run(&config.path, admin_kubeconfig.as_deref()).await
        }
        Command::Manifests { config, offline, rbac_only, authorization_dir, kubeadm_config } => {
            manifests::run(
                &config,
                &offline,
                authorization_dir.as_deref(),
                kubeadm_config.as_deref(),
                rbac_only,
            )
            .await
        }
        Command::BreakGlass { admin_kubeconfig } => {
            manifests::break_glass(admin_kubeconfig.as_deref()).await
        }
        Command::Userdata(options) => userdata::run(options).await,
        Command::Manuals { dir } => manuals::run(&dir),
        Command::Tpm(command) => tpm::run(command).await,
        Command::Nodes(command) => nodes::run(command).await,
        Command::Ledger(Ledger::Create(config)) => ledger::create(&config.path).await,
        Command::Ledger(Ledger::Migrate(config)) => ledger::migrate(&config.path).await,
        Command::Ledger(Ledger::Backup { config, out }) => ledger::backup(&config.path, &out).await,
        Command::Ledger(Ledger::Restore(options)) => ledger::restore(options).await,
        Command::Audit(command) => match audit::run(command, json).await.transpose() {
            Some(report) => report,
            None => return Ok(()),
        },
    };
    let report = report.unwrap_or_else(|error| Report {
        text: String::new(),
        json: json!({ "error": error.to_string() }),
        verdict: Err(error),
    });
    let shown = if json {
        nodeproof_audit::ascii(&format!("{:#}", report.json)).into()
    } else {
        report.text
    };
    match shown.lines().try_for_each(|line| writeln!(std::io::stdout(), "{line}")) {
        // A closed pipe, as with `| head`, is not a failure.
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            report.verdict.and(Err(Error::Failed(format!("cannot print the result: {cause}"))))
        }
        _ => report.verdict,
    }
}

impl Report {
    fn done(text: String, json: Value) -> Self {
        Self { text, json, verdict: Ok(()) }
    }
}

/// Prints to stderr, so that the text does not mix with the command's output.
fn print_to_stderr(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Repeats `attempt` until it succeeds. After `time_limit`, it returns the latest error.
async fn retried<T>(
    time_limit: Duration,
    mut attempt: impl AsyncFnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < time_limit => {
                sleep(
                    (began.elapsed() / 10)
                        .clamp(Duration::from_millis(250), Duration::from_secs(2)),
                )
                .await
            }
            result => return result,
        }
    }
}

/// Pads each column to its widest cell, ignoring cells that are wider than any terminal.
fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let width = |column: usize| {
        rows.iter().map(|row| row[column].len()).filter(|width| *width <= 256).max().unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Quotes one word of a shell command that is printed for people to paste.
fn shell_word(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into_owned()
}
