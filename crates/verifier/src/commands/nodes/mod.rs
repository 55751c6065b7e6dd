//! `nodes`: the operator's changes to the ledger.

mod action;
mod effect;
mod find;
mod outcome;
mod publish;
mod view;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use nodeproof_config::Config;
use nodeproof_decision::Action;
use nodeproof_inventory::Machines;
use nodeproof_kubernetes::Cluster;
use nodeproof_ledger::Ledger;
use nodeproof_protocol::Claim;
use nodeproof_server::audit::Admin;
use nodeproof_server::enforcement;
use nodeproof_system::Error;

use self::view::View;
use super::Report;
use crate::cli::{ConfigFile, Nodes};

/// The config, and the ledger, cluster and inventory that it names.
struct Context {
    config: Config,
    ledger: Arc<dyn Ledger>,
    /// The error is stored, because a broken kubeconfig must not stop a revocation in an embedded
    /// ledger.
    cluster: Result<Option<Cluster>, String>,
    /// The inventory is read at first use, because a broken inventory must not stop a revocation
    /// either.
    inventory: OnceLock<Result<Machines, Error>>,
}

pub async fn run(command: Nodes) -> Result<Report, Error> {
    match command {
        Nodes::List(config) => view::list(&Context::open(&config).await?).await,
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
        Nodes::Reinstate(admin_args) => action::run(Action::Reinstate, admin_args).await,
        Nodes::Remove(admin_args) => action::run(Action::Remove, admin_args).await,
        Nodes::Revoke { admin_args, evict } => {
            action::run(Action::Revoke { evict }, admin_args).await
        }
    }
}

impl Context {
    async fn open(file: &ConfigFile) -> Result<Self, Error> {
        let config = Config::load_without_tpm_files(&file.path)?;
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

    fn inventory(&self) -> Result<&Machines, Error> {
        let path = self.config.paths.inventory.as_ref();
        let read = || {
            path.map_or(Ok(Machines::default()), |path| {
                nodeproof_inventory::read(path, &nodeproof_inventory::Rules::new(&self.config))
            })
        };
        self.inventory.get_or_init(read).as_ref().map_err(Error::clone)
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

    fn cluster(&self, purpose: &str) -> Result<&Cluster, Error> {
        let cluster = self.cluster.as_ref().map_err(|problem| Error::Usage(problem.clone()))?;
        cluster.as_ref().ok_or_else(|| {
            Error::Usage(format!("{purpose} needs a `kubernetes` section in the config"))
        })
    }
}
