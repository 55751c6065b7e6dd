//! Stage 3: the caller controls the callback port on the machine's primary address. It could be
//! any process on that host; the ledger tells them apart.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_protocol::message::{Finish, Node};
use nodeproof_protocol::tpm::{TpmChallenge, TpmOffer};
use nodeproof_protocol::{AgentVersion, Binding, Claim, Fingerprint};
use nodeproof_tpm::Endorsement;
use rustls_pki_types::CertificateDer;

use super::adoption;
use super::claimed::Subject;
use super::tpm::Challenged;
use crate::csr::Csr;
use crate::record::ownership::Title;
use crate::{
    Admitted, Certificate, Check, Gone, Holder, Observer, Outage, Record, Refusal,
    TpmCircumstances, Usage, Vouched, window,
};

pub struct Answered {
    pub(crate) subject: Subject,
    pub(crate) challenged: Option<Challenged>,
    /// The caller offered this endorsement key. It is set whether or not the group wants a TPM.
    pub(crate) offered_tpm: Option<Fingerprint>,
}

/// Holds the current state of the ledger and the cluster, against which a join is checked.
pub struct Circumstances<'a> {
    /// This machine's record is empty if the ledger has never seen the machine.
    pub record: Record,
    /// This is the current owner of the node's name.
    pub holder: Option<Holder>,
    /// This is set if the provider shows that the name's owner no longer exists.
    pub gone: Option<Gone>,
    /// These are other inventory machines that the caller might really be. Only a first join reads
    /// them.
    pub others: Vec<Holder>,
    /// This is true if a Node object of that name exists. Only a first join reads it.
    pub is_registered: bool,
    pub cluster_ca: &'a [CertificateDer<'a>],
    pub tpm: TpmCircumstances,
    pub agent_version: Option<AgentVersion>,
    pub outages: &'a [Outage],
    /// This is the longest lifetime of a client certificate. It is set if kubelets renew their own.
    pub kubelet_lifetime: Option<Duration>,
    pub now: Timestamp,
}

impl Answered {
    pub fn claim(&self) -> &Claim {
        &self.subject.instance.id
    }

    pub fn node(&self) -> &Node {
        &self.subject.node
    }

    /// Makes a challenge for the offered TPM. A join that skips this step has no TPM, and is
    /// refused wherever one is required.
    pub fn challenge(
        &mut self,
        offer: Option<TpmOffer>,
        record: &Record,
    ) -> Result<Option<TpmChallenge>, Refusal> {
        let offered =
            offer.as_ref().and_then(|offer| Endorsement::parse(&offer.endorsement_key.0).ok());
        self.offered_tpm = offered.map(|endorsement| endorsement.fingerprint);
        let (challenged, challenge) = self.subject.challenge(offer, record)?.unzip();
        self.challenged = challenged;
        Ok(challenge)
    }

    /// Returns the endorsement key of the TPM that was challenged.
    pub fn endorsement_key(&self) -> Option<Fingerprint> {
        self.challenged.as_ref().map(|challenged| challenged.endorsement.fingerprint)
    }

    /// Returns the kind of endorsement key to ask the cloud for, or `None` if the cloud need not be
    /// asked.
    pub fn key_to_look_up(&self, record: &Record) -> Option<String> {
        self.challenged
            .as_ref()
            .filter(|_| self.subject.endorser(record).asks_the_cloud())
            .map(|challenged| challenged.endorsement.key().kind())
    }

    /// Returns the binding that the evidence and any TPM quote carry.
    pub fn binding(&self) -> Binding {
        self.subject.binding
    }

    pub fn admit(
        mut self,
        mut finish: Finish,
        found: Circumstances,
        begin: Observer,
    ) -> Result<Admitted, Refusal> {
        begin(Check::Requests);
        let (keys, record) = (&self.subject.keys, &found.record);
        Csr::check_for_key("client", &finish.client_csr.0, &keys.client)?;
        Csr::check_for_key("serving", &finish.serving_csr.0, &keys.serving)?;
        if finish.labels.len() > Finish::MAX_LABELS {
            return Err(Refusal::BadRequest(format!("at most {} labels", Finish::MAX_LABELS)));
        }

        begin(Check::Revocation);
        record.check_orders(self.claim())?;
        match &record.pin {
            Some(pin) if !pin.agrees_with(self.node(), self.subject.pinned_group.as_ref()) => {
                return Err(Refusal::LostRace);
            }
            Some(_) => {}
            None => self.check_is_new(&found.others, found.now)?,
        }
        let attested = self.challenged.take().zip(finish.tpm.take());
        let vouched = self.subject.vouch(attested, &found, begin);
        let vouched = self.check_machine(vouched, &found, begin)?;

        begin(Check::Name);
        let title = Title::of(
            self.claim(),
            &self.node().name,
            record,
            found.holder.as_ref(),
            found.gone.as_ref(),
        )?;
        let adopted = match title {
            // A kOps node's registration has no identity key, so only the kubelet's key can show
            // who the caller is.
            _ if record.pin.as_ref().is_some_and(|pin| pin.stock.is_some()) => {
                begin(Check::Adoption);
                Some(self.adopt_listed(&finish, &found)?)
            }
            Title::Nobodys if found.is_registered => {
                begin(Check::Adoption);
                Some(self.adopt(&finish, &found)?)
            }
            _ => self.adopt_again(&finish, &found),
        };
        // An adoption skips the join window: the kubelet's key is better proof than joining early,
        // and the window of a node that is already running has closed.
        if let (None, None, Some(length)) = (&record.pin, &adopted, self.subject.join_window) {
            begin(Check::JoinWindow);
            window::check(
                &self.subject.instance,
                record.enrolled_at,
                length,
                found.outages,
                found.now,
            )?;
        }
        Ok(Admitted::new(self.subject, finish, title, adopted, vouched, found))
    }

