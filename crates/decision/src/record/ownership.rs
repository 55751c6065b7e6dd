//! Which machine owns a node name.

use nodeproof_protocol::{Claim, NodeName};

use crate::{Gone, Holder, Record, Refusal};

/// Says who owned the node name before this join.
pub(crate) enum Title {
    Nobodys,
    Own,
    /// The join takes the name over from a machine that is gone, or that an operator has forgotten.
    Passes(Box<Holder>),
}

impl Title {
    pub(crate) fn of(
        own: &Claim,
        name: &NodeName,
        record: &Record,
        holder: Option<&Holder>,
        gone: Option<&Gone>,
    ) -> Result<Self, Refusal> {
        match holder {
            Some(other) if other.instance != *own && other.record.name() == Some(name) => {
                let is_gone = gone.is_some_and(|gone| *gone.instance() == other.instance);
                if other.record.pin.is_some() && !is_gone {
                    return Err(Refusal::NameTaken {
                        name: name.clone(),
                        holder: other.instance.clone(),
                    });
                }
                Ok(Self::Passes(other.clone().into()))
            }
            _ if record.name() == Some(name) => Ok(Self::Own),
            // The name is also free if its owner's join was interrupted between taking the name and
            // writing the registration.
            _ => Ok(Self::Nobodys),
        }
    }

    pub(crate) fn passes_from(&self) -> Option<&Holder> {
        match self {
            Self::Passes(holder) => Some(holder),
            Self::Nobodys | Self::Own => None,
        }
    }
}

impl Record {
    /// Checks that no operator has revoked or removed the machine.
    pub(crate) fn check_orders(&self, instance: &Claim) -> Result<(), Refusal> {
        match (&self.revocation, self.removed_at()) {
            (Some(revocation), _) => Err(Refusal::Revoked { at: revocation.at }),
            (None, Some(at)) => Err(Refusal::Removed { instance: instance.clone(), at }),
            (None, None) => Ok(()),
        }
    }
}
