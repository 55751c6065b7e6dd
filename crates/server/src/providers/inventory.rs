//! Implements `Provider` for the inventory. Each lookup first checks whether the files have
//! changed, so its result is as current as a cloud API's would be.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use nodeproof_audit::Event;
use nodeproof_config::Config;
use nodeproof_config::resources::Verdicts;
use nodeproof_decision::{
    Attestation, Claimed, Instance, LookupResult, Owner, Record, Refusal, Requested,
};
use nodeproof_inventory::{
    FirstSeenTimes, Machines, PROBLEMS_SHOWN, Renames, Reread, Rules, Source,
};
use nodeproof_kubernetes::replicas::Listed;
use nodeproof_ledger::{Ledger, Listing};
use nodeproof_protocol::{Claim, Evidence, Fingerprint, GroupName, NodeName};
use nodeproof_providers::{Caller, Provider};
use nodeproof_system::{Clock, Error};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::program::Program;
use crate::audit::AuditWriter;

/// A machine counts as removed only this long after the files were read, because a file that is
/// being written may briefly lack machines.
const REMOVAL_DELAY: Duration = Duration::from_secs(10);

/// A join whose lookup ran just before the inventory changed finishes within this time.
const LONGEST_JOIN: Duration = Duration::from_secs(90);

pub struct Inventory {
    audit_writer: Arc<AuditWriter>,
    ledger: Arc<dyn Ledger>,
    loaded: Mutex<Loaded>,
    program: Option<Program>,
    clock: Clock,
}

struct Loaded {
    source: Source,
    /// These machines come from the last files that were valid.
    machines: Machines,
    /// This is `None` from each change of `machines` until the ledger has been read again.
    renames: Option<Arc<Renames>>,
    /// `changed_at` is when the last valid files replaced the previous ones, and `read_at` is when
    /// they were read.
    changed_at: Timestamp,
    read_at: Instant,
    listings: FirstSeenTimes,
    /// This records when each machine was removed from the inventory, since this process started.
    left_at: HashMap<NodeName, Timestamp>,
    verdicts: Verdicts,
    /// Says why the latest files are not in force.
    rejection: Option<String>,
    /// Says why the latest run of the program is not in force.
    program_failure: Option<String>,
    /// The ledger had no record of these machines when it was last read.
    unrecorded: Vec<Listed>,
}

/// What the status of the custom resources needs to know of the inventory.
pub struct Entries {
    pub groups: Vec<(NodeName, GroupName)>,
    pub verdicts: Verdicts,
}

impl Inventory {
    pub async fn open(
        config: &Config,
        audit_writer: Arc<AuditWriter>,
        ledger: Arc<dyn Ledger>,
        clock: Clock,
    ) -> Result<Self, Error> {
        let program = Program::open(config).await?;
        let (source, machines) =
            Source::open(config.paths.inventory.as_deref(), &Rules::new(config))?;
        let mut loaded = Loaded {
            changed_at: source.files.changed_at().unwrap_or(clock.now()),
            source,
            machines: Machines::default(),
            renames: None,
            left_at: HashMap::new(),
            verdicts: Verdicts::new(),
            rejection: None,
            program_failure: None,
            unrecorded: Vec::new(),
            read_at: Instant::now(),
            listings: FirstSeenTimes::open(config.paths.state.join("listed.json")),
        };
        loaded.take(machines, &audit_writer, clock.now());
        Ok(Self { audit_writer, ledger, loaded: loaded.into(), program, clock })
    }

    /// Checks the files against a config that is not in force yet.
    pub async fn reread(&self, rules: Rules) -> Result<Reread, Error> {
        let read = self.loaded.lock().await.source.reread(rules.clone()).await;
        let (Err(Error::Usage(_)), Some(program)) = (&read, &self.program) else { return read };
        program.replace(rules.clone()).await?;
        self.loaded.lock().await.source.reread(rules).await
    }

    pub async fn adopt(&self, reread: Reread) {
        let mut loaded = self.loaded.lock().await;
        let mut machines = loaded.source.adopt(reread);
        let verdicts = std::mem::take(&mut machines.verdicts);
        if machines == loaded.machines {
            if machines.problems().len() == 0 {
                self.audit_writer.metrics.inventory_loaded(machines.len());
            }
        } else {
            let event = self.replace(&mut loaded, machines);
            self.audit_writer.note(event).await;
        }
        (loaded.verdicts, loaded.rejection) = (verdicts, None);
    }

    pub async fn entries(&self) -> Entries {
        let Loaded { machines, verdicts, .. } = &*self.loaded.lock().await;
        let groups = machines
            .addresses()
            .filter_map(|(name, _)| Some((name.clone(), machines.group_of(name)?.clone())));
        Entries { groups: groups.collect(), verdicts: verdicts.clone() }
    }