    /// Checks that the caller is the registered machine, if there is one, and that what it booted
    /// meets the boot policy.
    fn check_machine(
        &self,
        vouched: Result<Option<Vouched>, Refusal>,
        found: &Circumstances,
        begin: Observer,
    ) -> Result<Option<Vouched>, Refusal> {
        let (record, rules) = (&found.record, &self.subject.tpm_rules);
        let has_key = record
            .pin
            .as_ref()
            .is_some_and(|pin| pin.identity_key == self.subject.keys.identity.fingerprint());
        let is_reimaged = matches!((&vouched, record.tpm()), (Ok(Some(tpm)), Some(pinned)) if tpm.has_rebooted_since(pinned));
        // Only a failure of the machine itself drops its certificates. Otherwise any pod could get
        // its node denied.
        let blame = |refusal| match refusal {
            Refusal::Tpm { fault, why, .. } => Refusal::Tpm {
                fault,
                why,
                drops_certificates: rules.drops_certificates && (has_key || is_reimaged),
            },
            other => other,
        };
        let mut vouched = vouched.map_err(blame)?;
        begin(Check::IdentityKey);
        if let Some(pin) =
            record.pin.as_ref().filter(|pin| !has_key && !is_reimaged && pin.stock.is_none())
        {
            return Err(Refusal::IdentityConflict {
                instance: self.claim().clone(),
                since: pin.joined_at,
            });
        }
        if let Some(tpm) = &mut vouched {
            begin(Check::TpmUnshared);
            tpm.check_unshared(&self.subject.instance, &found.tpm)?;
            begin(Check::Boot);
            tpm.check_boot(rules).map_err(blame)?;
        }
        Ok(vouched)
    }

    /// Checks that the caller holds the running kubelet's key. Without this check, any process on
    /// the host of a Node that joined without nodeproof could become that Node.
    fn adopt(&self, finish: &Finish, found: &Circumstances) -> Result<Certificate, Refusal> {
        let Subject { node, binding, .. } = &self.subject;
        let proof = finish.adoption.as_ref().ok_or("the agent found no kubelet key".to_owned());
        proof
            .and_then(|proof| {
                adoption::check(proof, *binding, &node.name, found.cluster_ca, found.now)
            })
            .map_err(|why| Refusal::AdoptionRequired { name: node.name.clone(), why })
    }

    /// Adopts the kubelet's certificate on a later join. A registered machine's kubelet may hold a
    /// certificate that the ledger missed, or lost in a restore.
    fn adopt_again(&self, finish: &Finish, found: &Circumstances) -> Option<Certificate> {
        let (record, key) = (&found.record, self.subject.keys.identity.fingerprint());
        record.pin.as_ref().filter(|pin| pin.identity_key == key)?;
        let shown = Fingerprint::of(&finish.adoption.as_ref()?.certificates.first()?.0);
        let is_known = record.lists(Usage::Client, shown) || record.has_dropped(shown);
        (!is_known).then(|| self.adopt(finish, found).ok()).flatten()
    }

    /// Adopts the kubelet's certificate only if it is on this instance's allow list. Another
    /// instance may have had the same name, and kOps's certificates are long-lived.
    fn adopt_listed(&self, finish: &Finish, found: &Circumstances) -> Result<Certificate, Refusal> {
        let why = "its kubelet's certificate is not one that this instance was given".into();
        let listed = Some(self.adopt(finish, found)?)
            .filter(|shown| found.record.lists(shown.usage, shown.fingerprint));
        listed.ok_or(Refusal::AdoptionRequired { name: self.node().name.clone(), why })
    }
}
