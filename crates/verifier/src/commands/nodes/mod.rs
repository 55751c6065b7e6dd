//! `nodes`: the operator's changes to the ledger.

mod find;
mod order;
mod publish;
mod view;

use std::sync::Arc;

use nodeproof_decision::Record;
use nodeproof_kubernetes::Cluster;
use nodeproof_protocol::Claim;

use self::order::{Action, permit, revoke};
use self::view::View;
use super::Report;
use crate::cli::{ConfigFile, Nodes};
use crate::config::Config;
use crate::ledger::{self, Ledger};
use crate::trail::Admin;
use crate::{Error, gate};

/// What a config leads to.
struct Site {
    config: Config,
    ledger: Arc<dyn Ledger>,
    /// A kubeconfig that is broken must not stop a revocation in an embedded ledger.
    cluster: Result<Option<Cluster>, String>,
}

pub async fn run(command: Nodes) -> Result<Report, Error> {
    match command {
        Nodes::List(config) => view::list(&Site::open(&config).await?).await,
        Nodes::Show(target) => {
            let site = Site::open(&target.config).await?;
            let instance = find::instance(&target.node, &site).await?;
            Ok(View::new(&instance, site.ledger.record(&instance).await?.value).report())
        }
        Nodes::Publish { config, no_publish } => {
            publish::run(&Site::open(&config).await?, !no_publish).await
        }
        Nodes::Enroll { order, endorsement_key } => {
            permit(Action::Enroll(endorsement_key), order).await
        }
        Nodes::Forget { order, enrolled_key } => {
            permit(Action::Forget { enrolled_key }, order).await
        }
        Nodes::Reinstate(order) => permit(Action::Reinstate, order).await,
        Nodes::Revoke { order, evict } => {
            let ledger = Config::load_without_tpm_files(&order.target.config.path)?.paths.ledger;
            ledger::reserve::lend(&ledger, revoke(order, evict)).await
        }
    }
}

impl Site {
    async fn open(file: &ConfigFile) -> Result<Self, Error> {
        let config = Config::load_without_tpm_files(&file.path)?;
        let cluster = match gate::connect(&config).await {
            Err(error) if config.has_ledger_in_cluster() => return Err(error),
            result => result.map_err(|error| error.to_string()),
        };
        let ledger = ledger::open(&config, cluster.as_ref().ok().and_then(Option::as_ref))?;
        Ok(Self { config, ledger, cluster })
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

    /// Returns what was done, in words.
    async fn evict(&self, instance: &Claim, record: &Record) -> Result<String, Error> {
        let cluster = self.cluster("--evict")?;
        let name = match record.name() {
            Some(name) if self.ledger.holder(name).await?.value.as_ref() == Some(instance) => name,
            _ => return Ok("It holds no Node's name, so nothing was evicted.".into()),
        };
        // The Node first, so that nothing new is scheduled on it.
        let node = cluster.node(name).await?;
        if let Some(node) = &node {
            cluster.delete_node(node).await?;
        }
        match (node, cluster.delete_pods_on(name).await?) {
            (Some(_), pods) => Ok(format!("Deleted the Node {name} and its pods: {pods}.")),
            (None, 0) if record.pin.is_none() => {
                Err(Error::Failed(format!("there is no Node {name}")))
            }
            (None, pods) => Ok(format!("There was no Node {name}; deleted its pods: {pods}.")),
        }
    }

    /// What revoking a machine that never joined does to the Node that it may run as.
    async fn reach(&self, record: &Record) -> Option<String> {
        let (cluster, name) = (self.reachable()?, record.former_name.as_ref()?);
        Some(match cluster.node(name).await.ok()? {
            Some(_) => format!(
                "That covers the unadopted Node {name}. If it is a cloud's instance, revoke that by its ID too."
            ),
            None => format!(
                "There is no Node {name}. If the machine runs as a Node of another name, revoke that name too."
            ),
        })
    }
}
