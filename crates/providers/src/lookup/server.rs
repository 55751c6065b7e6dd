//! Converts a cloud's description of a server into the facts that the `decision` crate evaluates.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use nodeproof_decision::{Instance, LookupResult, State};
use nodeproof_protocol::{Claim, CloudInstance, DnsName};

/// The facts that every cloud has.
pub mod fact {
    pub use nodeproof_decision::Instance;

    /// This fact is the name of the config entry whose credentials found the instance.
    pub const CLOUD: &str = "cloud";
    pub const NETWORK: &str = "network";
    pub const ZONE: &str = Instance::ZONE;
    pub const TYPE: &str = Instance::TYPE;
    /// A node can be named after one of these facts. The cloud controller manager expects the
    /// first.
    pub const NAMES: [&str; 3] = [Instance::NAME, "instance_id", "address"];
    /// Each word of a `Shape::Words` fact is stored as a fact with this value.
    pub const SET: &str = "set";

    /// Returns the fact name for one key or word of a fact that has several.
    pub fn member_name(fact: &str, key: &str) -> String {
        format!("{fact}:{key}")
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Server {
    /// The ID comes from the cloud's reply, never from the claim.
    pub id: CloudInstance,
    pub state: String,
    pub is_running: bool,
    pub is_deleted: bool,
    pub started: Option<Timestamp>,
    /// This is the time of the first start, on clouds where `started` is that of the latest.
    pub launched: Option<Timestamp>,
    pub dns_names: Vec<String>,
    pub provider_id: String,
    pub private: Vec<IpAddr>,
    pub public: Vec<IpAddr>,
    pub facts: BTreeMap<String, String>,
    pub unknown_facts: BTreeMap<String, String>,
}

impl Server {
    /// `running` is the value of `state` that this cloud uses for a running server.
    pub fn new(
        id: CloudInstance,
        name: &str,
        provider_id: String,
        state: &str,
        running: &str,
    ) -> Self {
        let mut server = Self {
            state: state.into(),
            is_running: state == running,
            is_deleted: false,
            started: None,
            launched: None,
            dns_names: Vec::new(),
            provider_id,
            private: Vec::new(),
            public: Vec::new(),
            facts: [(fact::NAMES[1].into(), id.id().into())].into(),
            unknown_facts: BTreeMap::new(),
            id,
        };
        server.set(fact::NAMES[0], name);
        server
    }

    /// Sets a fact, unless the value is empty.
    pub fn set(&mut self, fact: &str, value: impl Into<String>) {
        self.facts.extend(Some((fact.into(), value.into())).filter(|(_, value)| !value.is_empty()));
    }

    pub fn set_pairs(&mut self, fact: &str, pairs: &BTreeMap<String, String>) {
        self.facts
            .extend(pairs.iter().map(|(key, value)| (fact::member_name(fact, key), value.clone())));
    }

    pub fn set_words(&mut self, fact: &str, words: &[String]) {
        words.iter().for_each(|word| self.set(&fact::member_name(fact, word), fact::SET));
    }

    /// Sets the server's network, and its own `addresses` in that network. If an address family has
    /// several addresses, none of them is used, because any could belong to a pod.
    pub fn set_network_addresses<'a>(
        &mut self,
        network: &str,
        addresses: impl IntoIterator<Item = &'a str>,
    ) {
        let (v4, v6): (Vec<_>, Vec<_>) = parse(addresses).partition(IpAddr::is_ipv4);
        self.private = [v4, v6].into_iter().filter(|family| family.len() == 1).flatten().collect();
        self.set(fact::NETWORK, network);
        self.set(fact::NAMES[2], self.private.first().map(IpAddr::to_string).unwrap_or_default());
    }

    /// Adds public addresses. They may appear in certificates, but never get a callback.
    pub fn add_public_addresses<'a>(&mut self, addresses: impl IntoIterator<Item = &'a str>) {
        self.public.extend(parse(addresses));
    }

    /// Adds a DNS name that the cloud controller manager puts among the Node's addresses.
    pub fn add_name(&mut self, name: &str) {
        self.dns_names.extend(name.parse::<DnsName>().map(|name| name.to_string()));
    }

    pub(super) fn is_in(&self, networks: &[String]) -> bool {
        self.facts.get(fact::NETWORK).is_some_and(|own| networks.contains(own))
    }

    pub fn lookup(mut self, cloud: &str) -> LookupResult {
        if self.is_deleted {
            return LookupResult::Terminated;
        }
        self.set(fact::CLOUD, cloud);
        LookupResult::Found(Box::new(Instance {
            id: Claim::Cloud { instance: self.id },
            state: if self.is_running { State::Running } else { State::Other(self.state) },
            started: self.started,
            launched: self.launched,
            other_addresses: self
                .public
                .into_iter()
                .filter(|address| !self.private.contains(address))
                .collect(),
            primary_addresses: self.private,
            dns_names: self.dns_names,
            provider_id: Some(self.provider_id),
            facts: self.facts,
            unknown_facts: self.unknown_facts,
        }))
    }
}

/// Parses addresses, ignoring the prefix length that some clouds append.
fn parse<'a>(addresses: impl IntoIterator<Item = &'a str>) -> impl Iterator<Item = IpAddr> {
    addresses.into_iter().filter_map(|text| text.split('/').next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_addresses_of_a_family_give_it_no_primary_one() {
        let primaries = |addresses: &[&str]| {
            let mut server = Server::new("a/1".parse().unwrap(), "n", "a://1".into(), "on", "on");
            server.set_network_addresses("net", addresses.iter().copied());
            server.private.iter().map(IpAddr::to_string).collect::<Vec<_>>()
        };
        assert_eq!(primaries(&["fd00::1/64", "", "198.18.0.1/22"]), ["198.18.0.1", "fd00::1"]);
        assert_eq!(primaries(&["198.18.0.1", "198.18.0.2", "fd00::1"]), ["fd00::1"]);
    }
}
