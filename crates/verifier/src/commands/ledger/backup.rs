//! `ledger backup` and `ledger restore`, for both the embedded ledger and the ledger in the
//! cluster.

use std::path::Path;
use std::sync::Arc;

use nodeproof_audit::{Checkpoint, Event, PublicKey, Role, SignedChain, Signer, Sources};
use nodeproof_config::{Config, Files};
use nodeproof_ledger::cluster::InCluster;
use nodeproof_ledger::file::{self, Snapshot};
use nodeproof_ledger::write::Records;
use nodeproof_ledger::{Ledger, Swap};
use nodeproof_protocol::printable;
use nodeproof_server::audit::Admin;
use nodeproof_server::deny_list::{DenyLists, Force};
use nodeproof_server::enforcement;
use nodeproof_server::restore::{Applied, History};
use nodeproof_system::{Clock, Error};
use serde_json::json;
use tokio::task::block_in_place;

use super::lock_out_verifier;
use crate::cli::{self, ConfigSource, ResourceFiles, Restore};
use crate::commands::audit::{Log, progress};
use crate::commands::{Report, config};

pub async fn backup(config: &Path, out: &Path) -> Result<Report, Error> {
    let config = config::alone(config)?;
    if out.exists() {
        return Err(Error::file(
            out,
            "this exists, and a backup overwrites nothing. Give --out a new file",
        ));
    }
    let cluster =
        if config.has_ledger_in_cluster() { enforcement::connect(&config).await? } else { None };
    let snapshot = Snapshot::of(&*nodeproof_ledger::open(&config, cluster.as_ref())?).await?;
    // The checkpoints of an incomplete backup would wrongly claim that it covers the whole audit
    // log.
    if let Some(damage) = snapshot.unreadable.first() {
        return Err(Error::Failed(format!("no backup was made: {damage}")));
    }
    let snapshot = Snapshot { cluster: Some(config.policy.cluster.to_string()), ..snapshot };
    snapshot.write(out).await?;
    let (records, path) = (snapshot.records.len(), out.to_string_lossy());
    let text = format!("Wrote {path}. Records: {records}.");
    Ok(Report::done(text, json!({ "backup": path, "records": records })))
}

/// Restores the ledger by adding to whatever is left of it, so it deletes nothing and can be run
/// again.
pub async fn restore(options: Restore) -> Result<Report, Error> {
    let config =
        config::with_resources(&options.config.path, Files::Skipped, &ResourceFiles::default())
            .await?;
    let (paths, name) = (&config.paths, &config.policy.cluster);
    let cluster =
        if config.has_ledger_in_cluster() { enforcement::connect(&config).await? } else { None };
    nodeproof_ledger::create_audit_directory(paths)?;
    let backup = match &options.from {
        Some(path) => Snapshot::read(path, &paths.audit).await?,
        None => Snapshot::default(),
    };
    if let Some(other) = backup.cluster.as_ref().filter(|other| *other != name.as_str()) {
        return Err(Error::Failed(format!(
            "nothing was restored: this is a backup of cluster {}, and the config is for {name}",
            printable(other)
        )));
    }

    let (mut is_whole, mut _no_verifier) = (true, None);
    let present: Option<Arc<dyn Ledger>> = match &cluster {
        Some(cluster) => {
            is_whole = InCluster::new(cluster, name).is_sealed().await?;
            Some(Arc::new(InCluster::new(cluster, name).under_construction()))
        }
        None if file::is_lost(&paths.ledger) => {
            nodeproof_ledger::check_not_migrated(paths)?;
            _no_verifier = Some(lock_out_verifier(paths)?);
            None
        }
        None => Some(nodeproof_ledger::open_embedded(paths)?),
    };
    let found = match &present {
        Some(ledger) => Snapshot::of(&**ledger).await?,
        None => Snapshot::default(),
    };
    // A lock with no record shows that records were deleted and the heads left behind.
    if let Some(ledger) = &present {
        is_whole &= ledger.locks().await?.values().all(|owner| found.records.contains_key(owner));
    }
    // Only a copy that lacks nothing makes the log up to its heads needless.
    let whole = [(&backup, true), (&found, is_whole)].into_iter();
    let whole = whole.filter(|(copy, is_whole)| *is_whole && copy.unreadable.is_empty());
    let applied = Vec::from_iter(whole.flat_map(|(copy, _)| &copy.checkpoints));
    let known = Vec::from_iter(backup.checkpoints.iter().chain(&found.checkpoints));
    let is_lost = present.is_none() || !is_whole;
    let history = read_history(&config, &options, &applied, &known, is_lost).await?;
    if !history.gaps.is_empty() && !options.incomplete {
        return Err(Error::Failed(format!(
            "nothing was restored, since admin actions and joins could be lost:\n  {}\nGive a newer backup with \
             --from, or more of the log with --log and --key. To go on without them, add --incomplete",
            history.gaps.join("\n  ")
        )));
    }

    let mut lines = Vec::new();
    let (ledger, changed) = match present {
        Some(ledger) => {
            let changed = history.write(&*ledger, &backup.records).await?;
            (ledger, changed)
        }
        None => {
            let records = history.applied_to([&backup.records, &Records::new()]);
            let rebuilt = Snapshot { records, cluster: None, ..backup };
            if let Some(kept) = rebuilt.replace(&paths.ledger).await? {
                lines.push(format!("The damaged ledger is kept as {}.", kept.display()));
            }
            (nodeproof_ledger::open_embedded(paths)?, rebuilt.records.len())
        }
    };
    drop_damaged_heads(&config, &*ledger).await?;
    // The deny list also has the revocations and removals that could not be written to the audit
    // log.
    let deny_lists = DenyLists::new(&config, cluster.as_ref(), Clock::System);
    deny_lists.sync(&*ledger, Force::Nothing).await?;
    let (admin, gaps) =
        (Admin { config: &config, cluster: cluster.as_ref(), ledger: None }, history.gaps);
    let event = |by| Event::LedgerRestored { by: Some(by), records: changed, gaps: gaps.clone() };
    let audit_id = admin.record(event).await?;
    admin.keep_head(&*ledger).await?;
    if let Some(cluster) = &cluster {
        InCluster::new(cluster, name).seal().await?;
    }

    let listing = ledger.listing().await?;
    let records = listing.records.len();
    lines.push(format!(
        "The ledger has {records} records, of which {changed} were restored (audit ID {audit_id})."
    ));
    lines.extend(gaps.iter().map(|gap| format!("It may lack admin actions and joins: {gap}.")));
    let json =
        json!({ "records": records, "restored": changed, "gaps": gaps, "audit_id": audit_id });
    let verdict = match listing.unreadable.first() {
        Some(nodeproof_ledger::Error::DamagedObject { object, .. }) => Err(Error::Failed(format!(
            "nothing is known of the damaged {object}. Give a backup that has it, or delete it as docs/recovery.md says"
        ))),
        Some(other) => Err(Error::Failed(other.to_string())),
        None => Ok(()),
    };
    Ok(Report { text: lines.join("\n"), json, verdict })
}

