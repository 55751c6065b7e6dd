//! Why a call to a cloud failed.

use nodeproof_decision::Refusal;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("calls to the cloud are throttled: {0}")]
    Throttled(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Failed(String),
}

impl From<CallError> for Refusal {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Throttled(_) => Self::RateLimited(error.to_string()),
            CallError::Forbidden(cause) | CallError::Failed(cause) => Self::CloudUnavailable(cause),
        }
    }
}
