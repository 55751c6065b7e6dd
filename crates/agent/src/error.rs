//! Defines the agent's errors and which of them are retryable.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use nodeproof_evidence::metadata;
use nodeproof_protocol::message::Refused;
use nodeproof_protocol::printable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{server} refused: {}", describe(refused))]
    Refused { server: SocketAddr, refused: Refused },
    #[error("{server} {problem}")]
    Untrusted { server: SocketAddr, problem: &'static str },
    #[error("{server}: {cause}")]
    Connection { server: SocketAddr, cause: String },
    #[error(transparent)]
    Metadata(#[from] metadata::Error),
    /// This machine has a problem that may be temporary.
    #[error("{0}")]
    NotYet(String),
    #[error("gave up. {reasons}")]
    GaveUp { reasons: String, latest_refusal: Option<Refused> },
    #[error("{0}")]
    Usage(String),
    #[error("{}: {cause}{}", path.display(), hint(cause))]
    File { path: PathBuf, cause: io::Error },
}

impl Error {
    /// Returns 1 for a refusal, 2 for a usage or configuration error, and 3 for a temporary
    /// failure.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Refused { refused, .. } if !refused.retry => 1,
            Self::Untrusted { .. } => 1,
            Self::File { cause, .. } if cause.kind() == io::ErrorKind::StorageFull => 3,
            Self::Usage(_) | Self::File { .. } => 2,
            Self::Refused { .. }
            | Self::Connection { .. }
            | Self::Metadata(_)
            | Self::NotYet(_)
            | Self::GaveUp { .. } => 3,
        }
    }

    /// Returns the latest refusal from a verifier, if there was one.
    pub fn refusal(&self) -> Option<&Refused> {
        match self {
            Self::Refused { refused, .. } => Some(refused),
            Self::GaveUp { latest_refusal, .. } => latest_refusal.as_ref(),
            _ => None,
        }
    }

    pub fn is_retryable(&self) -> bool {
        self.exit_code() == 3
    }

    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }
}

fn describe(Refused { reason, message, audit_id, .. }: &Refused) -> String {
    let audit = audit_id.as_ref().map(|id| format!(" (audit ID {id})")).unwrap_or_default();
    let reason = printable(reason);
    format!("{reason}{audit}. {} [manual: reasons.md#{reason}]", printable(message))
}

fn hint(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => "; run as root, or try it out with --root DIR",
        _ => "",
    }
}
