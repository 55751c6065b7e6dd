//! One order of an operator's: its change to the ledger, and its record.

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use nodeproof_audit::Event;
use nodeproof_decision::{Record, Revocation};
use nodeproof_protocol::{AuditId, Claim, Fingerprint};
use serde_json::json;

use super::view::{self, View};
use super::{Site, find};
use crate::Error;
use crate::cli::Order;
use crate::commands::{Report, host};
use crate::config::Config;
use crate::ledger::plan;

#[derive(Clone, Copy)]
pub enum Action {
    Enroll(Option<Fingerprint>),
    Revoke { evict: bool },
    Forget { enrolled_key: bool },
    Reinstate,
}

/// What lets a machine in needs its record first.
pub async fn permit(action: Action, order: Order) -> Result<Report, Error> {
    let case = Case::open(action, order).await?;
    let audit_id = case.record().await?;
    let after = case.change().await?;
    Ok(case.report(after, &audit_id, None, None))
}

/// What keeps a machine out must not wait for its record.
pub async fn revoke(order: Order, evict: bool) -> Result<Report, Error> {
    let case = Case::open(Action::Revoke { evict }, order).await?;
    let Case { site, instance, before, .. } = &case;
    let name = before.name().map_or(instance.id(), |name| name.as_str());
    if before.pin.is_none() && site.config.policy.rollout.is_control_plane(name) {
        return Err(Error::Usage(format!(
            "{name} is in control_plane_nodes, and so outside the gate; take it out first"
        )));
    }

    let after = case.change().await?;
    let eviction = OptionFuture::from(evict.then(|| site.evict(instance, &after)));
    let (evicted, recorded) = tokio::join!(eviction, case.record());
    let audit_id = recorded.map_err(|error| {
        Error::Temporary(format!("{instance} is revoked, but that is not recorded: {error}"))
    })?;
    let evicted = evicted.transpose().map_err(|error| {
        let message = format!("{instance} is revoked, but not evicted: {error}");
        error.reworded(message)
    })?;
    let reach = if before.name().is_none() { site.reach(&after).await } else { None };
    Ok(case.report(after, &audit_id, reach, evicted))
}

struct Case {
    site: Site,
    action: Action,
    note: Option<String>,
    instance: Claim,
    before: Record,
}

impl Case {
    async fn open(action: Action, Order { target, note }: Order) -> Result<Self, Error> {
        let site = Site::open(&target.config).await?;
        let instance = find::instance(&target.node, &site).await?;
        let before = site.ledger.record(&instance).await?.value;
        Ok(Self { site, action, note, instance, before })
    }

    async fn record(&self) -> Result<AuditId, Error> {
        let event = |by| Event::Operator {
            action: self.action.name(),
            by,
            instance: self.instance.to_string(),
            node: self.before.pin.as_ref().map(|pin| pin.name.clone()),
            note: self.note.clone(),
            endorsement_key: if let Action::Enroll(key) = self.action { key } else { None },
        };
        self.site.admin().record(event).await
    }

    async fn change(&self) -> Result<Record, Error> {
        let now = Timestamp::now();
        let edit = |record| Some(self.edit(record, now));
        Ok(plan::edit(&*self.site.ledger, &self.instance, edit).await?.unwrap_or_default())
    }

    fn edit(&self, record: Record, now: Timestamp) -> Record {
        match self.action {
            Action::Enroll(key) => {
                Record { enrolled_key: key.or(record.enrolled_key), ..record.enrolled(now) }
            }
            Action::Revoke { .. } => {
                let why = Revocation { at: now, by: host::user(), note: self.note.clone() };
                let record = record.revoked(why);
                // A Node that was never adopted most likely goes by its machine's ID.
                match self.instance.id().parse() {
                    Ok(name) if self.site.config.kubernetes.is_some() => record.known_as(name),
                    _ => record,
                }
            }
            Action::Forget { enrolled_key: false } => record.forgotten(now),
            Action::Forget { enrolled_key: true } => {
                Record { enrolled_key: None, ..record.forgotten(now) }
            }
            Action::Reinstate => record.reinstated(now),
        }
    }

    fn report(
        &self,
        after: Record,
        audit_id: &AuditId,
        reach: Option<String>,
        evicted: Option<String>,
    ) -> Report {
        let outcome = self.action.outcome(&self.instance, &self.before, &after, &self.site.config);
        let said = Vec::from_iter([Some(outcome), reach, evicted.clone()].into_iter().flatten());
        let (action, node) = (self.action.name(), View::new(&self.instance, after));
        Report::done(
            format!("{} (audit ID {audit_id})", said.join(" ")),
            json!({ "action": action, "audit_id": audit_id, "node": node, "evicted": evicted }),
        )
    }
}

impl Action {
    fn name(self) -> &'static str {
        match self {
            Self::Enroll(_) => "enroll",
            Self::Revoke { evict: false } => "revoke",
            Self::Revoke { evict: true } => "revoke_and_evict",
            Self::Forget { enrolled_key: false } => "forget",
            Self::Forget { enrolled_key: true } => "forget_with_enrolled_key",
            Self::Reinstate => "reinstate",
        }
    }

    /// Says what the change does not do, where an operator might think that it does.
    fn outcome(self, instance: &Claim, before: &Record, after: &Record, config: &Config) -> String {
        let denies =
            config.kubernetes.as_ref().is_some_and(|gate| gate.enforces && gate.webhooks.is_some());
        let alive = view::expiry(before).filter(|until| *until > Timestamp::now());
        let certificates = alive.map_or(String::new(), |until| match denies {
            true => format!(" Where the API server asks the authorization webhook, its new requests are denied; elsewhere its certificates work until {until:.0}."),
            false => format!(" Kubernetes accepts the client certificates that it holds until {until:.0}."),
        });
        match self {
            Self::Revoke { .. } if *before == Record::default() && config.kubernetes.is_none() => {
                format!("Revoked {instance}. The ledger did not know it, so check the spelling.")
            }
            Self::Revoke { .. } => {
                format!("Revoked {instance}: it cannot join or renew.{certificates}")
            }
            Self::Reinstate if before.revocation.is_none() => {
                format!("{instance} was not revoked.")
            }
            Self::Reinstate => format!("Reinstated {instance}: it may join and renew again."),
            Self::Enroll(_) | Self::Forget { .. } if after.revocation.is_some() => {
                format!("Done, but {instance} stays revoked until `nodeproof nodes reinstate`.")
            }
            Self::Enroll(Some(key)) => {
                format!("Enrolled {instance}: it must attest with the TPM {key}.")
            }
            Self::Enroll(_) if after.pin.is_some() => {
                format!(
                    "{instance} has joined already. For a new key, use `nodeproof nodes forget`."
                )
            }
            Self::Enroll(_) => format!("Enrolled {instance}: its join window starts now."),
            Self::Forget { .. } => {
                let tpm = after.enrolled_key.map_or(String::new(), |key| {
                    format!(" Its enrolled TPM {key} stays; --enrolled-key drops it.")
                });
                format!(
                    "Forgot {instance}: its next join pins a new key. If its disk was not wiped, run \
                     `nodeproof-agent renew --force` there now.{tpm}{certificates}"
                )
            }
        }
    }
}
