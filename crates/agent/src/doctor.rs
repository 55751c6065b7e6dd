//! Implements `doctor`, which runs each step of a join once and stops before the first step that
//! would change anything.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::Claim;
use nodeproof_protocol::message::Welcome;
use serde::Serialize;

use crate::attempt::{Proven, prove};
use crate::commands::LOCKING;
use crate::connection::Connection;
use crate::keys::PrivateKey;
use crate::responder::Responder;
use crate::state::{State, Store, saved_identity};
use crate::{Agent, AttemptInputs, Error, Retry, Settings, files, hosts};

/// The limit is far more than a round trip, and less than controller-manager backdates certificates
/// by.
const MAX_SKEW: SignedDuration = SignedDuration::from_mins(1);
/// `doctor` waits this long for the lock, so that the resident agent can finish a round.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const BUSY: &str = "a join is under way, and logs what it waits for: journalctl -u nodeproof-join. \
                    To try each step here, stop it first";

const NO_EVENT_LOG: &str = "it met the challenge, but there is no event log, so only a policy of `pcrs` can pass. \
    Switch Secure Boot on, or mount securityfs";

#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    pub checks: Vec<Check>,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub status: Verdict,
    pub name: &'static str,
    /// For a check that did not pass, the detail gives the cause and the fix.
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warn,
    Fail,
    /// The check was skipped because an earlier check failed.
    Skip,
}

impl Agent<'_> {
    /// Runs the checks without writing any file. Each verifier records the attempt as an abandoned
    /// join.
    pub async fn doctor(&self, given: Option<Settings>) -> Result<Diagnosis, Error> {
        let settings = &given.map_or_else(|| self.latest_settings(), Ok)?;
        let mut found = Diagnosis::default();
        let is_ours = |saved: &State| saved.is_same_cluster(settings);
        let saved = found.note("disk", self.disk(), |saved| match saved {
            Some(saved) if is_ours(saved) => format!("it has joined as {}", saved.node.name),
            Some(saved) => {
                format!(
                    "it has joined {}, with another --cluster or CA pin",
                    saved.settings.cluster
                )
            }
            None => "it has not joined a cluster".into(),
        });
        let saved = saved.flatten().filter(is_ours);
        if let Some(problem) =
            saved.as_ref().and_then(|saved| saved.status(&self.root).credential_problem)
        {
            found.add(Verdict::Fail, "disk", problem);
        }
        // The lock is held to the end, because a concurrent join would share the callback port and
        // could receive this run's callback.
        let mut retry = Retry::new(LOCK_TIMEOUT, &|_| {});
        let store = retry.until_ok(LOCKING, async || Store::lock_if_present(&self.root)).await;
        let busy =
            |error: Error| if error.is_retryable() { Error::NotYet(BUSY.into()) } else { error };
        let _store = store.map_err(busy)?;

        let claim = found.note("machine", settings.machine.claim().await, Claim::to_string);
        if claim.is_some() && settings.machine.is_in_warm_pool().await.unwrap_or_default() {
            found.add(Verdict::Warn, "machine", "it is in a warm pool, so `join` will wait".into());
        }
        let saved_key = claim
            .as_ref()
            .and_then(|claim| self.identity(&mut found, settings, claim, saved.as_ref()));
        let identity = saved_key.unwrap_or_else(PrivateKey::generate);
        let tpm = self.tpm_for(settings, &identity).transpose();
        let tpm = tpm.and_then(|tpm| found.note("tpm", tpm, |_| "its keys are loaded".into()));

        let held = AttemptInputs { tpm: tpm.as_deref(), ..AttemptInputs::only(&identity) };
        let status =
            if saved.is_some() && settings.tpm.is_some() { self.status().await? } else { None };
        if let Some(attestation) = status.and_then(|status| status.attestation) {
            let verdict = if attestation.problem.is_some() { Verdict::Fail } else { Verdict::Ok };
            found.add(verdict, "attested", attestation.to_string());
        }
        let trusting = saved.map(|saved| self.with_settings(settings, saved).trusting());
        for &server in &settings.servers {
            found
                .visit(
                    &self.root,
                    server,
                    trusting.as_ref().unwrap_or(settings),
                    claim.as_ref(),
                    held,
                )
                .await;
        }
        Ok(found)
    }

    /// Returns the settings of the latest join with the verifier addresses that were last
    /// announced, because the addresses in the original flags may no longer exist.
    fn latest_settings(&self) -> Result<Settings, Error> {
        let problem = "this machine has not joined, so give the flags of `join`. With the systemd units: \
                       . /etc/default/nodeproof-agent; nodeproof-agent doctor $NODEPROOF_JOIN_FLAGS";
        let saved = State::load(&self.root)?.ok_or_else(|| Error::Usage(problem.into()))?;
        Ok(match saved.control_plane.verifiers {
            servers if servers.is_empty() => saved.settings,
            servers => Settings { servers, ..saved.settings },
        })
    }

    fn disk(&self) -> Result<Option<State>, Error> {
        files::check_writable(&Store::directory(&self.root))?;
        State::load(&self.root)
    }

    fn identity(
        &self,
        found: &mut Diagnosis,
        settings: &Settings,
        claim: &Claim,
        saved: Option<&State>,
    ) -> Option<PrivateKey> {
        if let Some(saved) = saved.filter(|saved| saved.claim != *claim) {
            let detail =
                format!("this disk joined as {}; `join` would join as a new machine", saved.claim);
            found.add(Verdict::Warn, "identity", detail);
        } else if let Some(problem) = saved.and_then(|saved| saved.identity_problem(&self.root)) {
            found.add(Verdict::Fail, "identity", problem);
            return None;
        }
        let key = saved_identity(&Store::directory(&self.root), &settings.cluster, claim);
        found.note("identity", key.transpose()?, |key| key.public().fingerprint().to_string())
    }
}

