//! This module implements `audit keys` and `audit retire`, and loads the keys and checkpoints that
//! are stored outside the log.

use std::path::Path;

use nodeproof_audit::{Checkpoint, Event, PublicKey, Signer};
use nodeproof_config::Config;
use nodeproof_ledger::{Stored, Swap};
use nodeproof_protocol::printable;
use nodeproof_server::audit::Admin;
use nodeproof_server::enforcement;
use nodeproof_system::Error;
use serde_json::json;

use crate::commands::{Report, config};

#[derive(Default)]
pub struct KeysAndHeads {
    /// These are the public keys in this replica's state directory.
    own_keys: Vec<PublicKey>,
    /// These checkpoints come from the ledger. Their keys are trusted, because anyone who can write
    /// to the ledger could already admit any node.
    pub checkpoints: Vec<Checkpoint>,
    has_one_replica: bool,
    /// This is the error, if the ledger could not be read.
    pub failure: Option<String>,
}

impl KeysAndHeads {
    pub async fn of(config: &Config) -> Result<Self, Error> {
        let public = Signer::public_path(&config.paths.audit_key);
        let checkpoints: Result<_, Error> = async {
            let cluster = if config.has_ledger_in_cluster() {
                enforcement::connect(config).await?
            } else {
                None
            };
            Ok(nodeproof_ledger::open(config, cluster.as_ref())?.checkpoints().await?)
        }
        .await;
        Ok(Self {
            // A missing public key file is an error if the private key exists. Otherwise this
            // replica's chains would be mistaken for another replica's, which are allowed to be
            // absent.
            own_keys: if public.exists() || config.paths.audit_key.exists() {
                PublicKey::read_all(&public)?
            } else {
                Vec::new()
            },
            failure: checkpoints.as_ref().err().map(ToString::to_string),
            checkpoints: checkpoints.unwrap_or_default(),
            has_one_replica: !config.has_ledger_in_cluster(),
        })
    }

    pub fn keys(&self) -> Vec<PublicKey> {
        let mut keys = self.own_keys.clone();
        for Checkpoint { key, .. } in &self.checkpoints {
            keys.extend((!keys.contains(key)).then(|| key.clone()));
        }
        keys
    }

    pub fn is_written_here(&self, checkpoint: &Checkpoint) -> bool {
        self.has_one_replica || self.own_keys.contains(&checkpoint.key)
    }
}

pub async fn print(config: &Config) -> Result<Report, Error> {
    let known = KeysAndHeads::of(config).await?;
    let keys = known.keys();
    if let Some(cause) = known.failure {
        return Err(Error::Temporary(cause));
    } else if keys.is_empty() {
        return Err(Error::Failed("there is no key yet; `nodeproof serve` makes one".into()));
    }
    let json = keys.iter().map(|key| json!({ "id": key.id(), "pem": key.to_pem() })).collect();
    Ok(Report::done(keys.iter().map(PublicKey::to_pem).collect(), json))
}

pub async fn retire(path: &Path, chain: &str, note: Option<String>) -> Result<Report, Error> {
    let config = config::alone(path)?;
    let cluster = enforcement::connect(&config).await?;
    let ledger = nodeproof_ledger::open(&config, cluster.as_ref())?;
    let chains: Vec<_> =
        ledger.checkpoints().await?.into_iter().map(|one| one.head.chain).collect();
    let unknown = || {
        Error::Failed(printable(&format!(
            "the ledger has no head of {chain}; it has: {}",
            chains.join(", ")
        )))
    };
    if !chains.iter().any(|known| known == chain) {
        return Err(unknown());
    }
    if config.paths.audit_key.exists()
        && Signer::open(&config.paths.audit_key)?.public().owns(chain)
    {
        return Err(Error::Usage(format!(
            "{chain} is still written here. To end it, stop the verifier and move {} away",
            config.paths.audit_key.display()
        )));
    }
    let Stored { value, revision } = ledger.checkpoint(chain).await?;
    let mut checkpoint = value.ok_or_else(unknown)?;
    checkpoint.is_retired = true;
    let head = checkpoint.head.clone();
    let admin = Admin { config: &config, cluster: cluster.as_ref(), ledger: Some(&*ledger) };
    let audit_id = admin.record(|by| Event::ChainRetired { by, head: head.clone(), note }).await?;
    ledger
        .swap(vec![Swap::Checkpoint {
            chain: chain.into(),
            from: revision,
            to: Some(checkpoint.into()),
        }])
        .await?;
    let text = format!(
        "Retired {head} (audit ID {audit_id}). `audit verify` now passes even if its files are missing or damaged."
    );
    Ok(Report::done(text, json!({ "head": head, "audit_id": audit_id })))
}
