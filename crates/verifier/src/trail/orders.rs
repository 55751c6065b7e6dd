//! The log as a second memory of revocations, which an older copy of the ledger would lift.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use nodeproof_audit::{Cursor, Folder, Record, Role, Sieve, Sources, Store};
use nodeproof_protocol::Claim;

use super::blocking;
use crate::Error;
use crate::config::Config;
use crate::ledger::Ledger;

/// Fails while the ledger lacks a revocation that the log has. Only for the embedded ledger: with
/// replicas, the order that lifted it may be in another's log.
pub async fn check_revocations(config: &Config, ledger: &dyn Ledger) -> Result<(), Error> {
    if config.has_ledger_in_cluster() || !config.paths.audit.is_dir() {
        return Ok(());
    }
    let (folder, mut lost) = (config.paths.audit.clone(), Vec::new());
    for instance in blocking(move || standing_revocations(&folder)).await? {
        if ledger.record(&instance).await?.value.revocation.is_none() {
            lost.push(instance.to_string());
        }
    }
    if lost.is_empty() {
        return Ok(());
    }
    let problem = format!(
        "it is older than the audit log, in which these are revoked: {}. For each, run \
         `nodeproof nodes revoke` again, or `nodeproof nodes reinstate`",
        lost.join(", ")
    );
    Err(Error::file(&config.paths.ledger, problem))
}

/// No signature is checked: a forged line can only raise a false alarm.
fn standing_revocations(folder: &Path) -> Result<BTreeSet<Claim>, Error> {
    let by_commands = Sources::folder(folder)
        .chains()?
        .into_iter()
        .filter(|(chain, _)| Role::Admin.writes(chain))
        .flat_map(|(_, files)| files)
        .map(|file| Arc::new(Folder::at(&folder.join(file.listed.name))) as Arc<dyn Store>);
    let (sieve, mut revoked) = (Sieve::of_events(&["operator", "ledger_created"]), BTreeSet::new());
    Sources(by_commands.collect()).read(&mut Cursor::default(), &sieve, &|_| {}, |line| {
        let Record { event, action, instance, .. } = Record::parse(line).unwrap_or_default();
        match (event.as_str(), action.as_str(), instance.and_then(|text| text.parse().ok())) {
            ("ledger_created", ..) => revoked.clear(),
            (_, "revoke" | "revoke_and_evict", Some(instance)) => drop(revoked.insert(instance)),
            (_, "reinstate", Some(instance)) => drop(revoked.remove(&instance)),
            _ => {}
        }
        ControlFlow::Continue(())
    })?;
    Ok(revoked)
}
