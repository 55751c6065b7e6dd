//! The last checks of a join. Each returns a proof whose field is private to this module, so no
//! other code can make one.

use nodeproof_protocol::Fingerprint;
use nodeproof_protocol::message::Finish;
use nodeproof_protocol::tpm::TpmProof;

use super::adoption;
use super::claimed::Subject;
use super::tpm::OpenChallenge;
use crate::record::Record;
use crate::record::health::HealthState;
use crate::record::ownership::{NameAvailable, NotRevoked};
use crate::{
    Certificate, Check, JoinContext, Observer, Owner, Refusal, Requested, TpmRegistration, Usage,
    VerifiedQuote, window,
};

/// Every proof that an `Admitted` needs.
pub(super) type Proofs = (
    NotRevoked,
    RecordAgrees,
    IdentityMatches,
    TpmUnshared,
    AddressAvailable,
    BootAllowed,
    NameAvailable,
    Adopted,
    InWindow,
);

/// The record is the one that the machine was located with, and no other record is this machine's.
pub(super) struct RecordAgrees(());
/// The machine has shown a TPM that is trusted to be its own, or it needs none.
pub(super) struct TpmTrusted<'q>(Option<(TpmRegistration, &'q VerifiedQuote)>);
/// The caller has the registered identity key, or may register a new one.
pub(super) struct IdentityMatches(());
/// No other machine is registered with this TPM.
pub(super) struct TpmUnshared(());
/// What the machine booted meets its group's boot policy, if there is one.
pub(super) struct BootAllowed(Option<TpmRegistration>);
/// No other live machine has the address that this one has leased.
pub(super) struct AddressAvailable(());

/// The caller has the running kubelet's key, if it needs that.
pub(super) struct Adopted(Option<Certificate>);
/// The join window is open, or does not apply.
pub(super) struct InWindow(());

impl BootAllowed {
    pub fn into_tpm(self) -> Option<TpmRegistration> {
        self.0
    }
}

impl Adopted {
    pub fn into_certificate(self) -> Option<Certificate> {
        self.0
    }
}

pub(super) struct Checks<'a> {
    requested: &'a Requested,
    subject: &'a Subject,
    finish: &'a Finish,
    context: &'a JoinContext<'a>,
    begin: Observer<'a>,
}

impl<'a> Checks<'a> {
    pub fn new(
        requested: &'a Requested,
        finish: &'a Finish,
        context: &'a JoinContext,
        begin: Observer<'a>,
    ) -> Self {
        Self { requested, subject: &requested.subject, finish, context, begin }
    }

    pub fn not_revoked(&mut self) -> Result<NotRevoked, Refusal> {
        (self.begin)(Check::Revocation);
        self.context.record.check_not_revoked_or_removed(self.requested.claim())
    }

    pub fn record_agrees(&self) -> Result<RecordAgrees, Refusal> {
        let Subject { node, registered_group, .. } = self.subject;
        match &self.context.record.registration {
            Some(registration) if registration.agrees_with(node, registered_group.as_ref()) => {}
            Some(_) => return Err(Refusal::LostRace),
            // The name and the group were kept from a registration that is gone.
            None if registered_group.is_some() => return Err(Refusal::LostRace),
            None => self.requested.check_is_new(&self.context.others, self.context.now)?,
        }
        Ok(RecordAgrees(()))
    }

    pub fn tpm_quote(
        &mut self,
        answer: Option<(OpenChallenge, TpmProof)>,
    ) -> Result<Option<VerifiedQuote>, Refusal> {
        let Some((challenge, proof)) = answer else { return Ok(None) };
        (self.begin)(Check::TpmQuote);
        let quote = challenge.check_answer(proof, self.subject, self.context);
        quote.map(Some).map_err(|refusal| self.with_consequence(refusal, None))
    }

