//! When a joining machine may take a node name or a TPM from another instance.

use nodeproof_protocol::Claim;
use nodeproof_protocol::message::Node;

use crate::{Absence, Instance, Lock, Owner, Policy, Record, Suspected};

/// Another instance that is registered with a lock which a joining machine needs. Its provider is
/// asked whether it still exists.
pub struct Rival {
    instance: Claim,
    /// The lock is a node name, and the joining machine has that name in its cloud.
    is_named_by_cloud: bool,
}

impl Policy {
    /// Returns `None` if there is no rival, or if no provider could be believed about it. The lock
    /// then stays with its owner, if that is registered with it.
    pub fn rival(
        &self,
        own: &Claim,
        node: &Node,
        lock: &Lock,
        owner: Option<&Owner>,
    ) -> Option<Rival> {
        let Owner { instance, record } = owner?;
        let is_rival =
            instance != own && lock.is_in(record) && self.is_account_known(instance, record);
        let name_from = self.group(&node.group).map(|group| group.name_from.as_str());
        let is_named_by_cloud = matches!(lock, Lock::Name(_)) && name_from == Some(Instance::NAME);
        is_rival.then(|| Rival { instance: instance.clone(), is_named_by_cloud })
    }

    /// Where a claim does not determine the config's entry, only the machine's group says which
    /// entry found it. To the other entries the machine looks deleted.
    pub(crate) fn is_account_known(&self, instance: &Claim, record: &Record) -> bool {
        matches!(instance.provider(), "inventory" | "aws")
            || record
                .registration
                .as_ref()
                .is_none_or(|registration| self.group(&registration.group).is_some())
    }
}

impl Rival {
    pub fn instance(&self) -> &Claim {
        &self.instance
    }

    /// A cloud that never gives one name to two machines has deleted the rival if the joining
    /// machine has its name. There is then no need to wait for minutes.
    pub fn judge(self, absence: Absence, names_are_unique: bool) -> Absence {
        match absence {
            Absence::Counting if self.is_named_by_cloud && names_are_unique => {
                Absence::Suspected(Suspected(self.instance))
            }
            absence => absence,
        }
    }
}
