//! Runs one admin action on one or more machines: its change to the ledger, and its audit records.

use std::net::IpAddr;

use jiff::Timestamp;
use nodeproof_audit::{Event, Operator};
use nodeproof_decision::{Action, Command, Record};
use nodeproof_ledger::Stored;
use nodeproof_ledger::plan::{self, Change};
use nodeproof_protocol::{AuditId, Claim, NodeName};
use nodeproof_server::deny_list::{DenyLists, Force};
use nodeproof_system::{Clock, Error};
use serde_json::{Value, json};

use super::effect::Effect;
use super::view::View;
use super::{Context, find, outcome};
use crate::cli::AdminArgs;
use crate::commands::Report;

/// The admin action as it applies to one machine.
struct MachineAction<'a> {
    site: &'a Context,
    action: Action,
    note: &'a Option<String>,
    instance: Claim,
    before: Record,
    after: Record,
    audit_id: Option<AuditId>,
    unrecorded: Option<Error>,
    /// Descriptions of what else was done, for the output.
    remarks: Vec<String>,
    evicted: Option<String>,
}

pub async fn run(action: Action, admin_args: AdminArgs) -> Result<Report, Error> {
    let is_for_one = admin_args.nodes.len() == 1;
    if matches!(action, Action::Enroll(Some(_))) && !is_for_one {
        return Err(Error::Usage("a TPM serves one machine; name only that".into()));
    }
    let site = Context::open(&admin_args.config).await?;
    let deny_lists = DenyLists::new(&site.config, site.reachable(), Clock::System);
    let mut cases = Vec::new();
    for instance in find::instances(&admin_args, &site).await? {
        cases.push(
            MachineAction::open(&site, action, &admin_args.note, instance, &deny_lists).await?,
        );
    }

    // After a failure, the earlier changes must still take effect and be written to the audit log.
    let (mut verdict, mut changed) = (Ok(()), 0);
    for case in &mut cases {
        verdict = case.change(&deny_lists).await;
        if verdict.is_err() {
            break;
        }
        changed += 1;
    }
    cases.truncate(changed);
    if let (true, Err(error)) = (cases.is_empty(), &verdict) {
        return Err(error.clone());
    }
    if action.denies_machine() {
        // Every machine is already denied in the ledger before the first audit record is awaited.
        for case in &mut cases {
            case.unrecorded =
                case.commit(&deny_lists).await.err().filter(|_| case.audit_id.is_none());
        }
    }
    let force = if action.denies_machine() { Force::Disconnect } else { Force::Nothing };
    let updated = deny_lists.sync(&*site.ledger, force).await;
    let follow_up = async {
        let mut verdict = Ok(());
        for case in &mut cases {
            verdict = verdict.and(case.follow_up().await);
        }
        verdict
    };
    let (mut effect, followed_up) = tokio::join!(site.effect(updated), follow_up);
    let is_outside =
        |name: &&NodeName| site.config.policy.exemptions.is_control_plane(name.as_str());
    if let Some(name) = cases.iter().filter_map(|case| case.after.name()).find(is_outside) {
        effect = Effect::missing(format!(
            "{name} is in control_plane_nodes, and so exempt from enforcement; delete it from that list on every verifier"
        ));
    }
    for case in cases.iter().filter(|case| {
        action.denies_machine() && case.evicted.is_none() && effect.problem.is_none()
    }) {
        // The Node is cordoned again, because its kubelet could have undone the cordon until the
        // API servers had the deny list.
        let _reported_before = site.cordon(&case.instance, &case.after).await;
    }
    Ok(Report { verdict: verdict.and(followed_up), ..report(action, &cases, &effect, is_for_one) })
}

fn report(action: Action, cases: &[MachineAction], effect: &Effect, is_for_one: bool) -> Report {
    let mut lines = Vec::from_iter(cases.iter().map(MachineAction::line));
    let mut json = match cases {
        [only] if is_for_one => only.json(),
        _ => {
            json!({ "action": action.name(), "results": Value::from_iter(cases.iter().map(MachineAction::json)) })
        }
    };
    let was_certified = cases.iter().any(|case| case.before.is_certified(Timestamp::now()));
    if action.denies_machine() || matches!(action, Action::Forget { .. }) && was_certified {
        lines.extend(effect.lines());
        json["effect"] = json!(effect);
    } else {
        let behind = effect.api_servers.iter().filter(|one| one.is_behind);
        lines.extend(behind.map(|one| format!("API server {} has an earlier deny list, and may go on denying; see `nodeproof check`", one.address)));
    }
    Report::done(lines.join("\n"), json)
}

impl<'a> MachineAction<'a> {
    async fn open(
        site: &'a Context,
        action: Action,
        note: &'a Option<String>,
        instance: Claim,
        deny_lists: &DenyLists,
    ) -> Result<Self, Error> {
        let before = site.ledger.record(&instance).await?.value;
        let before = deny_lists.latest().repaired(&instance, before);
        let name = before.name().map_or(instance.id(), |name| name.as_str());
        if action.denies_machine()
            && before.registration.is_none()
            && site.config.policy.exemptions.is_control_plane(name)
        {
            return Err(Error::Usage(format!(
                "{name} is in control_plane_nodes, and so exempt from enforcement; delete it from that list first"
            )));
        }
        let (after, remarks) = (Record::default(), Vec::new());
        Ok(Self {
            site,
            action,
            note,
            instance,
            before,
            after,
            audit_id: None,
            unrecorded: None,
            remarks,
            evicted: None,
        })
    }

