//! Keeps the status, the Events and the finalizer of each custom resource. Only one replica does this.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use nodeproof_config::resources::{Kind, Verdict, Verdicts};
use nodeproof_decision::Record;
use nodeproof_kubernetes::objects::name_of;
use nodeproof_kubernetes::resources::is_in_use;
use nodeproof_kubernetes::{Cluster, Error as ApiError};
use nodeproof_ledger::Listing;
use nodeproof_system::Error;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::providers::Entries;

/// Every replica has closed a deleted group within this time, so no join can still add a machine to it.
const CLOSING_TIME: SignedDuration = SignedDuration::from_secs(5);
const WRITES_AT_ONCE: usize = 8;

pub struct Reporter<'a> {
    cluster: &'a Cluster,
    verdicts: Verdicts,
    /// The names of each group's machines.
    members: BTreeMap<&'a str, BTreeSet<&'a str>>,
    /// Each inventory entry's record.
    records: BTreeMap<&'a str, &'a Record>,
    /// A record that cannot be read may be in any group.
    is_complete: bool,
    now: Timestamp,
}

impl<'a> Reporter<'a> {
    pub fn new(
        cluster: &'a Cluster,
        verdicts: Verdicts,
        entries: &'a Entries,
        listing: &'a Listing,
        now: Timestamp,
    ) -> Self {
        let (mut members, mut records) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeMap::new());
        for (name, group) in &entries.groups {
            members.entry(group.as_str()).or_default().insert(name.as_str());
        }
        for (instance, record) in &listing.records {
            let name = record.listed_as.as_ref().map_or(instance.id(), |entry| entry.as_str());
            if instance.scope() == nodeproof_config::inventory::SCOPE {
                records.insert(name, record);
            }
            if let Some(registration) =
                record.registration.as_ref().filter(|_| !record.is_revoked_or_removed())
            {
                members.entry(registration.group.as_str()).or_default().insert(name);
            }
        }
        let verdicts = verdicts.into_iter().chain(entries.verdicts.clone()).collect();
        Self {
            cluster,
            verdicts,
            members,
            records,
            is_complete: listing.unreadable.is_empty(),
            now,
        }
    }

    pub async fn report(&self, objects: Vec<Arc<Value>>) -> Result<(), Error> {
        let updates = Vec::from_iter(objects.iter().map(|object| self.update(object)));
        let results: Vec<_> =
            stream::iter(updates).buffer_unordered(WRITES_AT_ONCE).collect().await;
        // After a conflict, the watch brings the object's new version.
        Ok(results
            .into_iter()
            .filter(|result| *result != Err(ApiError::Conflict))
            .collect::<Result<(), _>>()?)
    }

    async fn update(&self, object: &Value) -> Result<(), ApiError> {
        let Ok(kind) = Kind::deserialize(&object["kind"]) else { return Ok(()) };
        let name = name_of(object);
        let Some(verdict) =
            self.verdicts.get(&(kind, name.into())).filter(|verdict| verdict.is_on(object))
        else {
            return Ok(());
        };
        let deleted_at = Timestamp::deserialize(&object["metadata"]["deletionTimestamp"]).ok();
        // A group of the config file may have the name of an object that is not in force.
        let members = self.members.get(name).filter(|_| verdict.in_force.is_some());
        let (mut status, mut conditions) = (json!({}), vec![accepted(verdict)]);
        match (kind, deleted_at, members) {
            (Kind::NodeGroup | Kind::Enforcement, None, _) if !is_in_use(object) => {
                return self.cluster.set_in_use(object, true).await;
            }
            (Kind::NodeGroup, Some(at), None)
                if is_in_use(object)
                    && self.is_complete
                    && self.now.duration_since(at) > CLOSING_TIME =>
            {
                return self.cluster.set_in_use(object, false).await;
            }
            (Kind::NodeGroup, ..) => {
                status["machines"] = members.map_or(0, BTreeSet::len).into();
                conditions.extend(members.filter(|_| deleted_at.is_some()).map(deletion_blocked));
            }
            (Kind::InventoryMachine, ..) => {
                let record = self.records.get(name).filter(|record| !record.is_blank());
                let state = record.map_or("listed", |record| record.state(self.now));
                (status["state"], status["node"]) =
                    (state.into(), json!(record.and_then(|record| record.name())));
                let has_joined = ["joined", "boot_refused"].contains(&state);
                let reason = if has_joined { "Joined" } else { "NotJoined" };
                conditions.push(condition(
                    "Joined",
                    has_joined,
                    reason,
                    format!("its state is {state}"),
                ));
            }
            (Kind::Enforcement, ..) => conditions.extend(deleted_at.map(|_| mode_is_kept())),
        }
        status["accepted"] = json!(verdict.in_force);
        status["observedGeneration"] = object["metadata"]["generation"].clone();
        self.write(object, status, conditions).await
    }

    async fn write(
        &self,
        object: &Value,
        mut status: Value,
        mut conditions: Vec<Value>,
    ) -> Result<(), ApiError> {
        let (before, mut warnings) = (object["status"]["conditions"].as_array(), Vec::new());
        for new in &mut conditions {
            let old = before.into_iter().flatten().find(|old| old["type"] == new["type"]);
            let since = old
                .filter(|old| old["status"] == new["status"])
                .map(|old| old["lastTransitionTime"].clone());
            new["lastTransitionTime"] = since.unwrap_or(format!("{:.0}", self.now).into());
            new["observedGeneration"] = status["observedGeneration"].clone();
            let is_news = old.is_none_or(|old| old["message"] != new["message"]);
            warnings.extend(
                (is_news
                    && ["Invalid", "HasMachines", "SetsTheMode"]
                        .iter()
                        .any(|reason| new["reason"] == *reason))
                .then(|| new.clone()),
            );
        }
        status["conditions"] = conditions.into();
        status
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        if status == object["status"] {
            return Ok(());
        }
        self.cluster.set_status(object, status).await?;
        for warning in warnings {
            let [reason, message] =
                ["reason", "message"].map(|field| warning[field].as_str().unwrap_or_default());
            tracing::warn!(kind = object["kind"].as_str(), name = name_of(object), "{message}");
            self.cluster.record_event(object, "Warning", reason, message).await?;
        }
        Ok(())
    }
}

fn accepted(Verdict { problem, in_force, .. }: &Verdict) -> Value {
    let effect = if in_force.is_some() {
        "The spec in status.accepted stays in force"
    } else {
        "The object has no effect"
    };
    match problem {
        None => condition("Accepted", true, "Valid", "the spec is in force".into()),
        Some(problem) => condition("Accepted", false, "Invalid", format!("{problem}. {effect}")),
    }
}

fn deletion_blocked(members: &BTreeSet<&str>) -> Value {
    let names = nodeproof_inventory::some(&Vec::from_iter(members.iter().copied()));
    let message = format!(
        "the group takes no new machine, and is deleted once it has none. Move these to another group, or run \
        `nodeproof nodes remove` and take them out of the inventory: {names}"
    );
    condition("DeletionBlocked", true, "HasMachines", message)
}

fn mode_is_kept() -> Value {
    let message = "the object stays in force, since without it the mode and the exempt nodes would change. If the config file sets those, remove the finalizer";
    condition("DeletionBlocked", true, "SetsTheMode", message.into())
}

fn condition(kind: &str, holds: bool, reason: &str, message: String) -> Value {
    json!({ "type": kind, "status": if holds { "True" } else { "False" }, "reason": reason, "message": message })
}
