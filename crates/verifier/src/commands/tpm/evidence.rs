//! Finds in the audit log what machines have shown.

use std::collections::{BTreeMap, HashMap};

use nodeproof_audit::query::Filter;
use nodeproof_audit::{Attachment, Event, Record};
use nodeproof_decision::Action;
use nodeproof_protocol::{Fingerprint, printable};
use nodeproof_system::Error;

use crate::cli;
use crate::commands::audit::Log;

/// One kind of record that a policy can be learned from.
pub struct Kind {
    pub events: &'static [&'static str],
    /// Whether the record supersedes the machine's earlier ones.
    pub counts: fn(&Record) -> bool,
    pub has_evidence: fn(&Record) -> bool,
    pub is_refused: fn(&Record) -> bool,
    /// These complete the errors, such as "no join of" and "with a TPM".
    pub lacking: [&'static str; 2],
}

pub async fn open(config: cli::ConfigSource) -> Result<Log, Error> {
    Log::open(cli::audit::Log { config, ..Default::default() }).await?.with_replicas().await
}

/// Reads the latest evidence of each selected machine. A group's machines that cannot be used are noted.
pub async fn of_good<T>(
    good: cli::tpm::Good,
    kind: &Kind,
    notes: &mut Vec<String>,
    read: impl Fn(&Log, &Record) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let cli::tpm::Good { nodes, group, config, refused } = good;
    if nodes.is_empty() && group.is_none() {
        return Ok(Vec::new());
    }
    let log = open(config).await?;
    let lacks = |whom: &str| {
        Error::Failed(format!(
            "the audit log has {} {} {}",
            kind.lacking[0],
            printable(whom),
            kind.lacking[1]
        ))
    };
    let usable = |node: &str, record: &Record| match record {
        _ if !(kind.has_evidence)(record) => Err(lacks(node)),
        _ if (kind.is_refused)(record) && !refused => Err(Error::Failed(format!(
            "a policy has refused {node}. If you know it to be good, add --refused"
        ))),
        _ => read(&log, record),
    };
    let mut found = Vec::new();
    for typed in &nodes {
        let (node, record) =
            latest(&log, kind, Some(typed))?.pop_first().ok_or_else(|| lacks(typed))?;
        found.push(usable(&node, &record)?);
    }
    if let Some(group) = &group {
        let before = found.len();
        for (node, record) in
            latest(&log, kind, None)?.iter().filter(|(_, record)| record.group() == Some(group))
        {
            found.extend(
                usable(node, record)
                    .inspect_err(|why| notes.push(format!("{node} is left out: {why}"))),
            );
        }
        if found.len() == before {
            return Err(notes
                .pop()
                .map_or_else(|| lacks(&format!("the group {group}")), Error::Failed));
        }
    }
    Ok(found)
}

/// Returns each machine's latest record of that kind. Unless one is named, machines that are revoked or gone are left out.
pub fn latest(
    log: &Log,
    kind: &Kind,
    node: Option<&str>,
) -> Result<BTreeMap<String, Record>, Error> {
    let events = kind
        .events
        .iter()
        .chain(&["operator", "collected", "listing_changed"])
        .map(ToString::to_string)
        .collect();
    let (mut latest, mut left) = (BTreeMap::new(), HashMap::new());
    log.each(
        &Filter { events, node: node.map(Filter::name), ..Filter::default() },
        |record, _| {
            let instance = record.instance().map(String::from);
            let has_left = match (&record.event, record.action()) {
                (Event::ListingChanged { action, .. }, _) => action == "removed",
                (Event::Collected { .. }, _)
                | (_, Some(Action::Revoke { .. } | Action::Remove | Action::Forget { .. })) => true,
                (_, Some(Action::Reinstate)) => false,
                _ if kind.events.contains(&record.name.as_str()) && (kind.counts)(&record) => {
                    latest.insert(printable(record.subject().unwrap_or_default()), record);
                    false
                }
                _ => return Ok(()),
            };
            left.insert(instance, has_left);
            Ok(())
        },
    )?;
    latest.retain(|_, record| node.is_some() || !left[&record.instance().map(String::from)]);
    Ok(latest)
}

pub fn attachment(log: &Log, kind: Attachment, hash: Fingerprint) -> Result<Vec<u8>, Error> {
    let missing = || {
        Error::Usage(format!(
            "{} is not on this host: run this on the control-plane host that recorded it. Otherwise it was removed or changed, or its machine was over the limit of 8 new files a day",
            kind.path(hash)
        ))
    };
    tokio::task::block_in_place(|| log.sources().attachment(kind, hash))?.ok_or_else(missing)
}
