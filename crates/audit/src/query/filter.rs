//! A [`Filter`] selects records. A record must match every field that is set.

use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use jiff::Timestamp;
use nodeproof_protocol::Invalid;

use super::Finding;
use crate::{Event, Prefilter, Record};

#[derive(Debug, Clone, Default)]
pub struct Filter {
    /// This matches an audit ID or a prefix of one.
    pub id: Option<String>,
    /// This matches a node's name. It also matches the last part of an instance, because an early
    /// refusal records no name.
    pub node: Option<String>,
    /// This matches a full instance name or its last part.
    pub instance: Option<String>,
    /// This matches the caller's address or any of the machine's addresses.
    pub address: Option<IpNet>,
    pub serial: Option<Serial>,
    /// This matches a reason code or a kind of finding.
    pub reason: Option<String>,
    /// This matches any part of an OS or Kubernetes user name.
    pub user: Option<String>,
    pub outcome: Option<Outcome>,
    pub events: Vec<String>,
    pub group: Option<String>,
    /// This matches a replica's name or a chain's name.
    pub replica: Option<String>,
    pub only_findings: bool,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Joined,
    Refused,
    Abandoned,
}

/// A certificate's serial or fingerprint, in lower-case hex without leading zeros.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Serial(String);

impl Filter {
    /// Converts a node or instance name that a user typed to the form that records use.
    pub fn name(typed: &str) -> String {
        typed.trim().trim_start_matches("system:node:").trim_start_matches("node/").to_lowercase()
    }

    pub fn prefilter(&self) -> Prefilter {
        let mut prefilter = Prefilter::of_events(self.outcome.map_or(&[], Outcome::events));
        if !self.events.is_empty() {
            prefilter.events.clone_from(&self.events);
        }
        (prefilter.since, prefilter.until) = (self.since, self.until);
        let one_address = self.address.filter(|net| net.prefix_len() == net.max_prefix_len());
        let texts = [
            self.id.clone(),
            self.node.clone(),
            self.instance.clone(),
            one_address.map(|net| net.addr().to_string()),
            self.serial.clone().map(|serial| serial.0),
            self.reason.clone().filter(|reason| Finding::named(reason).is_none()),
            self.user.clone(),
            self.group.clone(),
            self.replica.clone(),
        ];
        // Other characters may be escaped in the JSON, so a search of the raw line could miss them.
        let is_plain =
            |text: &String| text.bytes().all(|byte| matches!(byte, b'#'..=b'[' | b']'..=b'~'));
        texts
            .into_iter()
            .flatten()
            .filter(is_plain)
            .fold(prefilter, |prefilter, text| prefilter.containing(&text))
    }

    /// Returns whether the record matches. The record must already have passed [`Self::prefilter`],
    /// which alone checks the time range and `events`.
    pub fn matches(&self, record: &Record) -> bool {
        let is_instance = |typed: &str| {
            let summarised = match &record.event {
                Event::Summary { by_instance, .. } => {
                    Vec::from_iter(by_instance.keys().map(String::as_str))
                }
                _ => Vec::new(),
            };
            let mut named =
                record.instance().into_iter().chain(record.replaces()).chain(summarised);
            named.any(|own| own == typed || own.rsplit('/').next() == Some(typed))
        };
        let is_node = |name: &str| {
            record.subject() == Some(name)
                || matches!(&record.event, Event::InventoryLoaded { changes, .. } if changes.keys().any(|own| own.as_str() == name))
                || record.user().and_then(|user| user.strip_prefix("system:node:")) == Some(name)
                || is_instance(name)
        };
        let has_reason = |reason: &str| {
            record.reasons().contains_key(reason)
                || Finding::named(reason).is_some_and(|kind| Finding::of(record) == Some(kind))
        };
        self.id.as_ref().is_none_or(|id| record.id.starts_with(id))
            && self.node.as_deref().is_none_or(is_node)
            && self.instance.as_deref().is_none_or(is_instance)
            && self
                .address
                .is_none_or(|net| addresses(record).iter().any(|address| net.contains(address)))
            && self.serial.as_ref().is_none_or(|serial| serial.is_in(record))
            && self.reason.as_deref().is_none_or(has_reason)
            && self.user.as_ref().is_none_or(|user| {
                let in_kubernetes = record.operator().and_then(|by| by.kubernetes_user.as_deref());
                record.user().into_iter().chain(in_kubernetes).any(|own| own.contains(user))
            })
            && self.outcome.is_none_or(|outcome| outcome.events().contains(&record.name.as_str()))
            && (self.group.is_none() || self.group.as_deref() == record.group())
            && self
                .replica
                .as_ref()
                .is_none_or(|replica| [&record.replica, &record.chain].contains(&replica))
            && (!self.only_findings || Finding::of(record).is_some())
    }
}

fn addresses(record: &Record) -> Vec<IpAddr> {
    if let Event::Summary { by_source, .. } = &record.event {
        return by_source.keys().copied().collect();
    }
    let Some(attempt) = record.attempt() else { return Vec::new() };
    let of_machine =
        attempt.cloud.iter().flat_map(|cloud| cloud.addresses.iter().chain(&cloud.other_addresses));
    let of_call = [attempt.source].into_iter().chain(attempt.callback).map(|address| address.ip());
    of_call.chain(of_machine.copied()).collect()
}

impl Outcome {
    pub fn events(self) -> &'static [&'static str] {
        match self {
            Self::Joined => &["joined", "issued"],
            Self::Refused => &["refused", "denied", "summary"],
            Self::Abandoned => &["abandoned"],
        }
    }
}

impl FromStr for Outcome {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.to_lowercase().as_str() {
            "joined" | "issued" | "admitted" | "allowed" | "granted" | "success" | "yes" => {
                Ok(Self::Joined)
            }
            "refused" | "denied" | "failure" | "failed" | "no" => Ok(Self::Refused),
            "abandoned" => Ok(Self::Abandoned),
            _ => Err(Invalid::new("outcome", text, "write joined, refused or abandoned")),
        }
    }
}

impl Serial {
    fn is_in(&self, record: &Record) -> bool {
        let of_certificates =
            record.all_certificates().flat_map(|one| [one.serial.clone(), one.fingerprint.hex()]);
        let denied = match &record.event {
            Event::Denied { denied, .. } => denied.credential,
            _ => None,
        };
        let mut all = of_certificates.chain(denied.map(|hash| hash.hex()));
        all.any(|digits| digits.trim_start_matches('0') == self.0)
    }
}

/// Accepts the formats that openssl, Go and the API server's audit log print.
impl FromStr for Serial {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let lower = text.trim().to_lowercase();
        let value = lower.rsplit('=').next().unwrap_or_default();
        let digits =
            value.trim_start_matches("sha256:").trim_start_matches("0x").replace([':', ' '], "");
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Invalid::new(
                "serial",
                text,
                "write a serial or a SHA-256 fingerprint, in hex",
            ));
        }
        // Serials have 16 bytes (20 at most), which is 32 hex digits. So a longer number that has
        // only decimal digits is read as decimal.
        let decimal =
            digits.parse::<u128>().ok().filter(|_| digits.len() > 32 && !value.contains(':'));
        Ok(Self(
            decimal.map_or(digits.trim_start_matches('0').into(), |number| format!("{number:x}")),
        ))
    }
}
