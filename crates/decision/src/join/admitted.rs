//! Stage 5: the join has passed every check.

use jiff::Timestamp;
use nodeproof_protocol::message::{Finish, Node};
use nodeproof_protocol::{Claim, Fingerprint, Keys, LabelKey, Labels};

use super::checks::Proofs;
use super::claimed::Subject;
use crate::csr::Csr;
use crate::record::ownership::NameAvailable;
use crate::{
    Certificate, JoinContext, LabelRules, Profile, Record, Refusal, Registration, Token,
    TpmRegistration, Usage,
};

pub struct Admitted {
    subject: Subject,
    finish: Finish,
    record: Record,
    title: NameAvailable,
    adopted: Option<Certificate>,
    tpm: Option<TpmRegistration>,
    has_new_key: bool,
    profile: Profile,
    refused_labels: Vec<LabelKey>,
    join_by: Option<Timestamp>,
    at: Timestamp,
}

impl Admitted {
    pub(super) fn new(
        mut subject: Subject,
        finish: Finish,
        JoinContext { record, agent_version, announced_pins, kubelet_lifetime, now, .. }: JoinContext,
        (.., boot, title, adopted, _): Proofs,
    ) -> Self {
        let (tpm, adopted) = (boot.into_tpm(), adopted.into_certificate());
        let (asked_labels, refused): (Labels, Labels) =
            finish.labels.clone().into_iter().partition(|(k, v)| subject.label_rules.allows(k, v));
        for (key, value) in &refused {
            subject.findings.push(format!("its group does not allow the label {key}={value}"));
        }
        let trial = tpm.as_ref().and_then(|tpm| tpm.trial_failure.as_ref());
        subject
            .findings
            .extend(trial.map(|why| format!("the trial policy would refuse it: {why}")));
        let has_new_key = record.registration.as_ref().is_some_and(|registration| {
            registration.identity_key != subject.keys.identity.fingerprint()
        });
        let record = if has_new_key { record.reimaged() } else { record };
        // The deadline applies only if the agent is known to join again, because an older agent
        // that does not would lose its node. With a TPM, every agent joins again.
        let is_bound = finish.rejoins
            || tpm.is_some()
            || record
                .registration
                .as_ref()
                .is_some_and(|registration| registration.join_by.is_some());
        let join_by = kubelet_lifetime.filter(|_| is_bound).map(|lifetime| now + lifetime);

        let Node { provider_id, dns_names, addresses, .. } = subject.node.clone();
        let verified_labels = LabelRules::verified(
            &subject.instance,
            &subject.node.group,
            subject
                .evidence_kind
                .attestation(tpm.as_ref().map(|tpm| tpm.trust), subject.tpm_rules.waives_callback),
        );
        let profile = Profile {
            provider_id,
            dns_names,
            addresses,
            verified_labels,
            asked_labels,
            agent_version,
            announced_pins: announced_pins.into(),
        };
        let refused_labels = refused.into_keys().collect();
        Self {
            subject,
            finish,
            record,
            title,
            adopted,
            tpm,
            has_new_key,
            profile,
            refused_labels,
            join_by,
            at: now,
        }
    }

    pub fn claim(&self) -> &Claim {
        &self.subject.instance.id
    }

    pub fn node(&self) -> &Node {
        &self.subject.node
    }

    pub fn keys(&self) -> &Keys {
        &self.subject.keys
    }

    pub fn at(&self) -> Timestamp {
        self.at
    }

    /// Returns whether a cloud controller manager initializes its Node.
    pub fn has_controller_manager(&self) -> bool {
        self.subject.has_controller_manager
    }

    pub fn is_first_join(&self) -> bool {
        self.record.registration.is_none()
    }

    /// Returns whether the identity key differs from the registered one. That is allowed after a
    /// reimage that the TPM attests to or an operator has allowed, and when a kOps node moves to the agent.
    pub fn has_new_key(&self) -> bool {
        self.has_new_key
    }

    pub fn tpm(&self) -> Option<&TpmRegistration> {
        self.tpm.as_ref()
    }

    /// Returns whether the TPM quoted different PCR values than at the previous join.
    pub fn has_boot_changed(&self) -> bool {
        let (before, now) = (self.record.tpm(), self.tpm.as_ref());
        matches!((before.and_then(|tpm| tpm.boot), now.and_then(|tpm| tpm.boot)), (Some(a), Some(b)) if a != b)
    }