/// Reads the audit log for a restore. `applied` are the checkpoints up to which the log is not
/// needed. `known` are the checkpoints that show which chains exist.
async fn read_history(
    config: &Config,
    options: &Restore,
    applied: &[&Checkpoint],
    known: &[&Checkpoint],
    is_lost: bool,
) -> Result<History, Error> {
    let open = |places| {
        let config = ConfigSource::file(&options.config.path);
        Log::open(cli::audit::Log { config, places, keys: Vec::new() })
    };
    let mut sources = open(Vec::new()).await?.sources();
    if !options.logs.is_empty() {
        sources.0.extend(open(options.logs.clone()).await?.sources().0);
    }
    let own = Signer::public_path(&config.paths.audit_key);
    let mut keys = Vec::from_iter(known.iter().map(|head| head.key.clone()));
    for path in options.keys.iter().chain(own.exists().then_some(&own)) {
        keys.extend(PublicKey::read_all(path)?);
    }
    let bar = progress("reading", std::slice::from_ref(&sources))?;
    let (chains, mut history) =
        (block_in_place(|| sources.chains())?, History::new(config, Clock::System));
    let is_retired =
        |chain: &str| known.iter().any(|one| one.is_retired && one.head.chain == chain);
    for (name, files) in &chains {
        let Some(key) = keys.iter().find(|key| key.owns(name)) else {
            history.gaps.push(format!("no key that was given signs {name}"));
            continue;
        };
        let heads = applied.iter().filter(|one| one.head.chain == *name).map(|one| one.head.seq);
        let seq = if is_retired(name) { u64::MAX } else { heads.max().unwrap_or(0) };
        let (chain, applied) = (SignedChain { name, files, key }, Applied { seq, until: None });
        block_in_place(|| {
            history.read(&chain, Applied::default(), applied, &|bytes| bar.inc(bytes))
        })?;
    }
    for Checkpoint { head, replica, .. } in known {
        let gap =
            format!("the files {}.* of the audit log on host {replica} are missing", head.chain);
        if !chains.contains_key(&head.chain)
            && !is_retired(&head.chain)
            && !history.gaps.contains(&gap)
        {
            history.gaps.push(gap);
        }
    }
    if chains.is_empty() && known.is_empty() {
        history.gaps.push(format!("{} has no audit log", config.paths.audit.display()));
    } else if is_lost
        && !chains
            .keys()
            .chain(known.iter().map(|one| &one.head.chain))
            .any(|chain| Role::Admin.writes(chain))
    {
        // With the ledger gone, nothing else shows whether there ever was such a chain.
        history.gaps.push("the audit log has no admin.* files, which is right only if no `nodes` command ever changed the ledger".into());
    }
    Ok(history)
}

/// Deletes damaged checkpoints. The writer of each chain stores its checkpoint again.
async fn drop_damaged_heads(config: &Config, ledger: &dyn Ledger) -> Result<(), Error> {
    for chain in Sources::directory(&config.paths.audit).chains()?.into_keys() {
        if let Err(nodeproof_ledger::Error::DamagedObject { revision, .. }) =
            ledger.checkpoint(&chain).await
        {
            ledger.swap(vec![Swap::Checkpoint { chain, from: revision, to: None }]).await?;
        }
    }
    Ok(())
}
