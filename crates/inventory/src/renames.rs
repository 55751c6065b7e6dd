//! Matches inventory entries to the ledger records that their machines have under an earlier name.
//!
//! The result depends only on the inventory and the ledger, so every replica and command agrees.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use nodeproof_decision::{Owner, Record};
use nodeproof_kubernetes::replicas::Listed;
use nodeproof_ledger::Listing;
use nodeproof_protocol::{Claim, NodeName};

use crate::Machines;

/// Finds a record's inventory entry, given the record and its name in the ledger.
type Matcher<'a> = &'a dyn Fn(&NodeName, &Record) -> Option<NodeName>;

#[derive(Default)]
pub struct Renames {
    /// This maps an entry's name to the machine's name in the ledger.
    known_as: HashMap<NodeName, NodeName>,
    /// This maps a name in the ledger to the entry's name.
    listed_as: HashMap<NodeName, NodeName>,
    /// These records have no inventory entry under their own name, or are revoked or removed.
    orphans: HashMap<NodeName, Record>,
    /// A damaged record that has no entry of its own name may belong to any renamed entry.
    pub damaged_stray: Option<nodeproof_ledger::Error>,
}

impl Renames {
    pub fn new(machines: &Machines, records: &[(Claim, Record)], now: Timestamp) -> Self {
        let binding =
            Vec::from_iter(records.iter().filter_map(|(instance, record)| match instance {
                Claim::Inventory { name } if record.has_restrictions() => Some((name, record)),
                _ => None,
            }));
        let has_own_record = HashSet::<_>::from_iter(binding.iter().map(|(name, _)| *name));
        let mut not_in_inventory =
            Vec::from_iter(binding.iter().filter(|(name, _)| !machines.has(name)));
        // If two records match one entry, a revoked or removed record wins.
        not_in_inventory.sort_by_key(|(name, record)| (!record.is_denied_by_operator(), *name));
        // The most reliable way to match comes first.
        let ways: [Matcher; 4] = [
            &|_, record| record.listed_as.clone().filter(|entry| machines.has(entry)),
            &|_, record| machines.with_tpm(record.identifiers()?.endorsement_key?).cloned(),
            &|_, record| machines.at(record.reserved_address(now)?).cloned(),
            &|name, _| machines.find(name),
        ];
        let mut renames = Self::default();
        for (way, (name, record)) in
            ways.iter().flat_map(|way| not_in_inventory.iter().map(move |one| (way, one)))
        {
            if let Some(entry) = way(name, record)
                && !has_own_record.contains(&entry)
                && !renames.known_as.contains_key(&entry)
                && !renames.listed_as.contains_key(*name)
            {
                renames.known_as.insert(entry.clone(), (*name).clone());
                renames.listed_as.insert((*name).clone(), entry);
            }
        }
        // An entry can be renamed while its old name goes to another machine.
        let is_under_another_name = |name: &NodeName, record: &Record| {
            let at_address = record.reserved_address(now).and_then(|at| machines.at(at));
            at_address.is_some_and(|entry| entry != name)
        };
        let orphans = binding.iter().filter(|(name, record)| {
            record.is_denied_by_operator()
                || !machines.has(name)
                || is_under_another_name(name, record)
        });
        Self {
            orphans: orphans.map(|(name, record)| ((*name).clone(), (*record).clone())).collect(),
            ..renames
        }
    }

    /// Also notes a damaged record, which first joins must then wait for.
    pub fn of_ledger(machines: &Machines, listing: &Listing, now: Timestamp) -> Self {
        let is_stray = |error: &&nodeproof_ledger::Error| match error {
            nodeproof_ledger::Error::DamagedObject {
                instance: Some(Claim::Inventory { name }),
                ..
            } => !machines.has(name),
            _ => false,
        };
        let damaged_stray = listing.unreadable.iter().find(is_stray).cloned();
        Self { damaged_stray, ..Self::new(machines, &listing.records, now) }
    }

    pub fn known_as<'a>(&'a self, entry: &'a NodeName) -> &'a NodeName {
        self.known_as.get(entry).unwrap_or(entry)
    }

    pub fn listed_as<'a>(&'a self, known: &'a NodeName) -> &'a NodeName {
        self.listed_as.get(known).unwrap_or(known)
    }

    /// Returns the entries that the ledger has no record of, by name.
    pub fn unrecorded(&self, machines: &Machines, records: &[(Claim, Record)]) -> Vec<Listed> {
        let kept = records.iter().filter(|(instance, record)| {
            matches!(instance, Claim::Inventory { .. }) && !record.is_blank()
        });
        let recorded = HashSet::<_>::from_iter(kept.map(|(instance, _)| instance.id()));
        let unrecorded = machines
            .addresses()
            .filter(|(name, _)| !recorded.contains(self.known_as(name).as_str()));
        let listed = |(name, _): (&NodeName, &[_])| {
            Some(Listed {
                name: name.clone(),
                group: machines.group_of(name)?.clone(),
                address: machines.place_of(name)?,
            })
        };
        let mut all = Vec::from_iter(unrecorded.filter_map(listed));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// Returns the record that an entry was matched to, as it was at the time of the match.
    pub fn matched(&self, entry: &NodeName) -> Option<Owner> {
        let name = self.known_as.get(entry)?;
        Some(Owner {
            instance: Claim::Inventory { name: name.clone() },
            record: self.orphans.get(name)?.clone(),
        })
    }

    /// Returns the records to compare with a machine that joins as `entry` for the first time. The
    /// machine must not match any of them.
    pub fn orphans_for(&self, entry: &NodeName) -> impl Iterator<Item = (&NodeName, &Record)> {
        self.orphans.iter().filter(move |(name, record)| {
            record.is_denied_by_operator()
                || self.listed_as.get(*name).is_none_or(|own| own == entry)
        })
    }

    /// Returns the earlier name and the entry's name of each machine that has not yet joined under
    /// the entry's name.
    pub fn unconfirmed(&self) -> Vec<(&NodeName, &NodeName)> {
        let is_new = |(name, entry): &(&NodeName, &NodeName)| {
            self.orphans[*name].listed_as.as_ref() != Some(entry)
        };
        let mut all = Vec::from_iter(self.listed_as.iter().filter(is_new));
        all.sort();
        all
    }
}
