//! The `nodeproof-agent` binary parses the command line, calls the library and prints the result.

#[cfg(feature = "tpm")]
mod tss;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use nodeproof_agent::cli::{Cli, Command};
use nodeproof_agent::doctor::Diagnosis;
use nodeproof_agent::tpm::OpenTpm;
use nodeproof_agent::{Agent, Error, Outcome, Settings, Status};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

#[cfg(feature = "tpm")]
use crate::tss::describe as describe_tpm;

/// The resident agent pauses for at most this long after a round that reached no verifier.
const PAUSE_WHEN_UNREACHABLE: Duration = Duration::from_secs(15);

const PAUSE_WHEN_REFUSED: Duration = Duration::from_mins(2);

#[cfg(feature = "tpm")]
const OPEN_TPM: Option<OpenTpm> = Some(tss::open);
#[cfg(not(feature = "tpm"))]
const OPEN_TPM: Option<OpenTpm> = None;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    let json = cli.json;
    match run(cli).await {
        Ok(code) => code,
        Err(error) => {
            log_line(&format!("error: {error}"));
            if json {
                print(
                    &json!({ "error": error.to_string(), "refusal": error.refusal() }).to_string(),
                );
            }
            error.exit_code().into()
        }
    }
}

async fn run(Cli { command, root, json }: Cli) -> Result<ExitCode, Error> {
    let root =
        std::path::absolute(root).map_err(|cause| Error::Usage(format!("--root: {cause}")))?;
    let agent =
        |timeout| Agent { root: root.clone(), timeout, log_line: &log_line, open_tpm: OPEN_TPM };
    match command {
        Command::Join(join) => {
            let (agent, pause) = (agent(join.timeout), join.retry_refusals);
            report(keep_joining(&agent, join.settings()?, pause).await?, json);
        }
        Command::Doctor(join) => {
            return Ok(diagnose(&agent(Duration::ZERO).doctor(join.given()?).await?, json));
        }
        Command::Renew(renew) if renew.resident => {
            stay_resident(&agent(Duration::ZERO), renew.interval, json).await?;
        }
        Command::Renew(renew) => report(agent(renew.timeout).renew(renew.force).await?, json),
        Command::Status => return Ok(show(agent(Duration::ZERO).status().await?, json)),
        Command::Credential => print(&agent(Duration::ZERO).credential().await?.to_string()),
        Command::Tpm(device) => {
            let found = describe_tpm(&device.settings()?)?;
            let [key, kind, certificate] = ["endorsement_key", "kind", "certificate"]
                .map(|field| found[field].as_str().unwrap_or_default());
            print(&if json {
                found.to_string()
            } else {
                format!("endorsement_key: {key}  # {kind}; certificate: {certificate}")
            });
        }
        Command::Release => {
            agent(Duration::from_secs(60)).release().await?;
            let text = "Released this node. Stop `nodeproof-agent join` and `renew` from running here, \
                        and restart the kubelet.";
            print(&if json { json!({ "outcome": "released" }).to_string() } else { text.into() });
        }
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(not(feature = "tpm"))]
fn describe_tpm(_: &nodeproof_agent::tpm::TpmSettings) -> Result<serde_json::Value, Error> {
    Err(nodeproof_agent::tpm::unsupported())
}

/// Joins, and retries after final refusals if `pause` is set. The join unit must not fail, because
/// systemd never starts the units that were waiting for a failed unit.
async fn keep_joining(
    agent: &Agent<'_>,
    settings: Settings,
    pause: Option<Duration>,
) -> Result<(Outcome, Status), Error> {
    loop {
        match (agent.join(settings.clone()).await, pause) {
            (Err(error @ Error::Refused { .. }), Some(pause)) => {
                log_line(&format!("waiting for an operator: {error}"));
                rest(pause).await;
            }
            (ended, _) => return ended,
        }
    }
}

async fn rest(pause: Duration) {
    let pause = pause.clamp(Duration::from_millis(100), Duration::from_secs(86_400));
    tokio::time::sleep(pause.mul_f64(0.8 + fastrand::f64() / 5.0)).await;
}

/// Renews in a loop until SIGTERM, a usage error or a refusal that is not retryable and not of a machine that attests.
async fn stay_resident(agent: &Agent<'_>, interval: Duration, json: bool) -> Result<(), Error> {
    let mut terminate =
        signal(SignalKind::terminate()).map_err(|e| Error::NotYet(e.to_string()))?;
    let rounds = async {
        let mut port = None;
        loop {
            if let Err(error @ Error::NotYet(_)) = agent.reserve_port(&mut port) {
                log_line(&format!("the next renewal may fail: {error}"));
            }
            let pause = match agent.renew(false).await {
                Ok((Outcome::Unchanged, _)) => interval,
                Ok((Outcome::OutOfTouch, _)) => interval.min(PAUSE_WHEN_UNREACHABLE),
                Ok(done) => {
                    report(done, json);
                    interval
                }
                // To exit would end the quotes too, and make the node stale.
                Err(error @ Error::Refused { .. }) if !error.is_retryable() && agent.attests() => {
                    log_line(&format!("waiting for an operator: {error}"));
                    PAUSE_WHEN_REFUSED
                }
                Err(error @ Error::Refused { .. }) if !error.is_retryable() => return Err(error),
                Err(error @ Error::Usage(_)) => return Err(error),
                // The CA pin worked before, so even an untrusted server at a verifier's address is
                // treated as an outage.
                Err(error) => {
                    log_line(&format!("this round failed: {error}"));
                    interval.min(PAUSE_WHEN_UNREACHABLE)
                }
            };
            rest(pause).await;
        }
    };
    #[cfg(feature = "tpm")]
    let attesting = agent.keep_attesting(tss::attest);
    #[cfg(not(feature = "tpm"))]
    let attesting = std::future::pending::<std::convert::Infallible>();
    tokio::select! {
        ended = rounds => ended,
        never = attesting => match never {},
        _ = terminate.recv() => Ok(()),
    }
}

fn report((outcome, status): (Outcome, Status), json: bool) {
    if json {
        return print(&json!({ "outcome": outcome, "status": status }).to_string());
    }
    let Status { node, cluster, expires_at, renew_at, audit_id, kubeconfig, .. } = &status;
    let name = &node.name;
    print(&match outcome {
        Outcome::Joined | Outcome::Renewed if status.token_file.is_some() => format!(
            "Admitted to {cluster} as {name} (audit ID {audit_id}).\nWrote {}; its token works \
             once, until {expires_at:.0}.",
            status.token_file.as_ref().unwrap_or(kubeconfig).display()
        ),
        Outcome::Joined => format!(
            "Joined {cluster} as {name} (audit ID {audit_id}).\nThe certificate of {} is valid \
             until {expires_at:.0}.",
            kubeconfig.display()
        ),
        Outcome::Renewed => format!("Renewed {name} until {expires_at:.0} (audit ID {audit_id})."),
        Outcome::Updated => format!("{name} has joined {cluster}; brought its files up to date."),
        Outcome::Unchanged | Outcome::OutOfTouch if status.renewed_by_kubelet => {
            format!(
                "{name} has joined {cluster}; nothing to do. Its kubelet renews by itself, as long as `renew` runs here."
            )
        }
        Outcome::Unchanged | Outcome::OutOfTouch => {
            format!("{name} has joined {cluster}; nothing to do. Renewal is due at {renew_at:.0}.")
        }
    });
}

fn diagnose(diagnosis: &Diagnosis, json: bool) -> ExitCode {
    let is_healthy = diagnosis.is_healthy();
    if json {
        print(&json!({ "ok": is_healthy, "checks": diagnosis.checks }).to_string());
    } else {
        for check in &diagnosis.checks {
            let status = format!("{:?}", check.status).to_lowercase();
            print(&format!("{status:<4}  {:<8}  {}", check.name, check.detail));
        }
        print(
            "Only a real join checks the ledger, the join window, the boot policy and the issuer.",
        );
    }
    if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn show(status: Option<Status>, json: bool) -> ExitCode {
    print(&match &status {
        _ if json => json!({ "joined": status.is_some(), "status": status }).to_string(),
        None => "This machine has not joined a cluster.".into(),
        Some(status) => table(status),
    });
    if status.is_some_and(|status| status.is_healthy()) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn table(status: &Status) -> String {
    fn list(items: &[impl ToString]) -> String {
        items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }
    let expired = if status.expired { " (expired: run `nodeproof-agent renew`)" } else { "" };
    let rows = [
        ("Cluster", status.cluster.to_string()),
        ("Node", status.node.name.to_string()),
        ("Instance", status.instance.clone()),
        ("Group", status.node.group.to_string()),
        ("Node IP", list(&status.node.node_ips)),
        ("API", status.api_url.clone()),
        ("Verifiers", list(&status.verifiers)),
        (
            "Renews",
            if status.renewed_by_kubelet {
                "by the kubelet".into()
            } else {
                format!("{:.0}", status.renew_at)
            },
        ),
        ("Expires", format!("{:.0}{expired}", status.expires_at)),
        ("Audit ID", status.audit_id.to_string()),
        (
            "Admitted",
            match (&status.denial, status.admitted) {
                (Some(why), _) => format!("no: {why}"),
                (None, Some(_)) => "yes".into(),
                (None, None) => "not known: no verifier has reported it".into(),
            },
        ),
    ];
    let stale = status
        .stale_files
        .iter()
        .map(|file| ("Stale", format!("{} (run `nodeproof-agent renew`)", file.display())));
    let restarts = status.restart.iter().map(|why| ("Restart", why.clone()));
    let lines = rows
        .into_iter()
        .chain(status.attestation.as_ref().map(|attestation| ("Attested", attestation.to_string())))
        .chain(status.identity_problem.clone().map(|problem| ("Identity", problem)))
        .chain(status.place_problem.clone().map(|problem| ("Moved", problem)))
        .chain(status.credential_problem.clone().map(|problem| ("Problem", problem)))
        .chain(status.hosts_conflicts.iter().map(|line| ("Hosts", line.clone())))
        .chain(stale)
        .chain(restarts)
        .map(|(label, value)| format!("{label:<10} {value}"));
    lines.collect::<Vec<_>>().join("\n")
}

// A closed pipe must not turn a finished join into a panic.
fn print(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

fn log_line(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}
