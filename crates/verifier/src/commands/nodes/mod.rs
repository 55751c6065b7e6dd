//! `nodes`: the operator's changes to the ledger.

mod find;
mod publish;
mod view;

use std::sync::Arc;

use jiff::Timestamp;
use nodeproof_audit::Event;
use nodeproof_decision::{Record, Revocation};
use nodeproof_kubernetes::Cluster;
use nodeproof_protocol::{Claim, Fingerprint};
use serde_json::json;

use self::view::View;
use super::{Report, host};
use crate::cli::{ConfigFile, Nodes, Order};
use crate::config::Config;
use crate::ledger::{self, Ledger, plan};
use crate::trail::Admin;
use crate::{Error, gate};

/// What a config leads to.
struct Site {
    config: Config,
    ledger: Arc<dyn Ledger>,
    /// A kubeconfig that is broken must not stop a revocation in an embedded ledger.
    cluster: Result<Option<Cluster>, String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Enroll(Option<Fingerprint>),
    Revoke,
    Forget { enrolled_key: bool },
    Reinstate,
}

pub async fn run(command: Nodes) -> Result<Report, Error> {
    match command {
        Nodes::List(config) => view::list(&Site::open(&config).await?).await,
        Nodes::Show(target) => {
            let site = Site::open(&target.config).await?;
            let instance = find::instance(&target.node, &site).await?;
            Ok(View::new(&instance, site.ledger.record(&instance).await?.value).report())
        }
        Nodes::Publish { config, no_publish } => {
            publish::run(&Site::open(&config).await?, !no_publish).await
        }
        Nodes::Enroll { order, endorsement_key } => {
            carry_out(Action::Enroll(endorsement_key), order, false).await
        }
        Nodes::Forget { order, enrolled_key } => {
            carry_out(Action::Forget { enrolled_key }, order, false).await
        }
        Nodes::Reinstate(order) => carry_out(Action::Reinstate, order, false).await,
        Nodes::Revoke { order, evict } => {
            let ledger = Config::load_without_tpm_files(&order.target.config.path)?.paths.ledger;
            ledger::reserve::lend(&ledger, carry_out(Action::Revoke, order, evict)).await
        }
    }
}

impl Site {
    async fn open(file: &ConfigFile) -> Result<Self, Error> {
        let config = Config::load_without_tpm_files(&file.path)?;
        let cluster = match gate::connect(&config).await {
            Err(error) if config.has_ledger_in_cluster() => return Err(error),
            result => result.map_err(|error| error.to_string()),
        };
        let ledger = ledger::open(&config, cluster.as_ref().ok().and_then(Option::as_ref))?;
        Ok(Self { config, ledger, cluster })
    }

    fn admin(&self) -> Admin<'_> {
        Admin { config: &self.config, cluster: self.cluster("").ok(), ledger: Some(&*self.ledger) }
    }

    fn cluster(&self, purpose: &str) -> Result<&Cluster, Error> {
        let cluster = self.cluster.as_ref().map_err(|problem| Error::Usage(problem.clone()))?;
        cluster.as_ref().ok_or_else(|| {
            Error::Usage(format!("{purpose} needs a `kubernetes` section in the config"))
        })
    }

    /// Returns what was done, in words.
    async fn evict(&self, instance: &Claim, record: &Record) -> Result<String, Error> {
        let cluster = self.cluster("--evict")?;
        let name = match record.name() {
            Some(name) if self.ledger.holder(name).await?.value.as_ref() == Some(instance) => name,
            _ => return Ok("It holds no Node's name, so nothing was evicted.".into()),
        };
        // The Node first, so that nothing new is scheduled on it.
        let node = cluster.node(name).await?;
        if let Some(node) = &node {
            cluster.delete_node(node).await?;
        }
        match (node, cluster.delete_pods_on(name).await?) {
            (Some(_), pods) => Ok(format!("Deleted the Node {name} and its pods: {pods}.")),
            (None, 0) if record.pin.is_none() => {
                Err(Error::Failed(format!("there is no Node {name}")))
            }
            (None, pods) => Ok(format!("There was no Node {name}; deleted its pods: {pods}.")),
        }
    }

    /// What revoking a machine that never joined does to the Node that it may run as.
    async fn reach(&self, record: &Record) -> Option<String> {
        let (cluster, name) = (self.cluster("").ok()?, record.former_name.as_ref()?);
        Some(match cluster.node(name).await.ok()? {
            Some(_) => format!(
                "That covers the unadopted Node {name}. If it is a cloud's instance, revoke that by its ID too."
            ),
            None => format!(
                "There is no Node {name}. If the machine runs as a Node of another name, revoke that name too."
            ),
        })
    }
}

