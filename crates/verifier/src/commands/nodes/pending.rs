//! `nodes pending` and `nodes approve`: the TPMs of machines that are not in the inventory.

use std::collections::BTreeMap;
use std::io::Write;

use jiff::{SignedDuration, Timestamp};
use nodeproof_audit::{Event, PendingTpm};
use nodeproof_config::inventory::SCOPE;
use nodeproof_inventory::files::{self, Files};
use nodeproof_inventory::{Rules, format};
use nodeproof_protocol::printable;
use nodeproof_system::Error;
use serde::Serialize;
use serde_json::{Value, json};

use super::Context;
use crate::cli::{Approve, ConfigSource};
use crate::commands::audit::Log;
use crate::commands::{Report, table};

/// A machine that keeps asking is recorded twice in this time.
const WAITS: SignedDuration = SignedDuration::from_hours(24);

#[derive(Serialize)]
struct Pending {
    #[serde(flatten)]
    tpm: PendingTpm,
    time: Timestamp,
}

pub async fn list(source: &ConfigSource) -> Result<Report, Error> {
    let all = read(&Context::open(source).await?, source).await?;
    let row = |Pending { tpm, time }: &Pending| {
        [
            tpm.endorsement_key.to_string(),
            tpm.claimed.to_string(),
            tpm.source.ip().to_string(),
            format!("{time:.0}"),
            printable(tpm.maker.as_deref().unwrap_or("-")),
        ]
    };
    let rows = Vec::from_iter(
        [["ENDORSEMENT KEY", "CALLS ITSELF", "FROM", "ASKED", "MAKER, NOT VERIFIED"]
            .map(String::from)]
        .into_iter()
        .chain(all.iter().map(row)),
    );
    Ok(Report::done(
        if all.is_empty() { "No machine is pending.".into() } else { table(&rows) },
        json!(all),
    ))
}

pub async fn approve(options: Approve) -> Result<Report, Error> {
    let (site, key) = (Context::open(&options.config).await?, options.key);
    let mut offers = read(&site, &options.config).await?;
    offers.retain(|one| {
        one.tpm.endorsement_key == key
            && options.name.as_ref().is_none_or(|name| *name == one.tpm.claimed)
    });
    let tpm = match &offers[..] {
        [only] => &only.tpm,
        [first, ..]
            if options.name.is_some()
                && (options.address.is_some() || options.subnet.is_some()) =>
        {
            &first.tpm
        }
        [] => {
            return Err(Error::Usage(
                "no pending machine has this key and name; see `nodeproof nodes pending`".into(),
            ));
        }
        _ => {
            return Err(Error::Usage(
                "this key was offered more than once; give --name, and --address or --subnet"
                    .into(),
            ));
        }
    };
    let groups = site.config.policy.groups.iter().filter(|group| {
        group.scope == SCOPE && options.group.as_ref().is_none_or(|name| *name == group.name)
    });
    let [group] = Vec::from_iter(groups)[..] else {
        return Err(Error::Usage(
            "give --group the name of a group that uses the inventory".into(),
        ));
    };
    let (machines, address) = (site.inventory()?, options.address.unwrap_or(tpm.source.ip()));
    if let Some(entry) = machines.at(address).filter(|_| options.subnet.is_none()) {
        return Err(Error::Usage(format!(
            "{entry} has the address {address}; give --address or --subnet"
        )));
    }
    let (kind, place) = options
        .subnet
        .map_or(("address", address.to_string()), |subnet| ("subnet", subnet.to_string()));
    let spec = json!({ kind: place, "group": group.name, "endorsement_key": key });
    let mut entry = spec.clone();
    entry["name"] = json!(tpm.claimed);
    if site.config.has_resources() {
        let object = json!({ "apiVersion": "nodeproof.io/v1", "kind": "InventoryMachine", "metadata": { "name": tpm.claimed }, "spec": spec });
        site.cluster("approving a machine")?.create(&object).await?;
    } else {
        append(&site, &entry)?;
    }
    Ok(Report::done(
        format!(
            "Listed {} at {place} in {}. It joins when its agent next asks.",
            tpm.claimed, group.name
        ),
        entry,
    ))
}

/// The file is changed only if it then reads as an inventory with this machine.
fn append(site: &Context, entry: &Value) -> Result<(), Error> {
    let paths = &site.config.paths;
    let by_hand = |why: &dyn std::fmt::Display| {
        Error::Usage(format!(
            "nothing was changed: {why}. Add this machine to the inventory yourself: {entry}"
        ))
    };
    let path = paths
        .inventory
        .as_deref()
        .filter(|path| paths.inventory_command.is_none() && path.is_file())
        .ok_or_else(|| by_hand(&"the inventory is not one file on this host"))?;
    let text = std::fs::read_to_string(path).map_err(|cause| by_hand(&cause))?;
    let indent = text.lines().find_map(|line| {
        line.split_once("- ").map(|(indent, _)| indent).filter(|indent| indent.trim().is_empty())
    });
    let more = format!(
        "{}{}- {entry}\n",
        if text.ends_with('\n') { "" } else { "\n" },
        indent.unwrap_or("  ")
    );
    let machines = format::parse(
        &files::decode(path, (text + &more).as_bytes()),
        &Rules::new(&site.config),
        &mut Files::default(),
    )
    .map_err(|error| by_hand(&error))?;
    if machines.len() != site.inventory()?.len() + 1 {
        return Err(by_hand(&"the inventory is not in nodeproof's own format"));
    }
    std::fs::OpenOptions::new()
        .append(true)
        .open(path)
        .and_then(|mut file| file.write_all(more.as_bytes()))
        .map_err(|cause| Error::file(path, cause))
}

async fn read(site: &Context, source: &ConfigSource) -> Result<Vec<Pending>, Error> {
    let (config, machines, mut all) =
        (Context::open(source).await?.config, site.inventory()?, BTreeMap::new());
    Log::each_recent(config, "tpm_pending", WAITS, |record, _| {
        if let Event::TpmPending(tpm) = record.event
            && machines.with_tpm(tpm.endorsement_key).is_none()
        {
            all.insert(
                (tpm.claimed.clone(), tpm.endorsement_key.hex(), tpm.source.ip()),
                Pending { tpm, time: record.time },
            );
        }
        Ok(())
    })
    .await?;
    Ok(all.into_values().collect())
}
