//! Derives a join's audit record from the stages that the join passes through.

use nodeproof_decision::kops::{Bootstrap, KopsCheck, KopsProof, Proven};
use nodeproof_decision::{
    Admission, Answered, Attestation, Challenged, Check, Claimed, JoinContext, Located,
    LookupResult, Policy, Prior, Record, Refusal, Requested,
};
use nodeproof_protocol::message::{Hello, Node, Proof};
use nodeproof_protocol::tpm::TpmOffer;

use crate::{Attempt, Cloud, Step, TpmEvidence};

/// Something that a join has received or established, and that its record should show.
pub trait Stage {
    fn describe(&self, _attempt: &mut Attempt) {}
}

/// What a provider has said of the caller and of its machine.
pub struct Lookup<'a> {
    pub attestation: Attestation,
    pub lookup: LookupResult,
    /// The policy decides which of the machine's tags the record shows.
    pub policy: &'a Policy,
}

impl Attempt {
    /// Runs and times one check, and adds what it establishes. A check that fails stays open, for
    /// the refusal's record to name.
    pub async fn run<S: Stage>(
        &mut self,
        check: Check,
        work: impl Future<Output = Result<S, Refusal>>,
    ) -> Result<S, Refusal> {
        self.step = Step::of(check);
        self.checks.rewind_to(check);
        self.checks.begin(check);
        let stage = work.await?;
        self.checks.pass();
        self.add(&stage);
        Ok(stage)
    }

    /// Runs and times the last checks of a join.
    pub fn admit(&mut self, requested: Requested, context: JoinContext) -> Admission {
        self.ledger = Prior { outages: context.outages.clone(), ..(&context.record).into() };
        let admission = requested.admit(context, &mut |check| self.checks.begin(check));
        match admission.result {
            Ok(_) => self.checks.pass(),
            Err(_) => self.checks.fail(),
        }
        self.proven |= self.callback_waived && self.checks.passed.contains_key(&Check::TpmTrust);
        admission
    }

    pub fn add(&mut self, stage: &impl Stage) {
        stage.describe(self);
    }
}

impl Stage for () {}

/// A check may return more than its stage, such as the revisions that it read.
impl<S: Stage, T> Stage for (S, T) {
    fn describe(&self, attempt: &mut Attempt) {
        self.0.describe(attempt);
    }
}

impl Stage for Challenged {}
impl Stage for Requested {}
impl Stage for Bootstrap<'_> {}

impl Stage for Hello {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.agent_version = Some(self.agent_version.clone());
        attempt.instance = self.claim.as_ref().map(ToString::to_string);
    }
}

impl Stage for Proof {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.identity_key = Some(self.keys.identity.fingerprint());
    }
}

impl Stage for Claimed {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.instance = Some(self.claim().to_string());
    }
}

impl Stage for Record {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.ledger = self.into();
    }
}

impl Stage for Attestation {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.instance = Some(self.instance().to_string());
        attempt.evidence = Some(self.evidence_kind().to_string());
    }
}

impl Stage for Lookup<'_> {
    fn describe(&self, attempt: &mut Attempt) {
        let cloud = Cloud::new(&self.lookup, self.attestation.evidence_kind(), self.policy);
        attempt.cloud = Some(cloud.into());
    }
}

impl Stage for Node {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.node = Some(self.name.clone());
        attempt.group = Some(self.group.clone());
    }
}

impl Stage for Located {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.add(self.node());
        attempt.callback_waived = self.waives_callback();
        attempt.callback = (!self.waives_callback()).then(|| self.callback_target().address());
    }
}

impl Stage for Answered {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.proven = self.was_called_back();
    }
}

impl Stage for TpmOffer {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.offers_tpm = true;
    }
}

impl Stage for TpmEvidence {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.tpm = Some(self.clone().into());
    }
}

impl Stage for KopsCheck {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.add(self.node());
        match self {
            Self::Callback(callback) => attempt.callback = Some(callback.target().address()),
            Self::Proven(proven) => attempt.add(proven),
        }
    }
}

impl Stage for Proven {
    fn describe(&self, attempt: &mut Attempt) {
        attempt.kops = Some(self.by().as_str().into());
        attempt.proven = self.by() == KopsProof::Callback;
    }
}
