//! `nodes`: the operator's changes to the ledger.

mod action;
mod effect;
mod find;
mod outcome;
mod pending;
mod publish;
pub mod view;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use nodeproof_config::Config;
use nodeproof_decision::{Action, Record};
use nodeproof_inventory::{Machines, Renames};
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::replicas::{Listed, Replica};
use nodeproof_ledger::Ledger;
use nodeproof_protocol::Claim;
use nodeproof_server::audit::Admin;
use nodeproof_server::enforcement;
use nodeproof_system::Error;

use self::view::View;
use super::{Report, config};
use crate::cli::{ConfigSource, Nodes, ResourceFiles};

/// The config, and the ledger, cluster and inventory that it names.
pub(super) struct Context {
    pub config: Config,
    pub ledger: Arc<dyn Ledger>,
    /// The error is stored, because a broken kubeconfig must not stop a revocation in an embedded
    /// ledger.
    cluster: Result<Option<Cluster>, String>,
    /// The inventory is read at first use, because a broken inventory must not stop a revocation
    /// either.
    inventory: OnceLock<Result<Machines, Error>>,
}

pub async fn run(command: Nodes) -> Result<Report, Error> {
    match command {
        Nodes::List(config) => view::list(Context::open(&config).await?).await,
        Nodes::Pending(config) => pending::list(&config).await,
        Nodes::Approve(options) => pending::approve(options).await,
        Nodes::Show(target) => {
            let site = Context::open(&target.config).await?;
            let instance = find::instance(&target.node, &site).await?;
            Ok(View::new(&instance, site.ledger.record(&instance).await?.value).report())
        }
        Nodes::Publish { config, no_publish } => {
            publish::run(&Context::open(&config).await?, !no_publish).await
        }
        Nodes::Enroll { admin_args, endorsement_key } => {
            action::run(Action::Enroll(endorsement_key), admin_args).await
        }
        Nodes::Forget { admin_args, enrolled_key } => {
            action::run(Action::Forget { enrolled_key }, admin_args).await
        }
        Nodes::Reimage { admin_args, within } => {
            action::run(Action::Reimage { until: Timestamp::now() + within }, admin_args).await
        }
        Nodes::Reinstate(admin_args) => action::run(Action::Reinstate, admin_args).await,
        Nodes::Remove(admin_args) => action::run(Action::Remove, admin_args).await,
        Nodes::Revoke { admin_args, evict } => {
            action::run(Action::Revoke { evict }, admin_args).await
        }
    }
}

impl Context {
    pub async fn open(source: &ConfigSource) -> Result<Self, Error> {
        Self::of(source.load(&ResourceFiles::default()).await?).await
    }

    pub async fn of(config: Config) -> Result<Self, Error> {
        let cluster = match enforcement::connect(&config).await {
            Err(error) if config.has_ledger_in_cluster() => return Err(error),
            result => result.map_err(|error| error.to_string()),
        };
        let ledger = nodeproof_ledger::open_briefly(
            &config,
            cluster.as_ref().ok().and_then(Option::as_ref),
        )?;
        Ok(Self { config, ledger, cluster, inventory: OnceLock::new() })
    }

    pub fn inventory(&self) -> Result<&Machines, Error> {
        self.inventory
            .get_or_init(|| nodeproof_inventory::read(&self.config))
            .as_ref()
            .map_err(Error::clone)
    }

    /// Returns the machines in the inventory that the ledger has no record of. Away from the verifiers'
    /// hosts, it has those of an inventory file from the verifiers' report.
    pub async fn unrecorded(&self, records: &[(Claim, Record)]) -> Result<Vec<Listed>, Error> {
        let machines = self.inventory()?;
        let mut all =
            Renames::new(machines, records, Timestamp::now()).unrecorded(machines, records);
        if self.config.is_from_cluster() {
            let is_new = |listed: &&Listed| {
                !machines.has(&listed.name)
                    && !records.iter().any(|(instance, record)| {
                        instance.id() == listed.name.as_str() && !record.is_blank()
                    })
            };
            let replicas = self.replicas().await?;
            all.extend(
                config::leader(&replicas)
                    .iter()
                    .flat_map(|replica| &replica.listed)
                    .filter(is_new)
                    .cloned(),
            );
        }
        Ok(all)
    }

    pub async fn replicas(&self) -> Result<Vec<Replica>, Error> {
        match self.reachable().filter(|_| self.config.has_ledger_in_cluster()) {
            Some(cluster) => Ok(cluster.replicas().await?),
            None => Ok(Vec::new()),
        }
    }

    fn inventory_address(&self, instance: &Claim) -> Option<IpAddr> {
        let Claim::Inventory { name } = instance else { return None };
        self.inventory().ok()?.address_of(name)
    }

    fn admin(&self) -> Admin<'_> {
        Admin { config: &self.config, cluster: self.reachable(), ledger: Some(&*self.ledger) }
    }

    fn reachable(&self) -> Option<&Cluster> {
        self.cluster.as_ref().ok()?.as_ref()
    }

    pub fn cluster(&self, purpose: &str) -> Result<&Cluster, Error> {
        let cluster = self.cluster.as_ref().map_err(|problem| Error::Usage(problem.clone()))?;
        cluster.as_ref().ok_or_else(|| {
            Error::Usage(format!("{purpose} needs a `kubernetes` section in the config"))
        })
    }
}