    /// Returns why the latest files are not in force, and the first `most` machines that have no record.
    pub async fn report(&self, most: usize) -> (Option<String>, Vec<Listed>) {
        let Loaded { rejection, program_failure, unrecorded, .. } = &*self.loaded.lock().await;
        (
            program_failure.clone().or(rejection.clone()),
            unrecorded.iter().take(most).cloned().collect(),
        )
    }

    pub async fn hash(&self) -> Fingerprint {
        self.loaded.lock().await.source.files.hash()
    }

    /// Runs the inventory's program again and again, if there is one.
    pub async fn follow_program(&self) {
        let (Some(program), mut lacking) = (&self.program, Vec::new()) else { return };
        loop {
            program.rest(!lacking.is_empty()).await;
            let (rules, listed) = {
                let Loaded { source, machines, .. } = &*self.loaded.lock().await;
                (source.rules(), machines.addresses().map(|(name, _)| name.clone()).collect())
            };
            let failure = program
                .update(rules, listed, &mut lacking)
                .await
                .err()
                .map(|error| error.to_string());
            let mut loaded = self.refreshed().await;
            match (failure.clone(), std::mem::replace(&mut loaded.program_failure, failure)) {
                (Some(detail), before) if before.as_ref() != Some(&detail) => {
                    tracing::error!("keeping the last good inventory: {detail}");
                    self.audit_writer.metrics.inventory_rejected();
                    self.audit_writer.note(Event::InventoryRejected { detail }).await;
                }
                (None, Some(_)) if loaded.machines.problems().len() == 0 => {
                    self.audit_writer.metrics.inventory_loaded(loaded.machines.len())
                }
                _ => {}
            }
        }
    }

    /// Returns the entry that has this address.
    pub async fn entry_at(&self, address: IpAddr) -> Option<NodeName> {
        self.loaded.lock().await.machines.at(address).cloned()
    }

    /// Loads the files if they have changed. Invalid files are reported once and change nothing.
    pub async fn refresh(&self) {
        drop(self.refreshed().await);
    }

    /// Takes in admin actions and joins, which can change the record that an entry belongs to.
    pub async fn follow(&self, listing: &Listing) {
        let mut loaded = self.loaded.lock().await;
        // After the files have changed, `records` may be too old, so the ledger is read again.
        if loaded.renames.is_some() {
            loaded.renames =
                Some(Renames::of_ledger(&loaded.machines, listing, self.clock.now()).into());
        } else {
            let _is_tried_again = self.renames(&mut loaded).await;
        }
        if let Some(renames) = &loaded.renames {
            loaded.unrecorded = renames.unrecorded(&loaded.machines, &listing.records);
        }
    }

    /// Returns the records under other names that may belong to this machine, which is joining for
    /// the first time.
    pub async fn resembling(&self, requested: &Requested) -> Result<Vec<Owner>, Refusal> {
        let Claim::Inventory { name } = requested.claim() else { return Ok(Vec::new()) };
        let (renames, now) =
            (self.renames(&mut *self.loaded.lock().await).await?, self.clock.now());
        if let Some(damage) = &renames.damaged_stray {
            return Err(damage.clone().into());
        }
        let orphans = renames.orphans_for(renames.listed_as(name));
        let alike = orphans.filter(|(_, record)| requested.resembles(record, now).is_some());
        let mut others = Vec::new();
        for instance in
            Vec::from_iter(alike.map(|(name, _)| Claim::Inventory { name: name.clone() }))
        {
            others.push(Owner { record: self.ledger.record(&instance).await?.value, instance });
        }
        Ok(others)
    }

    /// Returns whether the machine is in the inventory, or `None` if that is not certain. It is not
    /// certain if the files were read too recently, or if they are older than the record's last
    /// join or removal, since another replica may then have newer files.
    pub async fn is_reported(&self, name: &NodeName, record: &Record) -> Option<bool> {
        let loaded = self.loaded.lock().await;
        if loaded.machines.has(loaded.renames.as_ref()?.listed_as(name)) {
            let left_at = record.removal.map(|removal| removal.at).or(record.missing_since);
            return (Some(loaded.changed_at) > left_at).then_some(true);
        }
        let left_at = loaded.left_at.get(record.listed_as.as_ref().unwrap_or(name));
        let last_join = left_at.map(|at| *at + LONGEST_JOIN);
        let is_newer =
            last_join.max(Some(loaded.changed_at)) > Some(record.registration.as_ref()?.renewed_at);
        (is_newer && loaded.read_at.elapsed() >= REMOVAL_DELAY).then_some(false)
    }

