//! Stage 3: the caller controls the callback port on the machine's primary address. It could be
//! any process on that host; the ledger tells them apart.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_protocol::message::{Finish, Node};
use nodeproof_protocol::tpm::{TpmChallenge, TpmOffer};
use nodeproof_protocol::{AgentVersion, Binding, Claim, Fingerprint, NodeName};
use nodeproof_tpm::Endorsement;
use rustls_pki_types::CertificateDer;

use crate::claimed::Subject;
use crate::csr::Csr;
use crate::tpm::Challenged;
use crate::{
    Admitted, Certificate, Check, Gone, Holder, Observer, Outage, Record, Refusal,
    TpmCircumstances, Usage, Vouched, adoption, window,
};

pub struct Answered {
    pub(crate) subject: Subject,
    pub(crate) challenged: Option<Challenged>,
    /// The endorsement key that the caller offered, whether or not its group wants a TPM.
    pub(crate) offered_tpm: Option<Fingerprint>,
}

/// What the ledger and the cluster hold now.
pub struct Circumstances<'a> {
    /// This machine's: empty if the ledger has never seen it.
    pub record: Record,
    /// Of the node's name.
    pub holder: Option<Holder>,
    /// If the provider says that of the holder.
    pub gone: Option<Gone>,
    /// Other inventory machines that the caller may be. Only a first join reads them.
    pub others: Vec<Holder>,
    /// Whether the cluster has a Node of that name. Only a first join reads it.
    pub is_registered: bool,
    pub cluster_ca: &'a [CertificateDer<'a>],
    pub tpm: TpmCircumstances,
    pub agent_version: Option<AgentVersion>,
    pub outages: &'a [Outage],
    /// The longest life of a client certificate, if kubelets renew their own.
    pub kubelet_lifetime: Option<Duration>,
    pub now: Timestamp,
}

/// Whose the name was before this join.
pub(crate) enum Title {
    Nobodys,
    Own,
    /// Of a machine that is gone, or that an operator has forgotten.
    Passes(Box<Holder>),
}

impl Title {
    pub(crate) fn of(
        own: &Claim,
        name: &NodeName,
        record: &Record,
        holder: Option<&Holder>,
        gone: Option<&Gone>,
    ) -> Result<Self, Refusal> {
        match holder {
            Some(other) if other.instance != *own && other.record.name() == Some(name) => {
                let is_gone = gone.is_some_and(|gone| *gone.instance() == other.instance);
                if other.record.pin.is_some() && !is_gone {
                    return Err(Refusal::NameTaken {
                        name: name.clone(),
                        holder: other.instance.clone(),
                    });
                }
                Ok(Self::Passes(other.clone().into()))
            }
            _ if record.name() == Some(name) => Ok(Self::Own),
            // Also a holder whose join broke off between taking the name and pinning it.
            _ => Ok(Self::Nobodys),
        }
    }

    pub(crate) fn passes_from(&self) -> Option<&Holder> {
        match self {
            Self::Passes(holder) => Some(holder),
            Self::Nobodys | Self::Own => None,
        }
    }
}

impl Answered {
    pub fn claim(&self) -> &Claim {
        &self.subject.instance.id
    }

    pub fn node(&self) -> &Node {
        &self.subject.node
    }

    /// A join that leaves this out has no TPM, and is refused wherever one is needed.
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

    /// Of the TPM that was challenged.
    pub fn endorsement_key(&self) -> Option<Fingerprint> {
        self.challenged.as_ref().map(|challenged| challenged.endorsement.fingerprint)
    }

    /// The kind of endorsement key to ask the cloud for, if its word is wanted.
    pub fn key_to_look_up(&self, record: &Record) -> Option<String> {
        self.challenged
            .as_ref()
            .filter(|_| self.subject.endorser(record).asks_the_cloud())
            .map(|challenged| challenged.endorsement.key().kind())
    }

    /// What the evidence and any quote carry.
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
            // A stock pin has no identity key, so only the kubelet's can show who this is.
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
        // The kubelet's key is a better proof than being early, and no live node is early.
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

    /// That the caller is the machine that is pinned, if any is, and has booted what it may.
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
        // Only the machine's own failure counts against it, or any pod could shut its node out.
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

    /// Without this, any process on the host of a Node that joined otherwise could become that Node.
    fn adopt(&self, finish: &Finish, found: &Circumstances) -> Result<Certificate, Refusal> {
        let Subject { node, binding, .. } = &self.subject;
        let proof = finish.adoption.as_ref().ok_or("the agent found no kubelet's key".to_owned());
        proof
            .and_then(|proof| {
                adoption::check(proof, *binding, &node.name, found.cluster_ca, found.now)
            })
            .map_err(|why| Refusal::AdoptionRequired { name: node.name.clone(), why })
    }

    /// A pinned machine's kubelet may hold a certificate that the ledger missed, or lost in a restore.
    fn adopt_again(&self, finish: &Finish, found: &Circumstances) -> Option<Certificate> {
        let (record, key) = (&found.record, self.subject.keys.identity.fingerprint());
        record.pin.as_ref().filter(|pin| pin.identity_key == key)?;
        let shown = Fingerprint::of(&finish.adoption.as_ref()?.certificates.first()?.0);
        let is_known = record.lists(Usage::Client, shown) || record.has_dropped(shown);
        (!is_known).then(|| self.adopt(finish, found).ok()).flatten()
    }

    /// Another instance may have had this name, and kOps's certificates live long.
    fn adopt_listed(&self, finish: &Finish, found: &Circumstances) -> Result<Certificate, Refusal> {
        let why = "its kubelet's certificate is not one that this instance was given".into();
        let listed = Some(self.adopt(finish, found)?)
            .filter(|shown| found.record.lists(shown.usage, shown.fingerprint));
        listed.ok_or(Refusal::AdoptionRequired { name: self.node().name.clone(), why })
    }
}

impl Record {
    /// That no operator has shut the machine out.
    pub(crate) fn check_orders(&self, instance: &Claim) -> Result<(), Refusal> {
        match (&self.revocation, self.removed_at()) {
            (Some(revocation), _) => Err(Refusal::Revoked { at: revocation.at }),
            (None, Some(at)) => Err(Refusal::Removed { instance: instance.clone(), at }),
            (None, None) => Ok(()),
        }
    }
}