impl Diagnosis {
    pub fn is_healthy(&self) -> bool {
        self.checks.iter().all(|check| check.status != Verdict::Fail)
    }

    async fn visit(
        &mut self,
        root: &Path,
        server: SocketAddr,
        settings: &Settings,
        claim: Option<&Claim>,
        held: AttemptInputs<'_>,
    ) {
        let greeted = async {
            let mut connection = Connection::open(server, settings).await?;
            connection.hello(settings, claim.cloned()).await.map(|welcome| (connection, welcome))
        };
        let trusted = |_: &_| format!("{server} answers, and matches the CA pin");
        let Some((mut connection, welcome)) = self.note("verifier", greeted.await, trusted) else {
            return self.add(Verdict::Skip, "callback", format!("it needs {server}"));
        };
        self.clock(&welcome);
        self.hosts(root, &welcome);

        let port = welcome.callback_port;
        let responder = Responder::start(&settings.listen, port, connection.exporter());
        let free =
            self.note("port", responder, |_| format!("{port} is free, or reserved by the agent"));
        let Some((responder, claim)) = free.zip(claim) else {
            return self.add(
                Verdict::Skip,
                "callback",
                "it needs the machine and port checks to pass".into(),
            );
        };
        responder.stop().await;

        let proven = prove(&mut connection, &welcome, settings, claim, held).await;
        let proven = self.note("callback", proven, |Proven { node, .. }| {
            format!("{server} reached this machine, as {} in group {}", node.name, node.group)
        });
        match proven.filter(|_| held.tpm.is_some()).map(|proven| proven.tpm) {
            Some(Some(proof)) if proof.event_log.0.is_empty() => {
                self.add(Verdict::Warn, "tpm", NO_EVENT_LOG.into())
            }
            Some(Some(_)) => self.add(Verdict::Ok, "tpm", "it met the challenge".into()),
            Some(None) => self.add(Verdict::Warn, "tpm", "its group has `tpm: off`".into()),
            None => {}
        }
    }

    fn hosts(&mut self, root: &Path, Welcome { control_plane, .. }: &Welcome) {
        let is_done = self.checks.iter().any(|check| check.name == "hosts");
        let Some(name) = control_plane.api_name.as_ref().filter(|_| !is_done) else { return };
        let mapped = |(): &()| format!("the hosts file has {name}, or is writable");
        self.note("hosts", hosts::check_writable(root, control_plane), mapped);
        for line in hosts::conflicts(root, control_plane) {
            self.add(Verdict::Warn, "hosts", line);
        }
    }

    fn clock(&mut self, welcome: &Welcome) {
        let skew = Timestamp::now().duration_since(welcome.time);
        if skew.abs() <= MAX_SKEW {
            return self.add(Verdict::Ok, "clock", "it agrees with the verifier's".into());
        }
        let side = if skew.is_positive() { "ahead of" } else { "behind" };
        let by = SignedDuration::from_secs(skew.abs().as_secs());
        self.add(Verdict::Warn, "clock", format!("it is {by:#} {side} the verifier's; set up NTP"));
    }

    fn note<T>(
        &mut self,
        name: &'static str,
        result: Result<T, Error>,
        describe: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        match &result {
            Ok(value) => self.add(Verdict::Ok, name, describe(value)),
            Err(error) => self.add(Verdict::Fail, name, error.to_string()),
        }
        result.ok()
    }

    fn add(&mut self, status: Verdict, name: &'static str, detail: String) {
        self.checks.push(Check { status, name, detail });
    }
}
