//! Stage 4: the join has passed every check.

use jiff::Timestamp;
use nodeproof_protocol::message::{Finish, Node};
use nodeproof_protocol::{Claim, Fingerprint, Keys, LabelKey, Labels};

use crate::answered::Title;
use crate::claimed::Subject;
use crate::csr::Csr;
use crate::{
    Certificate, Circumstances, Pin, Profile, Record, Refusal, Token, Usage, Vouched, labels,
};

pub struct Admitted {
    subject: Subject,
    finish: Finish,
    record: Record,
    title: Title,
    adopted: Option<Certificate>,
    tpm: Option<Vouched>,
    has_new_key: bool,
    profile: Profile,
    refused_labels: Vec<LabelKey>,
    join_by: Option<Timestamp>,
    at: Timestamp,
}

impl Admitted {
    pub(crate) fn new(
        mut subject: Subject,
        finish: Finish,
        title: Title,
        adopted: Option<Certificate>,
        tpm: Option<Vouched>,
        Circumstances { record, agent_version, kubelet_lifetime, now, .. }: Circumstances,
    ) -> Self {
        let (asked_labels, refused): (Labels, Labels) =
            finish.labels.clone().into_iter().partition(|(k, v)| subject.label_rules.allows(k, v));
        for (key, value) in &refused {
            subject.findings.push(format!("its group does not allow the label {key}={value}"));
        }
        let trial = tpm.as_ref().and_then(|tpm| tpm.pin.trial_failure.as_ref());
        subject
            .findings
            .extend(trial.map(|why| format!("the trial policy would refuse it: {why}")));
        let has_new_key = record
            .pin
            .as_ref()
            .is_some_and(|pin| pin.identity_key != subject.keys.identity.fingerprint());
        // They are on the old disk, wherever that is now.
        let record = if has_new_key { record.decertified() } else { record };

        // An agent from before this rule would lose its node. With a TPM, every agent joins again.
        let is_bound = finish.rejoins
            || tpm.is_some()
            || record.pin.as_ref().is_some_and(|pin| pin.join_by.is_some());
        let join_by = kubelet_lifetime.filter(|_| is_bound).map(|lifetime| now + lifetime);

        let Node { provider_id, dns_names, addresses, .. } = subject.node.clone();
        let verified_labels = labels::verified(&subject, tpm.as_ref().map(|tpm| tpm.pin.trust));
        let profile = Profile {
            provider_id,
            dns_names,
            addresses,
            verified_labels,
            asked_labels,
            agent_version,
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

    pub fn is_first_join(&self) -> bool {
        self.record.pin.is_none()
    }

    /// Whether the identity key is another than was pinned: as its TPM vouches after a new image, or
    /// its kubelet's key when it leaves kOps's protocol.
    pub fn has_new_key(&self) -> bool {
        self.has_new_key
    }

    pub fn tpm(&self) -> Option<&Vouched> {
        self.tpm.as_ref()
    }

    /// Whether its TPM quoted other values than at its last join.
    pub fn has_boot_changed(&self) -> bool {
        let (before, now) = (self.record.tpm(), self.tpm.as_ref().map(Vouched::pin));
        matches!((before.and_then(|tpm| tpm.boot), now.and_then(|tpm| tpm.boot)), (Some(a), Some(b)) if a != b)
    }

    /// The machine whose name this one takes over. A Node of that name is that machine's.
    pub fn replaces(&self) -> Option<&Claim> {
        self.title.passes_from().map(|holder| &holder.instance)
    }

    /// The certificate with which the running kubelet may go on.
    pub fn adopted(&self) -> Option<&Certificate> {
        self.adopted.as_ref()
    }

    /// Whether the certificate that the kubelet holds now is on the allow-list after this join.
    pub fn keeps_certificate(&self) -> bool {
        self.kept().is_some()
    }

    /// Whether the kubelet keeps its certificate, so that a token would stay unused and could be stolen.
    pub fn needs_no_token(&self) -> bool {
        self.finish.has_kubelet && self.keeps_certificate()
    }

    /// When the certificates that its kubelet asks for end, unless it joins again.
    pub fn join_by(&self) -> Option<Timestamp> {
        self.join_by
    }

    /// Returns the earlier client certificate that the kubelet goes on with.
    pub fn kept(&self) -> Option<Fingerprint> {
        let shown = Fingerprint::of(&self.finish.adoption.as_ref()?.certificates.first()?.0);
        (self.adopted.is_some() || self.record.lists(Usage::Client, shown)).then_some(shown)
    }

    /// The token that this join makes useless.
    pub fn earlier_token(&self) -> Option<&Token> {
        self.record.token.as_ref()
    }

    /// Returns the labels that the node asked for and may have.
    pub fn asked_labels(&self) -> &Labels {
        &self.profile.asked_labels
    }

    pub fn refused_labels(&self) -> &[LabelKey] {
        &self.refused_labels
    }

    /// What an operator should know, though it refuses nobody.
    pub fn findings(&self) -> &[String] {
        &self.subject.findings
    }

    /// The caller's own request in DER, for a signer that copies subject and names from it.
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

    /// Lists certificates that were signed after the swap, unless the pin has fallen since.
    pub fn listing_later(&self, record: Record, issued: &[Certificate]) -> Option<Record> {
        let key = record.pin_on(&self.node().name)?.identity_key;
        (key == self.keys().identity.fingerprint() && !record.is_revoked_or_removed())
            .then(|| record.listing(issued, self.at))
    }

    /// What the ledger must hold before `issued` or `token` leaves the verifier.
    pub fn next_record(&self, issued: &[Certificate], token: Option<Token>) -> Record {
        let pin = Pin {
            identity_key: self.keys().identity.fingerprint(),
            name: self.node().name.clone(),
            group: self.node().group.clone(),
            address: self.node().node_ips[0],
            joined_at: self.record.pin.as_ref().map_or(self.at, |pin| pin.joined_at),
            renewed_at: self.at,
            profile: self.profile.clone(),
            tpm: self.tpm.as_ref().map(|tpm| tpm.pin.clone()),
            stock: None,
            join_by: self.join_by,
        };
        let mut record = Record {
            token,
            listed_as: self.subject.instance.listed_as(),
            ..self.record.clone().joining()
        };
        // Where kubelets renew by themselves, a thief may have renewed a copy, so a join ends the others.
        if self.join_by.is_some() {
            record = record.keeping(self.kept(), self.at);
        }
        record.labelled.extend(self.subject.label_rules.labels_for(&pin).into_keys());
        record.pin = Some(pin);
        if let Title::Passes(holder) = &self.title {
            record.certified_until = record.certified_until.max(holder.record.last_expiry());
        }
        record.listing(self.adopted.as_slice(), self.at).listing(issued, self.at)
    }
}