    fn replace(&self, loaded: &mut Loaded, machines: Machines) -> Event {
        let (nodes, changes) = (machines.len(), machines.changes_since(&loaded.machines));
        // The file's own timestamp is not used, because a symlink may have been pointed at
        // an older file.
        loaded.changed_at = self.clock.now();
        loaded.take(machines, &self.audit_writer, self.clock.now());
        tracing::info!(nodes, "reloaded the inventory");
        Event::InventoryLoaded { nodes, changes }
    }

    async fn refreshed(&self) -> MutexGuard<'_, Loaded> {
        let asked_at = Instant::now();
        let mut loaded = self.loaded.lock().await;
        let event = match loaded.source.change(asked_at).await {
            None => return loaded,
            Some(Ok(machines)) => self.replace(&mut loaded, machines),
            Some(Err(error)) => {
                tracing::error!("keeping the last good inventory: {error}");
                self.audit_writer.metrics.inventory_rejected();
                loaded.rejection = Some(error.to_string());
                Event::InventoryRejected { detail: error.to_string() }
            }
        };
        self.audit_writer.note(event).await;
        loaded
    }

    async fn renames(&self, loaded: &mut Loaded) -> Result<Arc<Renames>, Refusal> {
        if let Some(renames) = &loaded.renames {
            return Ok(renames.clone());
        }
        let renames =
            Renames::of_ledger(&loaded.machines, &self.ledger.listing().await?, self.clock.now());
        Ok(loaded.renames.insert(renames.into()).clone())
    }
}

impl Loaded {
    fn take(&mut self, mut machines: Machines, audit_writer: &AuditWriter, now: Timestamp) {
        (self.verdicts, self.rejection) = (std::mem::take(&mut machines.verdicts), None);
        let gone = self.machines.addresses().filter(|(name, _)| !machines.has(name));
        self.left_at.extend(gone.map(|(name, _)| (name.clone(), self.changed_at)));
        self.listings.follow(&machines, now);
        audit_writer.metrics.inventory_loaded(machines.len());
        for problem in machines.problems().take(PROBLEMS_SHOWN) {
            tracing::error!("a machine cannot join or renew: {problem}");
            audit_writer.metrics.inventory_rejected();
        }
        (self.machines, self.renames, self.read_at) = (machines, None, Instant::now());
    }
}

#[async_trait]
impl Provider for Inventory {
    async fn listed_name(
        &self,
        claim: &Claim,
        addresses: &[IpAddr],
    ) -> Result<Option<NodeName>, Refusal> {
        let Claim::Inventory { name } = claim else { return Ok(None) };
        let find = |loaded: &Loaded| {
            loaded.machines.find(name).or_else(|| loaded.machines.find_unnamed(addresses))
        };
        if let Some(program) = &self.program
            && find(&*self.refreshed().await).is_none()
        {
            program.ask().await;
        }
        let mut loaded = self.refreshed().await;
        let entry = find(&loaded);
        let renames = self.renames(&mut loaded).await?;
        // The cached match is checked against the ledger, because an admin action may just have
        // declared that this entry is a different machine.
        if let Some(Owner { instance, record }) =
            renames.matched(entry.as_ref().unwrap_or(renames.listed_as(name)))
        {
            let (fresh, now) = (self.ledger.record(&instance).await?.value, self.clock.now());
            if !fresh.has_restrictions()
                || fresh.reserved_address(now) != record.reserved_address(now)
            {
                loaded.renames = None;
            }
        }
        let Some(entry) = entry else { return Ok(None) };
        Ok(Some(self.renames(&mut loaded).await?.known_as(&entry).clone()))
    }

    async fn attest(
        &self,
        claimed: &Claimed,
        evidence: &Evidence,
        _: Timestamp,
        _: Caller,
    ) -> Result<Attestation, Refusal> {
        super::no_evidence(claimed, evidence)
    }

    async fn look_up(&self, claim: &Claim) -> Result<LookupResult, Refusal> {
        let Claim::Inventory { name } = claim else { return Ok(LookupResult::NotListed) };
        let mut loaded = self.refreshed().await;
        let renames = self.renames(&mut loaded).await?;
        let (machines, entry) = (&loaded.machines, renames.listed_as(name));
        match (machines.describe(entry, claim), machines.problem_of(entry)) {
            (Some(machine), _) => Ok(LookupResult::Found(
                Instance { started: loaded.listings.since(entry), ..machine }.into(),
            )),
            (None, Some(problem)) => {
                Err(Refusal::Missing(format!("entry that can be used: {problem}")))
            }
            (None, None) if machines.has(entry) => Err(Refusal::Missing("address".into())),
            (None, None) => Ok(LookupResult::NotListed),
        }
    }

    async fn check(&self) -> Result<String, String> {
        Ok(format!("{} machines", self.loaded.lock().await.machines.len()))
    }
}