    /// An action that admits a machine needs its audit record first. An action that denies a
    /// machine must not wait for the audit log.
    async fn change(&mut self, deny_lists: &DenyLists) -> Result<(), Error> {
        if !self.action.denies_machine() {
            return self.commit(deny_lists).await;
        }
        let edit = |record| Some(self.edit(record, deny_lists));
        self.after =
            plan::edit(&*self.site.ledger, &self.instance, edit).await?.unwrap_or_default();
        Ok(())
    }

    /// Records the action in the audit log, then applies it unless the ledger has changed since
    /// just before that record. So when two actions race, even on different hosts, the one that the
    /// ledger ends up with is recorded last.
    async fn commit(&mut self, deny_lists: &DenyLists) -> Result<(), Error> {
        let ledger = &*self.site.ledger;
        for _ in 0..plan::TRIES {
            let Stored { value: before, revision } = ledger.record(&self.instance).await?;
            let mut after = Record::default();
            let swap = async {
                after = self.edit(before.clone(), deny_lists);
                let change =
                    Change { instance: self.instance.clone(), from: revision, to: after.clone() };
                ledger.swap(plan::amend(ledger, change, &before).await?).await
            };
            let (audit_id, swapped) =
                self.site.admin().record_before(|by| self.event(by), swap).await?;
            self.audit_id = Some(audit_id);
            match swapped {
                Err(nodeproof_ledger::Error::Conflict) => {}
                result => return Ok(result.map(|()| self.after = after)?),
            }
        }
        Err(nodeproof_ledger::Error::Conflict.into())
    }

    fn edit(&self, record: Record, deny_lists: &DenyLists) -> Record {
        let command = Command {
            action: self.action,
            by: nodeproof_system::user::name(),
            note: self.note.clone(),
            address: self.address(),
            has_cluster: self.site.config.kubernetes.is_some(),
        };
        // A revocation or removal that a restore lost is put back first, so that this action can
        // lift it.
        let record = deny_lists.latest().repaired(&self.instance, record);
        command.applied_to(&self.instance, record, Timestamp::now())
    }

    fn address(&self) -> Option<IpAddr> {
        self.before.identifiers().is_none().then(|| self.site.inventory_address(&self.instance))?
    }

    async fn follow_up(&mut self) -> Result<(), Error> {
        if !self.action.denies_machine() {
            if self.after.registration.is_some() && !self.after.is_revoked_or_removed() {
                let _a_verifier_catches_up = self.site.uncordon(&self.instance, &self.after).await;
            }
            return Ok(());
        }
        if self.before.name().is_none() && !matches!(self.action, Action::Remove) {
            self.remarks.extend(self.site.describe_unadopted_node(&self.after).await);
        }
        let Self { site, instance, after, .. } = &*self;
        let cordoned = site.cordon(instance, after).await;
        let evicted = match self.action {
            Action::Revoke { evict: true } => site.evict(instance, after, true).await.map(Some),
            Action::Remove if site.config.kubernetes.is_some() => {
                site.evict(instance, after, false).await.map(Some)
            }
            _ => Ok(None),
        };
        let done = format!(
            "{instance} is {}",
            if matches!(self.action, Action::Remove) { "removed" } else { "revoked" }
        );
        self.remarks.extend(match cordoned {
            Ok(true) if !matches!(evicted, Ok(Some(_))) => Some("Cordoned its Node.".into()),
            Ok(_) => None,
            Err(error) => Some(format!("Its Node is not cordoned yet: {error}.")),
        });
        if let Some(error) = &self.unrecorded {
            return Err(Error::Temporary(format!("{done}, but that is not recorded: {error}")));
        }
        self.evicted = evicted.map_err(|error| {
            let message = format!("{done}, but not evicted: {error}");
            error.reworded(message)
        })?;
        Ok(())
    }

    fn event(&self, by: Operator) -> Event {
        Event::Operator {
            action: self.action.name().into(),
            by,
            instance: self.instance.to_string(),
            node: self.before.registration.as_ref().map(|registration| registration.name.clone()),
            note: self.note.clone(),
            address: self.address(),
            until: if let Action::Reimage { until } = self.action { Some(until) } else { None },
            endorsement_key: if let Action::Enroll(key) = self.action { key } else { None },
        }
    }

    fn line(&self) -> String {
        let outcome = outcome::describe(
            self.action,
            &self.instance,
            &self.before,
            &self.after,
            &self.site.config,
        );
        let id = self.audit_id.as_ref().map(|id| format!("(audit ID {id})"));
        let sentences =
            [outcome].into_iter().chain(self.remarks.clone()).chain(self.evicted.clone()).chain(id);
        Vec::from_iter(sentences).join(" ")
    }

    fn json(&self) -> Value {
        let (action, node) = (self.action.name(), View::new(&self.instance, self.after.clone()));
        json!({ "action": action, "audit_id": self.audit_id, "node": node, "evicted": self.evicted })
    }
}
