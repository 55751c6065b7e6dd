//! Builds the part of the state that is shown to users.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nodeproof_protocol::attestation::AttestationStatus;
use nodeproof_protocol::message::{Node, NodeStatus};
use nodeproof_protocol::{AuditId, ClusterName, printable};
use serde::Serialize;

use crate::state::State;
use crate::{hosts, kubelet};

pub(crate) const DAMAGED: &str = "the credentials in state.json are damaged, so the kubelet's files are left as they are; run `nodeproof-agent renew`";

#[derive(Debug, Serialize)]
pub struct Status {
    pub cluster: ClusterName,
    pub instance: String,
    pub node: Node,
    pub api_url: String,
    pub verifiers: Vec<SocketAddr>,
    pub kubeconfig: PathBuf,
    /// This file contains a bootstrap token that has not been used yet.
    pub token_file: Option<PathBuf>,
    pub renewed_by_kubelet: bool,
    pub issued_at: Timestamp,
    pub renew_at: Timestamp,
    /// This is the expiry of the kubelet's client certificate, or of the bootstrap token until the
    /// kubelet has a certificate.
    pub expires_at: Timestamp,
    pub expired: bool,
    /// These files are missing or were changed. `renew` restores them.
    pub stale_files: Vec<PathBuf>,
    /// Gives the problem and its fix if the machine no longer has the identity key that it joined
    /// with.
    pub identity_problem: Option<String>,
    /// Gives the problem and its fix if this is not the machine that joined, or its address has
    /// changed.
    pub place_problem: Option<String>,
    /// Gives the problem and its fix if the credentials are damaged or not valid yet.
    pub credential_problem: Option<String>,
    /// Describes the lines of the hosts file that map the API's name to other addresses.
    pub hosts_conflicts: Vec<String>,
    /// Shows whether a verifier admits this machine's kubelet. It is `None` if no verifier was
    /// asked or none answered.
    pub admitted: Option<bool>,
    /// Gives the verifier's reason for denying the kubelet.
    pub denial: Option<String>,
    /// What a verifier says of the machine's TPM. It is absent for a machine with no registered TPM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attestation: Option<AttestationStatus>,
    /// Each entry describes when the kubelet needs a restart, and why.
    pub restart: Vec<String>,
    pub audit_id: AuditId,
}

impl Status {
    pub fn is_healthy(&self) -> bool {
        !self.expired
            && self.stale_files.is_empty()
            && self.identity_problem.is_none()
            && self.place_problem.is_none()
            && self.credential_problem.is_none()
            && self.denial.is_none()
            && self.attestation.as_ref().is_none_or(|attestation| attestation.problem.is_none())
    }

    #[must_use]
    pub(crate) fn with_verifier_status(self, answer: Option<NodeStatus>) -> Self {
        let admitted = answer.as_ref().map(|answer| answer.problem.is_none());
        let shown = |told: AttestationStatus| AttestationStatus {
            state: printable(&told.state),
            problem: told.problem.as_deref().map(printable),
        };
        let attestation = answer
            .as_ref()
            .and_then(|answer| answer.attestation.clone())
            .map(shown)
            .or(self.attestation);
        Self {
            admitted,
            attestation,
            denial: answer.and_then(|answer| answer.problem).map(|why| printable(&why)),
            ..self
        }
    }
}

impl State {
    pub fn identity_problem(&self, root: &Path) -> Option<String> {
        match self.has_identity(root) {
            Ok(true) => None,
            Ok(false) => Some(format!(
                "the key that it joined with is gone. Restore it; or have an operator run \
                 `nodeproof nodes forget {}`, and run `nodeproof-agent renew`",
                self.claim
            )),
            Err(error) => Some(error.to_string()),
        }
    }

    pub fn status(&self, root: &Path) -> Status {
        let ca = self
            .ca_changed_at
            .map(|at| format!("if the kubelet started before {at:.0}, when the CA bundle changed"));
        let flags = self.flags_changed_at.map(|at| {
            format!(
                "if the kubelet started before {at:.0}, when its flags or the API's address changed"
            )
        });
        let serving = self
            .grant
            .serving_certificate
            .as_ref()
            .and_then(|pem| kubelet::describe(pem.as_bytes()));
        let serving = serving.map(|(_, expires_at)| {
            let hours = expires_at.duration_since(self.grant.issued_at).as_hours() + 1;
            format!("once the kubelet has run for {} days: clients that connect by IP get the certificate that it started with", hours / 24)
        });
        let early = |from| {
            format!(
                "its certificate is not valid until {from:.0}; check the verifier's clock and this machine's, and run `nodeproof-agent renew --force`"
            )
        };
        Status {
            cluster: self.settings.cluster.clone(),
            instance: self.claim.to_string(),
            node: self.node.clone(),
            api_url: self.api_url(),
            verifiers: self.verifiers(),
            kubeconfig: root.join(kubelet::KUBECONFIG),
            token_file: kubelet::token_file(root, self).map(|file| root.join(file)),
            renewed_by_kubelet: self.kubelet_renews(),
            issued_at: self.grant.issued_at,
            renew_at: self.rejoin_at().unwrap_or(self.renew_at),
            expires_at: kubelet::own_certificate(root, self).unwrap_or(self.grant.expires_at),
            expired: self.is_expired(root),
            stale_files: kubelet::stale_files(root, self),
            identity_problem: self.identity_problem(root),
            restart: ca.into_iter().chain(flags).chain(serving).collect(),
            place_problem: self
                .place
                .change(root)
                .map(|change| format!("{change}; run `nodeproof-agent renew`")),
            credential_problem: self
                .is_damaged()
                .then(|| DAMAGED.into())
                .or(self.not_valid_until().map(early)),
            hosts_conflicts: hosts::conflicts(root, &self.control_plane),
            admitted: None,
            denial: None,
            attestation: self.owes_attestation.then(|| AttestationStatus {
                state: "unknown".into(),
                problem: Some(
                    "its latest join with the TPM did not pass; run `nodeproof-agent renew`".into(),
                ),
            }),
            audit_id: self.grant.audit_id.clone(),
        }
    }
}
