//! Records when each machine first appeared in the inventory at its current addresses. The
//! machine's join window opens at that time.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use jiff::Timestamp;
use nodeproof_protocol::NodeName;
use nodeproof_system::state_file;
use serde::{Deserialize, Serialize};

use crate::Machines;

pub struct FirstSeenTimes {
    file: PathBuf,
    all: BTreeMap<NodeName, FirstSeen>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct FirstSeen {
    addresses: Vec<IpAddr>,
    since: Timestamp,
}

impl FirstSeenTimes {
    pub fn open(file: PathBuf) -> Self {
        Self { all: state_file::read(&file), file }
    }

    pub fn follow(&mut self, machines: &Machines, now: Timestamp) {
        let listing = |(name, addresses): (&NodeName, &[IpAddr])| {
            let known = self.all.get(name).filter(|known| known.addresses == addresses).cloned();
            (name.clone(), known.unwrap_or(FirstSeen { addresses: addresses.into(), since: now }))
        };
        let mut all: BTreeMap<_, _> = machines.addresses().map(listing).collect();
        // An entry that is temporarily unusable keeps its time, so that fixing the entry does not
        // reopen the join window.
        let unusable =
            self.all.iter().filter(|(name, _)| machines.has(name) && !all.contains_key(name));
        all.extend(Vec::from_iter(unusable.map(|(name, listing)| (name.clone(), listing.clone()))));
        if all != self.all {
            self.all = all;
            state_file::write(&self.file, &self.all);
        }
    }

    pub fn since(&self, name: &NodeName) -> Option<Timestamp> {
        self.all.get(name).map(|listing| listing.since)
    }
}
