//! The errors of commands, grouped by the exit code that scripts see.

use std::fmt::Display;
use std::path::Path;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    /// The action was refused, or a check failed.
    #[error("{0}")]
    Failed(String),
    /// The command line, or a file that it names, must change.
    #[error("{0}")]
    Usage(String),
    /// The same command may succeed later.
    #[error("{0}")]
    Temporary(String),
}

impl Error {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Failed(_) => 1,
            Self::Usage(_) => 2,
            Self::Temporary(_) => 3,
        }
    }

    /// Replaces the message and keeps the exit code.
    pub(crate) fn reworded(mut self, message: String) -> Self {
        let (Self::Failed(text) | Self::Usage(text) | Self::Temporary(text)) = &mut self;
        *text = message;
        self
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::Usage(format!("{}: {problem}", path.display()))
    }
}

impl From<nodeproof_audit::Error> for Error {
    fn from(error: nodeproof_audit::Error) -> Self {
        let can_mend = error.is_disk_full()
            || matches!(
                error,
                nodeproof_audit::Error::Archive(_) | nodeproof_audit::Error::Busy { .. }
            );
        let text = nodeproof_protocol::printable(&error.to_string());
        if can_mend { Self::Temporary(text) } else { Self::Usage(text) }
    }
}

impl From<nodeproof_kubernetes::Error> for Error {
    fn from(error: nodeproof_kubernetes::Error) -> Self {
        match error {
            nodeproof_kubernetes::Error::NotAllowed(_)
            | nodeproof_kubernetes::Error::Rejected { status: 400..429, .. } => {
                Self::Failed(error.to_string())
            }
            _ => Self::Temporary(error.to_string()),
        }
    }
}