    /// Returns the machine whose name this one takes over. An existing Node of that name belongs to
    /// that machine.
    pub fn replaces(&self) -> Option<&Claim> {
        self.title.previous_owner().map(|owner| &owner.instance)
    }

    /// Returns the running kubelet's certificate, if this join adopts it.
    pub fn adopted(&self) -> Option<&Certificate> {
        self.adopted.as_ref()
    }

    /// Returns whether the certificate that the kubelet holds now is on the allow list after this
    /// join.
    pub fn keeps_certificate(&self) -> bool {
        self.kept().is_some()
    }

    /// Returns whether the kubelet keeps its certificate. A token would then stay unused and could
    /// be stolen.
    pub fn needs_no_token(&self) -> bool {
        self.finish.has_kubelet && self.keeps_certificate()
    }

    /// Returns when the certificates that the kubelet requests expire, unless the machine joins
    /// again.
    pub fn join_by(&self) -> Option<Timestamp> {
        self.join_by
    }

    /// Returns the earlier client certificate that the kubelet continues to use.
    pub fn kept(&self) -> Option<Fingerprint> {
        let shown = Fingerprint::of(&self.finish.adoption.as_ref()?.certificates.first()?.0);
        (self.adopted.is_some() || self.record.allows_certificate(Usage::Client, shown))
            .then_some(shown)
    }

    /// Returns the token that this join invalidates.
    pub fn earlier_token(&self) -> Option<&Token> {
        self.record.token.as_ref()
    }

    /// Returns the labels that the node asked for and may have.
    pub fn asked_labels(&self) -> &Labels {
        &self.profile.asked_labels
    }

    pub fn announced_pins(&self) -> &[Fingerprint] {
        &self.profile.announced_pins
    }

    pub fn refused_labels(&self) -> &[LabelKey] {
        &self.refused_labels
    }

    /// Returns warnings for the operator, none of which refuses the join.
    pub fn findings(&self) -> &[String] {
        &self.subject.findings
    }

    /// Returns the caller's own certificate request in DER, checked for a signer that copies the
    /// subject and names from it.
    pub fn request(&self, usage: Usage) -> Result<&[u8], Refusal> {
        let der = match usage {
            Usage::Client => &self.finish.client_csr.0,
            Usage::Serving => &self.finish.serving_csr.0,
        };
        let check = || {
            let asked = Csr::parse(der)?.asked(usage)?;
            asked.check_within(self.node()).map_err(|denial| format!("is wrong: {denial}"))
        };
        check().map_err(|problem| Refusal::BadCsr { which: usage.as_str(), problem })?;
        Ok(der)
    }

    /// Adds certificates that were signed after the join's ledger write to the allow list. Returns
    /// `None` if the machine has since lost this registration, or was revoked or removed.
    pub fn with_later_certificates(
        &self,
        record: Record,
        issued: &[Certificate],
    ) -> Option<Record> {
        let key = record.registration_for(&self.node().name)?.identity_key;
        (key == self.keys().identity.fingerprint() && !record.is_revoked_or_removed())
            .then(|| record.listing(issued, self.at))
    }

    /// Returns the record that the ledger must hold before `issued` or `token` leaves the verifier.
    pub fn next_record(&self, issued: &[Certificate], token: Option<Token>) -> Record {
        let registration = Registration {
            identity_key: self.keys().identity.fingerprint(),
            name: self.node().name.clone(),
            group: self.node().group.clone(),
            address: self.node().node_ips[0],
            joined_at: self
                .record
                .registration
                .as_ref()
                .map_or(self.at, |registration| registration.joined_at),
            renewed_at: self.at,
            profile: self.profile.clone(),
            tpm: self.tpm.clone(),
            kops: None,
            join_by: self.join_by,
        };
        let mut record = Record {
            token,
            listed_as: self.subject.instance.listed_as(),
            ..self.record.clone().cleared_by_join()
        };
        // Where kubelets renew by themselves, a thief may have renewed a stolen copy. A join
        // therefore withdraws the client certificates that the kubelet is not using.
        if self.join_by.is_some() {
            record = record.keeping_only_held(self.kept(), self.at);
        }
        record.labelled.extend(self.subject.label_rules.labels_for(&registration).into_keys());
        record.registration = Some(registration);
        if let Some(owner) = self.title.previous_owner() {
            record.certified_until = record.certified_until.max(owner.record.last_expiry());
        }
        record.listing(self.adopted.as_slice(), self.at).listing(issued, self.at)
    }
}
