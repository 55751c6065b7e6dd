//! Asks a provider whether the instance that owns a name or a TPM still exists.

use std::time::Duration;

use nodeproof_decision::{Absence, Gone, Lock, Refusal};
use nodeproof_ledger::LockState;
use nodeproof_protocol::Claim;
use nodeproof_protocol::message::Node;
use tokio::time::timeout;

use crate::verifier::Verifier;

/// A list call shows absence only at its last page, and strangers can make it slow.
const LIST_TIMEOUT: Duration = Duration::from_secs(4);

/// `own` and `node` are the machine that wants the lock.
pub async fn owner_gone(
    verifier: &Verifier,
    own: &Claim,
    node: &Node,
    lock: &Lock,
    owner: &LockState,
) -> Result<Option<Gone>, Refusal> {
    let Some(rival) = verifier.policy.rival(own, node, lock, owner.owner()) else {
        return Ok(None);
    };
    let instance = rival.instance().clone();
    // With no provider to ask, nobody says that the instance is gone.
    let Ok(provider) = verifier.providers.of(&instance) else { return Ok(None) };
    let lookup = match timeout(LIST_TIMEOUT, provider.look_up(&instance)).await {
        Ok(lookup) => lookup?,
        Err(_) => provider.look_up_directly(&instance).await?,
    };
    let absence = verifier.absences().judge(&instance, &lookup, verifier.clock.now());
    match rival.judge(absence, provider.enforces_unique_names(own, &instance)) {
        Absence::Gone(gone) => Ok(Some(gone)),
        Absence::Suspected(suspected) => {
            let direct = provider.look_up_directly(&instance).await?;
            Ok(suspected.confirm(&direct, verifier.providers.could_see(&instance).await))
        }
        Absence::Present | Absence::Counting => Ok(None),
    }
}
