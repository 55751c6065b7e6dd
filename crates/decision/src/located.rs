//! Stage 2: the claimed machine exists and may join. Any pod on it could have got this far.

use nodeproof_protocol::callback::{AnswerFrame, Challenge, ChallengeFrame};
use nodeproof_protocol::message::Node;

use crate::claimed::Subject;
use crate::{Answered, CallbackTarget, Diversion, Refusal};

pub struct Located {
    pub(crate) subject: Subject,
    pub(crate) target: CallbackTarget,
    pub(crate) challenge: Challenge,
}

impl Located {
    /// The only way to get an address that the dialer accepts.
    pub fn callback_target(&self) -> CallbackTarget {
        self.target
    }

    pub fn challenge(&self) -> ChallengeFrame {
        self.challenge.frame()
    }

    /// For the audit log. The caller may be told only once it has answered.
    pub fn node(&self) -> &Node {
        &self.subject.node
    }

    /// `diversions` are those that may have been in force while the callback was under way.
    pub fn check_answer(
        self,
        answer: &AnswerFrame,
        diversions: &[Diversion],
    ) -> Result<Answered, Refusal> {
        self.target.check_clear(diversions)?;
        if !self.challenge.is_answered_by(answer) {
            return Err(Refusal::CallbackMismatch { dialed: self.target.address() });
        }
        Ok(Answered { subject: self.subject, challenged: None, offered_tpm: None })
    }
}
