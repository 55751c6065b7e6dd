//! Stage 2: the claimed machine exists and may join. Any pod on it could have got this far.

use nodeproof_protocol::callback::{AnswerFrame, Challenge, ChallengeFrame};
use nodeproof_protocol::message::Node;

use super::claimed::Subject;
use crate::{Answered, CallbackTarget, PortConflict, Refusal};

pub struct Located {
    pub(crate) subject: Subject,
    pub(crate) target: CallbackTarget,
    pub(crate) challenge: Challenge,
}

impl Located {
    /// Returns the address to call back. The dialer accepts no address from elsewhere.
    pub fn callback_target(&self) -> CallbackTarget {
        self.target
    }

    pub fn challenge(&self) -> ChallengeFrame {
        self.challenge.frame()
    }

    /// Returns the node for the audit log. The caller may learn it only after answering the
    /// callback.
    pub fn node(&self) -> &Node {
        &self.subject.node
    }

    pub fn waives_callback(&self) -> bool {
        self.subject.tpm_rules.waives_callback
    }

    /// Passes on a caller who has proven nothing yet. The last checks then admit it only with the machine's own TPM.
    pub fn without_callback(self) -> Result<Answered, Refusal> {
        let dialed = self.target.address();
        self.waives_callback()
            .then(|| Answered::new(self.subject))
            .ok_or(Refusal::CallbackMismatch { dialed })
    }

    /// `port_conflicts` are the Service ports that may have taken traffic while the callback was under
    /// way.
    pub fn check_answer(
        self,
        answer: &AnswerFrame,
        port_conflicts: &[PortConflict],
    ) -> Result<Answered, Refusal> {
        self.target.check_no_port_conflict(port_conflicts)?;
        if !self.challenge.is_answered_by(answer) {
            return Err(Refusal::CallbackMismatch { dialed: self.target.address() });
        }
        Ok(Answered::new(self.subject))
    }
}