    pub fn tpm_trust<'q>(
        &mut self,
        quote: Option<&'q VerifiedQuote>,
    ) -> Result<TpmTrusted<'q>, Refusal> {
        let endorser = self.subject.endorser(&self.context.record);
        let trusted = match quote {
            Some(quote) => {
                (self.begin)(Check::TpmTrust);
                quote.check_trust(&endorser, self.context.now).map(|tpm| Some((tpm, quote)))
            }
            // A join that needs no TPM has no such check in its audit record.
            None => endorser
                .check_needs_none()
                .inspect_err(|_| (self.begin)(Check::TpmTrust))
                .map(|()| None),
        };
        trusted.map(TpmTrusted).map_err(|refusal| self.with_consequence(refusal, None))
    }

    pub fn identity_key(
        &mut self,
        TpmTrusted(tpm): &TpmTrusted,
    ) -> Result<IdentityMatches, Refusal> {
        (self.begin)(Check::IdentityKey);
        let may_reimage = self.context.record.reimage_until > Some(self.context.now);
        match &self.context.record.registration {
            // A kOps node has no identity key, so the adoption check identifies it.
            Some(registration)
                if registration.kops.is_none()
                    && !may_reimage
                    && !self.is_registered_machine(tpm.as_ref().map(|(tpm, _)| tpm)) =>
            {
                Err(Refusal::IdentityConflict {
                    instance: self.requested.claim().clone(),
                    since: registration.joined_at,
                })
            }
            _ => Ok(IdentityMatches(())),
        }
    }

    /// One endorsement key serves one instance, or one clean machine could attest for a fleet.
    pub fn tpm_unshared(&mut self, TpmTrusted(tpm): &TpmTrusted) -> Result<TpmUnshared, Refusal> {
        let Some((TpmRegistration { endorsement_key: key, .. }, _)) = *tpm else {
            return Ok(TpmUnshared(()));
        };
        (self.begin)(Check::TpmUnshared);
        let gone = self.context.tpm.gone.as_ref().map(|gone| gone.instance());
        let is_rival = |owner: &&Owner| {
            owner.instance != *self.requested.claim()
                && owner.record.tpm().is_some_and(|tpm| tpm.endorsement_key == key)
                && gone != Some(&owner.instance)
        };
        match self.context.tpm.owner.as_ref().filter(is_rival) {
            Some(rival) => Err(Refusal::TpmTaken { key, owner: rival.instance.clone() }),
            None => Ok(TpmUnshared(())),
        }
    }

    pub fn boot(&mut self, TpmTrusted(tpm): TpmTrusted) -> Result<BootAllowed, Refusal> {
        let Some((tpm, quote)) = tpm else { return Ok(BootAllowed(None)) };
        (self.begin)(Check::Boot);
        let (rules, boot) = (&self.subject.tpm_rules, quote.boot());
        rules.check_boot(&boot).map_err(|refusal| self.with_consequence(refusal, Some(&tpm)))?;
        let trial = rules.trial_policy.as_ref().and_then(|policy| policy.check(&boot).err());
        Ok(BootAllowed(Some(TpmRegistration {
            trial_failure: trial.map(|why| why.to_string()),
            ..tpm
        })))
    }

    pub fn name(&mut self) -> Result<NameAvailable, Refusal> {
        (self.begin)(Check::Name);
        let JoinContext { record, owner, gone, .. } = self.context;
        NameAvailable::check(
            self.requested.claim(),
            &self.subject.node.name,
            record,
            owner.as_ref(),
            gone.as_ref(),
        )
    }

    /// A machine that has fallen silent may have lost its lease. Any other may still be using it.
    pub fn address(&mut self) -> Result<AddressAvailable, Refusal> {
        if self.subject.instance.subnet().is_none() {
            return Ok(AddressAvailable(()));
        }
        (self.begin)(Check::Address);
        let (JoinContext { lease, record, now, .. }, address) =
            (self.context, self.subject.node.node_ips[0]);
        // Of two machines that have both joined at the address, the later one has it.
        let joined = |record: &Record| record.registration.as_ref().map(|own| own.renewed_at);
        let since = joined(record)
            .filter(|_| record.registration.as_ref().is_some_and(|own| own.address == address));
        let is_live = |other: &&Owner| {
            other.instance != *self.requested.claim()
                && joined(&other.record) > since
                && other.record.is_certified(*now)
                && !other.record.is_revoked_or_removed()
                && other
                    .record
                    .health
                    .as_ref()
                    .is_none_or(|health| health.state != HealthState::Stale)
        };
        match lease
            .reserved_for
            .clone()
            .or_else(|| Some(lease.holders.iter().find(is_live)?.instance.to_string()))
        {
            Some(owner) => Err(Refusal::AddressTaken { address, owner }),
            None => Ok(AddressAvailable(())),
        }
    }

    /// Without this check, any process on the host of a Node that joined without nodeproof could
    /// become that Node.
    pub fn adoption(&mut self, name: &NameAvailable) -> Result<Adopted, Refusal> {
        let record = &self.context.record;
        let is_kops_node =
            record.registration.as_ref().is_some_and(|registration| registration.kops.is_some());
        if !(is_kops_node || name.is_free() && self.context.has_node) {
            return Ok(Adopted(self.certificate_missing_from_record()));
        }
        (self.begin)(Check::Adoption);
        let shown = self.kubelet_certificate()?;
        // Another instance may have had this name, and kOps's certificates are long-lived.
        if is_kops_node && !record.allows_certificate(shown.usage, shown.fingerprint) {
            let why = "its kubelet's certificate is not one that this instance was given".into();
            return Err(Refusal::AdoptionRequired { name: self.subject.node.name.clone(), why });
        }
        Ok(Adopted(Some(shown)))
    }

    /// An adoption needs no window: the kubelet's key is better proof than joining early.
    pub fn join_window(&mut self, Adopted(adopted): &Adopted) -> Result<InWindow, Refusal> {
        let JoinContext { record, outages, now, .. } = self.context;
        if let (None, None, Some(length)) =
            (&record.registration, adopted, self.subject.join_window)
        {
            (self.begin)(Check::JoinWindow);
            window::check(&self.subject.instance, record.enrolled_at, length, outages, *now)?;
        }
        Ok(InWindow(()))
    }

    fn has_registered_key(&self) -> bool {
        let registered =
            self.context.record.registration.as_ref().map(|registration| registration.identity_key);
        registered == Some(self.subject.keys.identity.fingerprint())
    }

    /// Any process that can open the TPM can have it attest, so a new identity key also needs a
    /// reboot since the last join. At a boot, the agent runs before any pod.
    fn is_registered_machine(&self, tpm: Option<&TpmRegistration>) -> bool {
        let tpms = tpm.zip(self.context.record.tpm());
        self.has_registered_key()
            || tpms.is_some_and(|(now, before)| now.reset_count > before.reset_count)
    }

    /// Only the machine's own failure costs it its certificates. Otherwise any pod could take its
    /// node out of the cluster.
    fn with_consequence(&self, mut refusal: Refusal, tpm: Option<&TpmRegistration>) -> Refusal {
        if let Refusal::Tpm { is_own, drops_certificates, .. } = &mut refusal {
            *is_own = self.is_registered_machine(tpm);
            *drops_certificates = *is_own && self.subject.tpm_rules.drops_certificates;
        }
        refusal
    }

    fn kubelet_certificate(&self) -> Result<Certificate, Refusal> {
        let Subject { node, binding, .. } = self.subject;
        let checked = match &self.finish.adoption {
            Some(proof) => adoption::check(
                proof,
                *binding,
                &node.name,
                self.context.cluster_ca,
                self.context.now,
            ),
            None => Err("the agent found no kubelet key".into()),
        };
        checked.map_err(|why| Refusal::AdoptionRequired { name: node.name.clone(), why })
    }

    /// A registered machine's kubelet may have a certificate that the ledger missed, or lost in a
    /// restore.
    fn certificate_missing_from_record(&self) -> Option<Certificate> {
        let record = &self.context.record;
        let shown = Fingerprint::of(&self.finish.adoption.as_ref()?.certificates.first()?.0);
        if !self.has_registered_key()
            || record.allows_certificate(Usage::Client, shown)
            || record.has_dropped(shown)
        {
            return None;
        }
        self.kubelet_certificate().ok()
    }
}
