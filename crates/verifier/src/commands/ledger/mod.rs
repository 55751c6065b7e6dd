//! `ledger` creates a ledger, or moves an embedded ledger into the cluster.

mod backup;

use std::fs::File;
use std::path::Path;

use nodeproof_audit::{Event, Role};
use nodeproof_decision::Record;
use nodeproof_kubernetes::Cluster;
use serde_json::json;

use crate::commands::config;

pub use self::backup::{backup, restore};
use super::Report;
use nodeproof_config::{Config, Paths};
use nodeproof_ledger::Ledger;
use nodeproof_ledger::cluster::{Contents, InCluster};
use nodeproof_server::audit::Admin;
use nodeproof_server::enforcement;
use nodeproof_system::Error;

pub async fn create(path: &Path) -> Result<Report, Error> {
    let config = config::alone(path)?;
    let paths = &config.paths;
    let Some((in_cluster, cluster)) = in_cluster(&config).await? else {
        let admin = Admin { config: &config, cluster: None, ledger: None };
        let is_new = !paths.ledger.metadata().is_ok_and(|file| file.len() > 0);
        if is_new {
            admin.record(Event::LedgerCreated).await?;
        }
        nodeproof_ledger::create(paths)?;
        if is_new {
            admin.keep_head(&*nodeproof_ledger::open_embedded(paths)?).await?;
        }
        let path = paths.ledger.to_string_lossy();
        return Ok(Report::done(format!("The ledger is at {path}."), json!({ "ledger": path })));
    };
    if !in_cluster.is_sealed().await? {
        if paths.ledger.exists()
            && !contents(&*nodeproof_ledger::open_embedded(paths)?).await?.records.is_empty()
        {
            let problem = "its registrations and revocations would be lost. Run `nodeproof ledger migrate`, or move it away";
            return Err(Error::file(&paths.ledger, problem));
        }
        if in_cluster.contents().await? != Contents::default() {
            let problem = "the cluster holds part of a ledger; finish `nodeproof ledger migrate` where it began";
            return Err(Error::Usage(problem.into()));
        }
        let admin = Admin { config: &config, cluster: Some(&cluster), ledger: None };
        admin.record(Event::LedgerCreated).await?;
        in_cluster.seal().await?;
        admin.keep_head(&in_cluster).await?;
    }
    Ok(Report::done("The ledger is in the cluster.".into(), json!({ "ledger": "cluster" })))
}

/// No verifier uses the copy until it is complete, and an interrupted run can be repeated.
pub async fn migrate(path: &Path) -> Result<Report, Error> {
    let config = config::alone(path)?;
    let paths = &config.paths;
    let no_target = || {
        Error::file(path, "set `kubernetes.ledger: cluster` and apply `nodeproof manifests` first")
    };
    let (in_cluster, cluster) = in_cluster(&config).await?.ok_or_else(no_target)?;
    let retired = nodeproof_ledger::retired_path(paths);
    if !paths.ledger.exists() && retired.exists() && in_cluster.is_sealed().await? {
        return Ok(Report::done(
            "The ledger is in the cluster already.".into(),
            json!({ "ledger": "cluster" }),
        ));
    }
    let _no_verifier = lock_out_verifier(paths)?;
    let admin = Admin { config: &config, cluster: Some(&cluster), ledger: None };
    let embedded = nodeproof_ledger::open_embedded(paths)?;
    let whole = contents(&*embedded).await?;
    if !in_cluster.is_sealed().await? {
        in_cluster.fill(&whole).await?;
        in_cluster.fill_checkpoints(embedded.checkpoints().await?).await?;
    }
    if in_cluster.contents().await? != whole {
        return Err(Error::Failed(
            "the cluster has another ledger, which may be in use; nothing was moved".into(),
        ));
    }
    let records = whole.records.len();
    admin.record(|by| Event::Migrated { by, records }).await?;
    let _no_command = Role::Admin.lock(&paths.audit)?;
    if contents(&*embedded).await? != whole {
        return Err(Error::Temporary("the ledger changed meanwhile; run this again".into()));
    }
    in_cluster.seal().await?;
    // The old ledger is renamed so that a verifier with the old config does not start.
    drop(embedded);
    std::fs::rename(&paths.ledger, &retired).map_err(|cause| Error::file(&paths.ledger, cause))?;
    let text = format!(
        "Moved {records} records into the cluster. The old ledger is kept as {}.",
        retired.display()
    );
    Ok(Report::done(text, json!({ "ledger": "cluster", "records": records })))
}

/// Takes the lock on the verifier's audit chain, which a verifier holds for as long as it runs.
fn lock_out_verifier(paths: &Paths) -> Result<File, Error> {
    Role::Verifier.lock(&paths.audit).map_err(|error| match error {
        nodeproof_audit::Error::InUse { .. } => {
            Error::Usage("the verifier is running; stop it first".into())
        }
        error => error.into(),
    })
}

async fn in_cluster(config: &Config) -> Result<Option<(InCluster, Cluster)>, Error> {
    let cluster =
        if config.has_ledger_in_cluster() { enforcement::connect(config).await? } else { None };
    Ok(cluster.map(|cluster| (InCluster::new(&cluster, &config.policy.cluster), cluster)))
}

async fn contents(ledger: &dyn Ledger) -> Result<Contents, Error> {
    let mut contents = Contents::default();
    let listing = ledger.listing().await?;
    if let Some(damage) = listing.unreadable.first() {
        return Err(Error::Failed(damage.to_string()));
    }
    for (instance, record) in listing.records {
        if let Some(name) = record.name() {
            contents
                .names
                .extend(ledger.owner(name).await?.value.map(|owner| (name.clone(), owner)));
        }
        contents.tpms.extend(record.tpm().map(|tpm| (tpm.endorsement_key.hex(), instance.clone())));
        contents.records.extend((record != Record::default()).then_some((instance, record)));
    }
    Ok(contents)
}
