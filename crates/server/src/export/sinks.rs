//! Sinks stream the log: every record to stdout, and findings to a webhook. Each sink reads the
//! log's files from a saved cursor, so it delivers each record at least once, even after an outage
//! or a restart.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nodeproof_audit::query::Finding;
use nodeproof_audit::{Cursor, Head, Log, Prefilter, Record, Sources};
use nodeproof_config::audit;
use nodeproof_protocol::{ClusterName, printable};
use nodeproof_providers::error_chain;
use nodeproof_system::Error;
use nodeproof_system::files::write_whole;
use reqwest::{Certificate, Client};
use serde_json::{Value, json};
use tokio::sync::{Mutex, oneshot};

use crate::audit::blocking;

const TIMEOUT: Duration = Duration::from_secs(10);
const FINDINGS_AT_ONCE: usize = 100;
const RECORDS_AT_ONCE: usize = 1000;
const LINES_OF_TEXT: usize = 10;

pub(super) struct Sink {
    webhook: Option<Webhook>,
    sources: Sources,
    /// The cursor is saved in this file.
    path: PathBuf,
    cursor: Mutex<Cursor>,
}

pub struct Webhook {
    settings: audit::Webhook,
    cluster: ClusterName,
    http: Client,
}

impl Sink {
    pub fn stdout(directory: &Path) -> Result<Self, Error> {
        Self::open(directory, ".stdout.cursor", None)
    }

    pub fn webhook(directory: &Path, webhook: Webhook) -> Result<Self, Error> {
        Self::open(directory, ".webhook.cursor", Some(webhook))
    }

    /// A new sink starts at the end of the log. A sink whose cursor file is damaged starts again
    /// from the beginning.
    fn open(directory: &Path, name: &str, webhook: Option<Webhook>) -> Result<Self, Error> {
        let (sources, path) = (Sources::directory(directory), directory.join(name));
        let cursor = match std::fs::read(&path) {
            Ok(json) => serde_json::from_slice::<(u32, Cursor)>(&json).unwrap_or_default().1,
            Err(_) => store(&path, sources.end()?)?,
        };
        Ok(Self { webhook, sources, path, cursor: cursor.into() })
    }

