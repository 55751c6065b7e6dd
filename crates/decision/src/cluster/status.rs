//! Answers the status query of a machine that has joined.

use nodeproof_protocol::Fingerprint;
use nodeproof_protocol::message::{NodeStatus, StatusQuery};

use crate::record::health::Consequence;
use crate::{Denial, LookupResult, Owner, Policy, Record, Registration, TpmNeed, Unadopted, Usage};

/// The CA pins in the join CA's bundle.
#[derive(Debug, Clone)]
pub struct JoinCaPins {
    pub signing: Fingerprint,
    pub announced: Vec<Fingerprint>,
}

impl JoinCaPins {
    /// Returns whether the machine must join again, to learn of a new join CA or to stop trusting an
    /// old one. The ledger's word alone is not enough, since the grant may not have arrived.
    pub fn are_news_to(&self, query: &StatusQuery, record: &Record) -> bool {
        let known = &query.join_ca_pins;
        let is_ours = |pin: &Fingerprint| *pin == self.signing || self.announced.contains(pin);
        let is_unknown =
            |pin: &Fingerprint| record.lacks_pin(pin) || !known.is_empty() && !known.contains(pin);
        self.announced.iter().any(is_unknown) || !known.iter().all(is_ours)
    }
}

impl Policy {
    /// `owner` is the owner of the name in the query. `lookup` is given if asking the provider
    /// costs nothing.
    pub fn status_of(
        &self,
        query: &StatusQuery,
        owner: Option<&Owner>,
        lookup: Option<LookupResult>,
        kubelets_renew: bool,
    ) -> NodeStatus {
        let denied = |denial: Denial, rejoin| NodeStatus {
            problem: Some(denial.to_string()),
            rejoin,
            attestation: None,
        };
        let Some(owner @ Owner { record, .. }) = owner else {
            // The ledger has lost the machine's record. A new join adopts its kubelet again.
            let status = denied(Denial::NotAdmitted, true);
            let is_denied = self.exemptions.unadopted == Unadopted::Deny;
            return NodeStatus { problem: status.problem.filter(|_| is_denied), ..status };
        };
        let registration = match owner.registration_for(query.node.as_str()) {
            Ok(registration) if registration.identity_key == query.identity_key => registration,
            Ok(_) => return denied(Denial::NotAdmitted, false),
            // A machine that was only forgotten must not join again by itself, or it would register
            // its old key while it is being reinstalled.
            Err(Denial::NotAdmitted) => {
                return denied(
                    Denial::NotAdmitted,
                    record.enrolled_at.is_some() && record.readmitted_at >= record.enrolled_at,
                );
            }
            Err(denial) => return denied(denial, false),
        };
        let attestation = record.attestation_status();
        let denied = |denial, rejoin| NodeStatus {
            attestation: attestation.clone(),
            ..denied(denial, rejoin)
        };
        let is_being_signed = !record.approved.is_empty();
        match (query.certificate, &query.token_id) {
            (Some(held), _) if !record.allows_certificate(Usage::Client, held) => {
                return denied(Denial::UnknownCredential, true);
            }
            (None, Some(id))
                if !is_being_signed && record.token.as_ref().is_none_or(|own| own.id != *id) =>
            {
                return denied(Denial::UnknownToken, true);
            }
            _ => {}
        }
        if self.lacks_required_tpm(registration) {
            return denied(Denial::MustAttest, true);
        }
        let now =
            lookup.and_then(|seen| self.describe_again(&owner.instance, registration, seen).ok());
        let has_moved = now.is_some_and(|now| {
            (&now.group, now.node_ips[0]) != (&registration.group, registration.address)
        });
        let is_unbounded =
            kubelets_renew && registration.join_by.is_none() && query.certificate.is_some();
        let lost_access =
            record.health.as_ref().filter(|health| health.consequence == Consequence::Deny);
        NodeStatus {
            problem: lost_access
                .map(|health| Denial::Unattested { state: health.state.as_str() }.to_string()),
            rejoin: has_moved || is_unbounded,
            attestation,
        }
    }

    /// Returns whether the machine joined without a TPM, and its group now requires one.
    pub fn lacks_required_tpm(&self, registration: &Registration) -> bool {
        registration.tpm.is_none()
            && self
                .group(&registration.group)
                .is_some_and(|group| group.tpm.need == TpmNeed::Required)
    }
}
