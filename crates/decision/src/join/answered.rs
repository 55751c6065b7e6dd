//! Stage 3: the caller controls the callback port on the machine's primary address. It could be any
//! process on that host, and only the ledger can tell those apart. Where the callback is waived, it could be anyone.

use nodeproof_protocol::message::{Finish, Node};
use nodeproof_protocol::tpm::{TpmChallenge, TpmOffer};
use nodeproof_protocol::{Claim, Fingerprint};
use nodeproof_tpm::Endorsement;

use super::claimed::Subject;
use super::tpm::OpenChallenge;
use crate::{Record, Refusal, Requested};

pub struct Answered {
    subject: Subject,
}

/// The caller's TPM has been sent a challenge, if it offered one and one is wanted.
pub struct Challenged {
    pub(super) subject: Subject,
    pub(super) tpm: Option<OpenChallenge>,
    /// The endorsement key that the caller offered, whether or not its group wants a TPM.
    pub(super) offered_tpm: Option<Fingerprint>,
}

impl Answered {
    pub(super) fn new(subject: Subject) -> Self {
        Self { subject }
    }

    pub fn claim(&self) -> &Claim {
        &self.subject.instance.id
    }

    pub fn node(&self) -> &Node {
        &self.subject.node
    }

    pub fn was_called_back(&self) -> bool {
        !self.subject.tpm_rules.waives_callback
    }

    pub fn challenge_tpm(self, offer: TpmOffer, record: &Record) -> Result<Challenged, Refusal> {
        let offered = Endorsement::parse(&offer.endorsement_key.0).ok();
        Ok(Challenged {
            offered_tpm: offered.map(|endorsement| endorsement.fingerprint),
            tpm: self.subject.challenge(offer, record)?,
            subject: self.subject,
        })
    }

    /// Such a join is refused later if the machine must have a TPM.
    pub fn without_tpm(self) -> Challenged {
        Challenged { subject: self.subject, tpm: None, offered_tpm: None }
    }
}

impl Challenged {
    pub fn node(&self) -> &Node {
        &self.subject.node
    }

    pub fn tpm_challenge(&self) -> Option<&TpmChallenge> {
        self.tpm.as_ref().map(|tpm| &tpm.message)
    }

    pub fn check_requests(self, finish: Finish) -> Result<Requested, Refusal> {
        Requested::check(self, finish)
    }
}
