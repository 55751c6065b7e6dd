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
    pub fn reworded(mut self, message: String) -> Self {
        let (Self::Failed(text) | Self::Usage(text) | Self::Temporary(text)) = &mut self;
        *text = message;
        self
    }

    pub fn file(path: &Path, problem: impl Display) -> Self {
        Self::Usage(format!("{}: {problem}", path.display()))
    }
}
