//! Resolves the names that an operator typed to instances.

use std::collections::BTreeSet;

use jiff::Timestamp;
use nodeproof_config::Config;
use nodeproof_decision::Record;
use nodeproof_inventory::Renames;
use nodeproof_ledger::Listing;
use nodeproof_protocol::{Claim, NodeName, printable};
use nodeproof_providers::kops::KopsEvidence;
use nodeproof_system::Error;

use super::Context;
use crate::cli::AdminArgs;

/// Returns each selected instance once. If any cannot be found, the command fails before it changes
/// anything.
pub async fn instances(admin_args: &AdminArgs, site: &Context) -> Result<Vec<Claim>, Error> {
    let mut found = BTreeSet::new();
    for typed in &admin_args.nodes {
        let claim = instance(typed, site).await?;
        // A single argument in the full form may name a machine that is not in the inventory. Among
        // several arguments, such a name is treated as a typo.
        if let (Claim::Inventory { name }, 2..) = (&claim, admin_args.nodes.len())
            && typed.contains('/')
            && site.ledger.record(&claim).await?.value.is_blank()
        {
            instance(name.as_str(), site).await?;
        }
        found.insert(claim);
    }
    if let Some(group) = &admin_args.group {
        // Inventory machines that are not registered yet are included, because they could otherwise
        // join the group a moment later.
        let (machines, records) = (site.inventory()?, site.ledger.records().await?);
        let renames = Renames::new(machines, &records, Timestamp::now());
        found.extend(
            machines
                .in_group(group)
                .map(|name| Claim::Inventory { name: renames.known_as(name).clone() }),
        );
        let unrecorded =
            site.unrecorded(&records).await?.into_iter().filter(|listed| listed.group == *group);
        found.extend(unrecorded.map(|listed| Claim::Inventory { name: listed.name }));
    }
    if admin_args.nodes.is_empty() {
        let is_meant = |record: &Record| match &admin_args.group {
            Some(group) => record
                .registration
                .as_ref()
                .is_some_and(|registration| registration.group == *group),
            None => record.missing_since.is_some(),
        };
        let records = site.ledger.records().await?.into_iter();
        found.extend(records.filter(|(_, record)| is_meant(record)).map(|(instance, _)| instance));
    }
    if found.is_empty() {
        let what = admin_args
            .group
            .as_ref()
            .map_or("no removal is held".into(), |group| format!("no machine is in group {group}"));
        return Err(Error::Failed(format!("{what}; see `nodeproof nodes list`")));
    }
    Ok(found.into_iter().collect())
}

pub async fn instance(typed: &str, site: &Context) -> Result<Claim, Error> {
    let Context { config, ledger, .. } = site;
    // kubectl prints names with this prefix.
    let typed = typed.strip_prefix("node/").unwrap_or(typed);
    let usage = |invalid: nodeproof_protocol::Invalid| Error::Usage(invalid.to_string());
    if typed.contains('/') {
        // The full form can also name a machine that no provider reports yet, to revoke it in
        // advance.
        let claim = typed.parse().map_err(usage)?;
        if ledger.record(&claim).await?.value == Default::default() {
            check_possible(&claim, config)?;
        }
        return known_as(claim, site).await;
    }

    let name: NodeName = typed.parse().map_err(usage)?;
    let Listing { mut records, unreadable } = ledger.listing().await?;
    records.retain(|(claim, record)| {
        claim.id() == name.as_str()
            || record.registration.as_ref().is_some_and(|registration| registration.name == name)
    });
    let mut found: Vec<_> = records.into_iter().map(|(claim, _)| claim).collect();
    if found.is_empty() {
        // A machine may own the name without a registration, for example after `forget`.
        found.extend(ledger.owner(&name).await?.value);
    }
    if found.is_empty() {
        found = not_joined(&name, site)?;
    }
    if let (true, Ok(cluster)) = (found.is_empty(), site.cluster("")) {
        // The name may be that of an unadopted Node, of which nothing else is known.
        found.extend(cluster.node(&name).await?.map(|_| Claim::Inventory { name }));
    }
    match &found[..] {
        [only] => known_as(only.clone(), site).await,
        [] if !unreadable.is_empty() => Err(Error::Failed(format!(
            "no machine is called {}, unless in a record that cannot be read: {}",
            printable(typed),
            unreadable[0]
        ))),
        [] => Err(Error::Failed(format!(
            "no machine is called {}; see `nodeproof nodes list`. For one that has not \
             joined, write its instance in full, as the agent's refusal or the audit log has it",
            printable(typed)
        ))),
        several => {
            let forms: Vec<_> = several.iter().map(Claim::to_string).collect();
            Err(Error::Usage(format!("{typed} could be {}; give one of those", forms.join(" or "))))
        }
    }
}

/// Maps a renamed inventory entry to the record that is stored under its earlier name.
async fn known_as(claim: Claim, site: &Context) -> Result<Claim, Error> {
    let Claim::Inventory { name } = &claim else { return Ok(claim) };
    if site.ledger.record(&claim).await?.value.has_restrictions() {
        return Ok(claim);
    }
    let Ok(machines) = site.inventory() else { return Ok(claim) };
    let renames = Renames::new(machines, &site.ledger.records().await?, Timestamp::now());
    Ok(Claim::Inventory { name: renames.known_as(name).clone() })
}

fn not_joined(name: &NodeName, site: &Context) -> Result<Vec<Claim>, Error> {
    let config = &site.config;
    let on_aws = config.aws.iter().filter_map(|scope| Some(scope.instance(name.as_str())?.into()));
    let mut found: Vec<_> = on_aws.collect();
    found.extend(site.inventory()?.find(name).map(|name| Claim::Inventory { name }));
    Ok(found)
}

/// Rejects an instance that cannot exist under this config, because an admin action on it would
/// appear to have worked.
fn check_possible(claim: &Claim, config: &Config) -> Result<(), Error> {
    let hint = "check the spelling against its provider's page in the docs";
    config
        .policy
        .check_scope(claim)
        .map_err(|refusal| Error::Failed(format!("{refusal}; {hint}")))?;
    match claim {
        Claim::Cloud { instance }
            if ![KopsEvidence::HOSTS, "aws"].contains(&instance.cloud())
                && !config.clouds.iter().any(|cloud| cloud.covers_instance(instance)) =>
        {
            Err(Error::Failed(format!("no instance in the config's clouds can be {claim}; {hint}")))
        }
        _ => Ok(()),
    }
}