    pub fn name(&self) -> &'static str {
        if self.webhook.is_some() { "webhook" } else { "stdout" }
    }

    /// Delivers new records, and returns once the sink has caught up.
    pub async fn deliver(&self, log: &Log) -> Result<(), Error> {
        let mut cursor = self.cursor.lock().await;
        loop {
            let (lines, next) = self.next_lines(cursor.clone(), log.head()).await?;
            if lines.is_empty() {
                *cursor = next;
                return Ok(());
            }
            match &self.webhook {
                Some(webhook) => webhook.send(&lines).await?,
                None => print(lines.concat()).await?,
            }
            cursor.clone_from(&next);
            let path = self.path.clone();
            blocking(move || store(&path, next)).await?;
        }
    }

    async fn next_lines(
        &self,
        mut cursor: Cursor,
        durable: Head,
    ) -> Result<(Vec<Vec<u8>>, Cursor), Error> {
        let (sources, only_findings) = (self.sources.clone(), self.webhook.is_some());
        let mut prefilter = Prefilter::of_events(if only_findings { Finding::EVENTS } else { &[] });
        prefilter.durable = Some(durable);
        let limit = if only_findings { FINDINGS_AT_ONCE } else { RECORDS_AT_ONCE };
        blocking(move || {
            let mut lines = Vec::new();
            sources.read(&mut cursor, &prefilter, &drop, |line| {
                if !only_findings || Record::parse(line).as_ref().and_then(Finding::of).is_some() {
                    lines.push(line.to_vec());
                }
                if lines.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
            Ok((lines, cursor))
        })
        .await
    }
}

fn store(path: &Path, cursor: Cursor) -> Result<Cursor, Error> {
    const FORMAT_VERSION: u32 = 1;
    let json = json!([FORMAT_VERSION, cursor]).to_string();
    write_whole(path, json.as_bytes(), 0o640, true).map_err(|cause| Error::file(path, cause))?;
    Ok(cursor)
}

/// Writes to stdout on a detached thread. A write to a pipe that nobody reads blocks forever, and
/// must not keep the process from exiting.
async fn print(bytes: Vec<u8>) -> Result<(), Error> {
    let (done, result) = oneshot::channel();
    let write = move || done.send(std::io::stdout().write_all(&bytes));
    let failed = |cause: &dyn std::fmt::Display| Error::Temporary(cause.to_string());
    std::thread::Builder::new().spawn(write).map_err(|cause| failed(&cause))?;
    result.await.map_err(|cause| failed(&cause))?.map_err(|cause| failed(&cause))
}

impl Webhook {
    /// Reads the webhook's files once, so that a mistake fails now and not at the first finding.
    pub fn new(settings: &audit::Webhook, cluster: &ClusterName) -> Result<Self, Error> {
        let mut http =
            Client::builder().redirect(reqwest::redirect::Policy::none()).timeout(TIMEOUT);
        if let Some(path) = &settings.ca_file {
            http = http.tls_certs_only(
                nodeproof_config::certificates::read_certificates(path)?
                    .iter()
                    .filter_map(|der| Certificate::from_der(der).ok()),
            );
        }
        let http = http.build().map_err(|error| Error::Usage(error_chain(&error)))?;
        let webhook = Self { settings: settings.clone(), cluster: cluster.clone(), http };
        webhook.request().map(drop).map(|()| webhook)
    }

    /// Returns the URL without its path, because the path may be a secret.
    pub fn origin(&self) -> Result<String, Error> {
        Ok(self.settings.url()?.origin().ascii_serialization())
    }

    /// Builds a request. The URL and the token are read each time, so that they can be rotated.
    fn request(&self) -> Result<reqwest::RequestBuilder, Error> {
        let request =
            self.http.post(self.settings.url()?).header("content-type", "application/json");
        let Some(path) = &self.settings.token_file else { return Ok(request) };
        let token = nodeproof_system::text::read(path).map_err(|cause| Error::file(path, cause))?;
        Ok(request.bearer_auth(token.trim()))
    }

    async fn send(&self, lines: &[Vec<u8>]) -> Result<(), Error> {
        let (mut findings, mut text) = (Vec::new(), Vec::new());
        for line in lines {
            let Some((record, kind)) = Record::parse(line)
                .and_then(|record| Finding::of(&record).map(|kind| (record, kind)))
            else {
                continue;
            };
            let (title, node) = (kind.title(), record.subject().unwrap_or("no node"));
            let summary = printable(&format!(
                "{title}: {node}: {} (audit ID {})",
                record.headline(),
                record.id
            ));
            // The text is escaped because a chat service would render markup that a caller
            // supplied.
            text.push(format!(
                "`{}`",
                summary
                    .replace('`', "'")
                    .replace('&', "&amp;")
                    .replace('<', "&lt;")
                    .replace('>', "&gt;")
            ));
            let whole: Value = serde_json::from_slice(line).unwrap_or_default();
            findings.push(json!({ "kind": kind, "is_grave": kind.is_grave(), "summary": summary, "advice": kind.advice(), "record": whole }));
        }
        text.truncate(LINES_OF_TEXT);
        let text = format!(
            "nodeproof findings in {}: {}\n{}",
            self.cluster,
            findings.len(),
            text.join("\n")
        );
        let body =
            json!({ "version": 1, "cluster": self.cluster, "text": text, "findings": findings });
        let sent = self.request()?.body(body.to_string()).send().await;
        match sent.map_err(|error| error_chain(&error.without_url())).map(|reply| reply.status()) {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(Error::Temporary(format!("{} answered {status}", self.origin()?))),
            Err(cause) => Err(Error::Temporary(format!("{}: {cause}", self.origin()?))),
        }
    }
}