async fn carry_out(
    action: Action,
    Order { target, note }: Order,
    evict: bool,
) -> Result<Report, Error> {
    let site = Site::open(&target.config).await?;
    let Site { config, ledger, .. } = &site;
    let instance = find::instance(&target.node, &site).await?;
    let before = ledger.record(&instance).await?.value;

    let name = before.name().map_or(instance.id(), |name| name.as_str());
    if action == Action::Revoke
        && before.pin.is_none()
        && config.policy.rollout.is_control_plane(name)
    {
        return Err(Error::Usage(format!(
            "{name} is in control_plane_nodes, and so outside the gate; take it out first"
        )));
    }

    let (now, user) = (Timestamp::now(), host::user());
    let event = |by| Event::Operator {
        action: if evict { "revoke_and_evict" } else { action.name() },
        by,
        instance: instance.to_string(),
        node: before.pin.as_ref().map(|pin| pin.name.clone()),
        note: note.clone(),
        endorsement_key: if let Action::Enroll(key) = action { key } else { None },
    };
    let edit = |record: Record| match action {
        Action::Enroll(key) => {
            Record { enrolled_key: key.or(record.enrolled_key), ..record.enrolled(now) }
        }
        Action::Revoke => {
            let record =
                record.revoked(Revocation { at: now, by: user.clone(), note: note.clone() });
            // A Node that was never adopted most likely goes by its machine's ID.
            match instance.id().parse() {
                Ok(name) if config.kubernetes.is_some() => record.known_as(name),
                _ => record,
            }
        }
        Action::Forget { enrolled_key: false } => record.forgotten(now),
        Action::Forget { enrolled_key: true } => {
            Record { enrolled_key: None, ..record.forgotten(now) }
        }
        Action::Reinstate => record.reinstated(now),
    };
    let change = plan::edit(&**ledger, &instance, |record| Some(edit(record)));
    // What lets a machine in needs its record first. What keeps one out must not wait for it.
    let (admin, change) = (site.admin(), async { change.await.map(Option::unwrap_or_default) });
    let (after, evicted, recorded) = if action == Action::Revoke {
        let after = change.await?;
        let eviction =
            async { if evict { site.evict(&instance, &after).await.map(Some) } else { Ok(None) } };
        let (evicted, recorded) = tokio::join!(eviction, admin.record(event));
        (after, evicted, recorded)
    } else {
        let audit_id = admin.record(event).await?;
        (change.await?, Ok(None), Ok(audit_id))
    };
    let audit_id = recorded.map_err(|error| {
        Error::Temporary(format!("{instance} is revoked, but that is not recorded: {error}"))
    })?;
    let evicted = evicted.map_err(|error| {
        let message = format!("{instance} is revoked, but not evicted: {error}");
        error.reworded(message)
    })?;

    let is_new = action == Action::Revoke && before.name().is_none();
    let reach = if is_new { site.reach(&after).await } else { None };
    let outcome =
        [Some(action.outcome(&instance, &before, &after, config)), reach, evicted.clone()];
    let text = format!(
        "{} (audit ID {audit_id})",
        outcome.into_iter().flatten().collect::<Vec<_>>().join(" ")
    );
    let node = View::new(&instance, after);
    Ok(Report::done(
        text,
        json!({ "action": action.name(), "audit_id": audit_id, "node": node, "evicted": evicted }),
    ))
}

impl Action {
    fn name(self) -> &'static str {
        match self {
            Self::Enroll(_) => "enroll",
            Self::Revoke => "revoke",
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
            Self::Revoke if *before == Record::default() && config.kubernetes.is_none() => {
                format!("Revoked {instance}. The ledger did not know it, so check the spelling.")
            }
            Self::Revoke => format!("Revoked {instance}: it cannot join or renew.{certificates}"),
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
