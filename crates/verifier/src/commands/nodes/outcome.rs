//! The messages that describe the outcome of an admin action.

use jiff::Timestamp;
use nodeproof_config::Config;
use nodeproof_decision::{Action, Record};
use nodeproof_protocol::Claim;

/// Describes the outcome, including what the action does not do where an operator might expect it
/// to.
pub fn describe(
    action: Action,
    instance: &Claim,
    before: &Record,
    after: &Record,
    config: &Config,
) -> String {
    let alive =
        before.expiry().filter(|until| *until > Timestamp::now() && config.kubernetes.is_none());
    let certificates = alive.map_or(String::new(), |until| {
        format!(" Kubernetes accepts the client certificates that it holds until {until:.0}.")
    });
    match action {
        Action::Revoke { .. } if *before == Record::default() && config.kubernetes.is_none() => {
            format!("Revoked {instance}. The ledger did not know it, so check the spelling.")
        }
        Action::Revoke { .. } => {
            format!("Revoked {instance}: it cannot join or renew.{certificates}")
        }
        Action::Remove if before.is_blank() => {
            format!("Removed {instance}. The ledger did not know it, so check the spelling.")
        }
        Action::Remove => format!(
            "Removed {instance}: it cannot join until `nodeproof nodes enroll`.{certificates}"
        ),
        Action::Reinstate if after.removed_at().is_some() => {
            format!("Done, but {instance} stays removed until `nodeproof nodes enroll`.")
        }
        Action::Reinstate if before.revocation.is_none() => {
            format!("{instance} was not revoked.")
        }
        Action::Reinstate => format!("Reinstated {instance}: it may join and renew again."),
        Action::Enroll(_) | Action::Forget { .. } | Action::Reimage { .. }
            if after.revocation.is_some() =>
        {
            format!("Done, but {instance} stays revoked until `nodeproof nodes reinstate`.")
        }
        Action::Reimage { .. } if after.registration.is_none() => {
            format!("{instance} has not joined, so it needs no permission for a new key.")
        }
        Action::Reimage { until } if until <= Timestamp::now() => {
            format!("{instance} may not join with a new identity key.")
        }
        Action::Reimage { until } => {
            format!("{instance} may join once with a new identity key, until {until:.0}.")
        }
        Action::Enroll(Some(key)) => {
            format!("Enrolled {instance}: it must attest with the TPM {key}.")
        }
        Action::Enroll(_) if after.removal.is_some() => {
            format!("{instance} is removed because its provider no longer reports it. Add it back.")
        }
        Action::Enroll(_) if after.registration.is_some() => {
            format!("{instance} has joined already. For a new key, use `nodeproof nodes forget`.")
        }
        Action::Enroll(_) => format!("Enrolled {instance}: its join window starts now."),
        Action::Forget { .. } => {
            let tpm = after.enrolled_key.map_or(String::new(), |key| {
                format!(" Its enrolled TPM {key} stays; --enrolled-key drops it.")
            });
            format!(
                "Forgot {instance}: its next join registers a new key. If its disk was not wiped, run \
                     `nodeproof-agent renew --force` there now.{tpm}{certificates}"
            )
        }
    }
}
