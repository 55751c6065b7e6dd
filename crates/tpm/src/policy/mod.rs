//! Defines the boot policy, which says what a machine may have booted.
//!
//! A rule reads a PCR's events only if they replay to the PCR's value. It then checks every event,
//! because root can append events after the boot and can relabel any event. A PCR that no rule
//! reads never causes a refusal.

mod applications;
mod boot;
mod command_line;
mod learn;
mod secure_boot;
mod signed;

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;
use serde::{Deserialize, Deserializer, Serialize};

pub use self::boot::Boot;
use self::boot::{Measured, purpose};
pub use self::learn::Learned;
use self::secure_boot::SecureBoot;
use crate::SigningKey;
use crate::signing_key::MAX_KEYS;
use crate::{QUOTED_PCRS, Result, Sha256, ensure, error};

const FORMAT_VERSION: u32 = 1;
const APPLICATIONS: u8 = 4;
const FILES: u8 = 9;

/// A policy as the operator writes it. A key with no value is an error, so that a blank in a
/// template cannot silently drop a rule.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    /// All the values in one of these sets must match.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub pcrs: Option<Vec<BTreeMap<u8, Sha256>>>,
    pub secure_boot: bool,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub authorities: Option<BTreeSet<Sha256>>,
    /// One of these chains must match completely and in order.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub applications: Option<Vec<Vec<Sha256>>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub files: Option<BTreeSet<Sha256>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub command_line: Option<String>,
    pub grub_commands: BTreeSet<String>,
    pub grub_patterns: Vec<String>,
    /// The allowed digests in PCRs 8 and 12 that are not the hash of any text in the log.
    pub loader_events: BTreeSet<Sha256>,
    /// One of these keys must have signed the unified kernel image's PCR 11.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub signed_by: Option<Vec<SigningKey>>,
    /// The values of PCR 11, or the signed policy digests, of images that are no longer allowed.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub denied: BTreeSet<Sha256>,
}

/// Rules that have been validated together.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "Rules", into = "Rules")]
pub struct Policy {
    rules: Rules,
    command_line: Option<Regex>,
    grub_patterns: Vec<Regex>,
}

impl Policy {
    pub fn new(rules: Rules) -> Result<Self> {
        let Rules {
            version,
            pcrs,
            secure_boot,
            authorities,
            applications,
            files,
            command_line,
            ..
        } = &rules;
        ensure!(
            version.is_none_or(|version| version == FORMAT_VERSION),
            "this release reads version {FORMAT_VERSION} only"
        );
        let lists = [("authorities", authorities), ("files", files)];
        for (key, list) in lists {
            ensure!(
                list.as_ref().is_none_or(|list| !list.is_empty()),
                "{key} is empty. Give digests, or remove the key"
            );
        }
        if let Some(chains) = applications {
            ensure!(
                !chains.is_empty() && chains.iter().all(|chain| !chain.is_empty()),
                "applications, or a chain in it, is empty. Give digests, or remove the key"
            );
        }
        if let Some(sets) = pcrs {
            ensure!(
                !sets.is_empty() && sets.iter().all(|set| !set.is_empty()),
                "pcrs needs sets of values, none of them empty"
            );
            for index in sets.iter().flat_map(BTreeMap::keys) {
                ensure!(
                    QUOTED_PCRS.contains(index),
                    "PCR {index} is not quoted: IMA keeps extending PCR 10, and software can reset some above 15"
                );
            }
        }
        ensure!(
            authorities.is_none() || *secure_boot,
            "authorities means nothing without `secure_boot: true`"
        );
        if let Some(keys) = &rules.signed_by {
            ensure!((1..=MAX_KEYS).contains(&keys.len()), "signed_by takes 1 to {MAX_KEYS} keys");
            ensure!(
                authorities.is_some(),
                "signed_by needs `secure_boot: true` and authorities, since any loader can fill PCR 11"
            );
        }
        ensure!(rules.denied.is_empty() || rules.signed_by.is_some(), "denied needs signed_by");
        let for_the_loader = rules.grub_commands.len()
            + rules.grub_patterns.len()
            + if rules.signed_by.is_some() { 0 } else { rules.loader_events.len() };
        ensure!(
            command_line.is_some() || for_the_loader == 0,
            "grub_commands, grub_patterns and loader_events need command_line"
        );
        ensure!(
            *secure_boot
                || pcrs.is_some()
                || command_line.is_some()
                || applications.is_some()
                || lists.iter().any(|(_, list)| list.is_some()),
            "this policy has no rule, so it would pass every machine"
        );
        Ok(Self {
            command_line: command_line
                .as_deref()
                .map(|text| anchored_regex("command_line", text))
                .transpose()?,
            grub_patterns: rules
                .grub_patterns
                .iter()
                .map(|text| anchored_regex("grub_patterns", text))
                .collect::<Result<_>>()?,
            rules,
        })
    }

    /// Checks a boot. The rules about events run before the raw PCR values, because their errors
    /// can name the event that differs.
    pub fn check(&self, boot: &Boot) -> Result<()> {
        let rules = &self.rules;
        if rules.secure_boot {
            SecureBoot::read(boot)?.check(rules.authorities.as_ref())?;
        }
        if let Some(chains) = &rules.applications {
            applications::check(chains, &boot.images(APPLICATIONS)?)?;
        }
        if let Some(keys) = &rules.signed_by {
            signed::check(keys, rules, boot)?;
        }
        let lines = match &self.command_line {
            Some(pattern) => self.check_command_line(pattern, boot)?,
            None => Vec::new(),
        };
        if let Some(allowed) = &rules.files {
            let as_the_kernel_measures = command_line::digests_in_pcr_9(&lines);
            let is_unknown = |file: &&Measured| {
                !allowed.contains(&file.digest) && !as_the_kernel_measures.contains(&file.digest)
            };
            if let Some(file) = boot.images(FILES)?.iter().find(is_unknown) {
                let cause = if file.is_labelled_as_command_line() {
                    "the command line changed: "
                } else {
                    ""
                };
                return Err(error!("{cause}{} is not among the policy's files", file.named()));
            }
        }
        rules.pcrs.as_ref().map_or(Ok(()), |sets| check_values(sets, boot))
    }
}

fn check_values(sets: &[BTreeMap<u8, Sha256>], boot: &Boot) -> Result<()> {
    let differing = |set: &BTreeMap<u8, Sha256>| {
        set.iter()
            .filter(|(index, value)| !boot.has_value(**index, **value))
            .map(|(index, _)| *index)
            .collect::<Vec<_>>()
    };
    let nearest = sets.iter().map(differing).min_by_key(Vec::len).unwrap_or_default();
    let describe =
        |&index: &u8| Ok(format!("PCR {index} ({}) is {}", purpose(index), boot.value(index)?));
    let found = nearest.iter().map(describe).collect::<Result<Vec<_>>>()?;
    ensure!(
        found.is_empty(),
        "no set of the policy's pcrs matches; compared with the closest set, {}",
        found.join(", and ")
    );
    Ok(())
}

fn anchored_regex(key: &str, pattern: &str) -> Result<Regex> {
    // The pattern is first compiled alone, because `a)|(b` is valid only inside the anchoring
    // group, and would escape the anchors.
    let regex = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
    regex.map_err(|cause| error!("in {key}, {pattern:?} is not a regular expression: {cause}"))
}

impl TryFrom<Rules> for Policy {
    type Error = crate::Error;

    fn try_from(rules: Rules) -> Result<Self> {
        Self::new(rules)
    }
}

impl From<Policy> for Rules {
    fn from(policy: Policy) -> Self {
        policy.rules
    }
}

fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> std::result::Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}
