//! Stage 4: the caller holds the keys that it wants certified. What remains to check depends on the
//! ledger, the cluster and the TPM's answer.

use std::net::IpAddr;

use nodeproof_protocol::message::{Finish, Node};
use nodeproof_protocol::{Claim, Fingerprint};

use super::checks::Checks;
use super::claimed::Subject;
use super::tpm::OpenChallenge;
use crate::csr::Csr;
use crate::{Admitted, Challenged, JoinContext, Observer, Record, Refusal, VerifiedQuote};

pub struct Requested {
    pub(super) subject: Subject,
    finish: Finish,
    tpm: Option<OpenChallenge>,
    pub(super) offered_tpm: Option<Fingerprint>,
}

/// The result of the last checks.
pub struct Admission {
    pub result: Result<Admitted, Refusal>,
    /// The audit log keeps a quote that passed, even if a later check refused the join.
    pub quote: Option<VerifiedQuote>,
}

impl Requested {
    pub(super) fn check(
        Challenged { subject, tpm, offered_tpm }: Challenged,
        finish: Finish,
    ) -> Result<Self, Refusal> {
        Csr::check_for_key("client", &finish.client_csr.0, &subject.keys.client)?;
        Csr::check_for_key("serving", &finish.serving_csr.0, &subject.keys.serving)?;
        if finish.labels.len() > Finish::MAX_LABELS {
            return Err(Refusal::BadRequest(format!("at most {} labels", Finish::MAX_LABELS)));
        }
        Ok(Self { subject, finish, tpm, offered_tpm })
    }

    /// Lets the last checks run again on fresher facts. A TPM's challenge is used only once, so a join with a
    /// TPM has no copy.
    pub fn try_clone(&self) -> Option<Self> {
        let Self { subject, finish, tpm, offered_tpm } = self;
        tpm.is_none().then(|| Self {
            subject: subject.clone(),
            finish: finish.clone(),
            tpm: None,
            offered_tpm: *offered_tpm,
        })
    }

    pub fn claim(&self) -> &Claim {
        &self.subject.instance.id
    }

    pub fn node(&self) -> &Node {
        &self.subject.node
    }

    /// Returns the address of a machine with a subnet.
    pub fn lease(&self) -> Option<IpAddr> {
        self.subject.instance.subnet().map(|_| self.subject.node.node_ips[0])
    }

    /// Returns the endorsement key of the TPM that was challenged.
    pub fn endorsement_key(&self) -> Option<Fingerprint> {
        self.tpm.as_ref().map(|tpm| tpm.endorsement.fingerprint)
    }

    /// Returns the kind of endorsement key to ask the cloud for, if the cloud must be asked.
    pub fn key_to_look_up(&self, record: &Record) -> Option<String> {
        let tpm = self.tpm.as_ref().filter(|_| self.subject.endorser(record).asks_the_cloud())?;
        Some(tpm.endorsement.key().kind())
    }

    /// `begin` is told of each check as it starts, so that the audit record can time it.
    pub fn admit(self, context: JoinContext, begin: Observer) -> Admission {
        let mut quote = None;
        let result = self.run_checks(context, &mut quote, begin);
        Admission { result, quote }
    }

    /// Each check returns a proof that only it can make, and an [`Admitted`] needs them all.
    fn run_checks(
        mut self,
        context: JoinContext,
        quote: &mut Option<VerifiedQuote>,
        begin: Observer,
    ) -> Result<Admitted, Refusal> {
        let tpm_answer = self.tpm.take().zip(self.finish.tpm.take());
        let mut checks = Checks::new(&self, &self.finish, &context, begin);

        let not_revoked = checks.not_revoked()?;
        let record = checks.record_agrees()?;
        *quote = checks.tpm_quote(tpm_answer)?;
        let tpm = checks.tpm_trust(quote.as_ref())?;
        let identity = checks.identity_key(&tpm)?;
        let unshared = checks.tpm_unshared(&tpm)?;
        let boot = checks.boot(tpm)?;
        let name = checks.name()?;
        let address = checks.address()?;
        let adoption = checks.adoption(&name)?;
        let window = checks.join_window(&adoption)?;

        let proofs =
            (not_revoked, record, identity, unshared, address, boot, name, adoption, window);
        Ok(Admitted::new(self.subject, self.finish, context, proofs))
    }
}
