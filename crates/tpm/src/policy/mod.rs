//! Defines the boot policy, which says what a machine may have booted.
//!
//! A rule reads a PCR's events only if they replay to the PCR's value. It then checks every event,
//! because root can append events after the boot and can relabel any event. A PCR that no rule
//! reads never causes a refusal.

mod applications;
mod command_line;
mod learn;
mod secure_boot;

use std::collections::{BTreeMap, BTreeSet};

use nodeproof_protocol::printable;
use regex_lite::Regex;
use serde::{Deserialize, Deserializer, Serialize};

pub use self::learn::Learned;
use self::secure_boot::SecureBoot;
use crate::eventlog::{Event, EventLog};
use crate::{Hash, QUOTED_PCRS, Quoted, Result, Sha256, ensure, error};

const FORMAT_VERSION: u32 = 1;
const APPLICATIONS: u8 = 4;
const FILES: u8 = 9;

/// The two values that the TCG allows for a separator.
const SEPARATORS: [&[u8]; 2] = [&[0; 4], &[0xff; 4]];
const BOOT_ACTIONS: [&[u8]; 2] = [
    b"Calling EFI Application from Boot Option",
    b"Returning from EFI Application from Boot Option",
];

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
}

/// Rules that have been validated together.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "Rules", into = "Rules")]
pub struct Policy {
    rules: Rules,
    command_line: Option<Regex>,
    grub_patterns: Vec<Regex>,
}

/// The SHA-256 bank of one machine, and the log that came with it.
pub struct Boot<'a> {
    pcrs: BTreeMap<u8, Sha256>,
    log: Result<EventLog<'a>>,
}

/// An event from a PCR whose replay matched the quoted value.
struct Measured<'a> {
    digest: Sha256,
    event: &'a Event<'a>,
}

impl<'a> Boot<'a> {
    pub fn quoted(quoted: &Quoted, log: &'a [u8]) -> Self {
        let values = quoted.pcrs().get(&Hash::Sha256).into_iter().flatten();
        Self::recorded(
            values
                .filter_map(|(index, value)| Some((*index, Sha256::from_slice(value)?)))
                .collect(),
            log,
        )
    }

    /// Builds a boot from PCR values that were quoted earlier.
    pub fn recorded(pcrs: BTreeMap<u8, Sha256>, log: &'a [u8]) -> Self {
        Self { pcrs, log: EventLog::parse(log) }
    }

    pub fn pcrs(&self) -> &BTreeMap<u8, Sha256> {
        &self.pcrs
    }

    fn value(&self, index: u8) -> Result<Sha256> {
        self.pcrs.get(&index).copied().ok_or_else(|| error!("SHA-256 PCR {index} was not quoted"))
    }

    /// Returns a PCR's events, after checking that they replay to its value. Rules must get events
    /// only through this method.
    fn measured(&self, index: u8) -> Result<Vec<Measured<'_>>> {
        let log = self
            .log
            .as_ref()
            .map_err(|problem| error!("PCR {index} cannot be checked: {problem}; the agent reads the log from securityfs, or --tpm-event-log"))?;
        log.check_explains(Hash::Sha256, index, &self.value(index)?.0)?;
        let measured = |event| {
            Some(Measured {
                digest: Sha256::from_slice(Event::digest(event, Hash::Sha256)?)?,
                event,
            })
        };
        Ok(log.extending(index).filter_map(measured).collect())
    }

    /// Returns the PCR's events, except those whose digest shows them to be a separator or an
    /// action of the boot manager.
    fn images(&self, index: u8) -> Result<Vec<Measured<'_>>> {
        let harmless: Vec<_> =
            SEPARATORS.iter().chain(&BOOT_ACTIONS).map(|data| Sha256::of(data)).collect();
        let mut images = self.measured(index)?;
        images.retain(|image| !harmless.contains(&image.digest));
        ensure!(!images.is_empty(), "nothing was measured into PCR {index} ({})", purpose(index));
        Ok(images)
    }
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
        let for_the_loader =
            rules.grub_commands.len() + rules.grub_patterns.len() + rules.loader_events.len();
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
        if let Some(allowed) = &rules.files {
            for file in boot.images(FILES)? {
                ensure!(
                    allowed.contains(&file.digest),
                    "{} is not among the policy's files",
                    file.named()
                );
            }
        }
        if let Some(pattern) = &self.command_line {
            self.check_command_line(pattern, boot)?;
        }
        rules.pcrs.as_ref().map_or(Ok(()), |sets| check_values(sets, boot))
    }
}

impl Measured<'_> {
    fn place(&self) -> String {
        format!("in PCR {}, event {}", self.event.pcr, self.event.number)
    }

    /// Describes the event for an error. It includes the log's text unless that may be a command
    /// line, which can contain a secret.
    fn named(&self) -> String {
        let hint = self.hint().map_or(String::new(), |hint| format!("\"{hint}\", "));
        format!("{} ({hint}{})", self.place(), self.digest)
    }

    fn hint(&self) -> Option<String> {
        let text = self
            .event
            .text()
            .filter(|text| self.event.pcr == 7 || !text.contains(char::is_whitespace))?;
        Some(printable(&text.chars().take(120).collect::<String>()))
    }

    fn is_digest_of(&self, data: &[u8]) -> bool {
        Sha256::of(data) == self.digest
    }

    fn is_separator(&self) -> bool {
        SEPARATORS.iter().any(|data| self.is_digest_of(data))
    }
}

fn check_values(sets: &[BTreeMap<u8, Sha256>], boot: &Boot) -> Result<()> {
    let differing = |set: &BTreeMap<u8, Sha256>| {
        set.iter()
            .filter(|(index, value)| boot.pcrs.get(index) != Some(value))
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

fn purpose(index: u8) -> &'static str {
    match index {
        0 => "the firmware",
        1 => "the firmware's settings",
        2 | 3 => "option ROMs",
        4 => "boot loaders and kernel",
        5 => "the partition table",
        7 => "Secure Boot",
        8 | 12 => "boot commands and the kernel command line",
        9 => "files that the loader read",
        11 => "the unified kernel image",
        14 => "shim's keys",
        _ => "the vendor's or the system's",
    }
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
