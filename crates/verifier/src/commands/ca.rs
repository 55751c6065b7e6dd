//! `ca rotate` replaces the join CA in its Secret. The verifiers reload the Secret, and tell each agent to
//! join again, from which it learns the CA pins.
//!
//! The Secret holds the whole state. While a new CA is announced, its certificate is in `tls.crt` after the
//! old one, and in `next.crt`; its key is in `next.key`.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::objects::reference;
use nodeproof_protocol::{Bytes, Fingerprint, NodeName, printable};
use nodeproof_system::Error;
use serde_json::{Value, json};

use super::config::pins_in;
use super::nodes::Context;
use super::{Report, on_nodes, print_to_stderr, retried};
use crate::cli::ResourceFiles;
use crate::cli::cluster::Rotate;

const RELOAD_TIMEOUT: Duration = Duration::from_secs(30);

struct Secret<'a> {
    cluster: &'a Cluster,
    object: Value,
}

pub async fn rotate(options: Rotate) -> Result<Report, Error> {
    let site = Context::of(options.kubeconfig.load(&ResourceFiles::default()).await?).await?;
    let mut secret = Secret::open(&site).await?;
    if secret.text("next.crt").is_empty() {
        if options.finish || options.cancel {
            return Err(Error::Failed(
                "no rotation is under way. `nodeproof ca rotate` starts one".into(),
            ));
        }
        let (certificate, key) = nodeproof_pki::generate("nodeproof join CA")
            .map_err(|cause| Error::Temporary(cause.to_string()))?;
        let both = format!("{}\n{certificate}", secret.text("tls.crt").trim_end());
        secret
            .set(&[
                ("tls.crt", Some(both)),
                ("next.crt", Some(certificate)),
                ("next.key", Some(key)),
            ])
            .await?;
    }
    let (certificate, key) = (secret.text("next.crt"), secret.text("next.key"));
    let (pins, new) = (pins_in(&secret.text("tls.crt"))?, pins_in(&certificate)?[0]);
    if options.cancel {
        let old = secret.text("tls.crt").replace(&certificate, "");
        secret.set(&[("tls.crt", Some(old)), ("next.crt", None), ("next.key", None)]).await?;
        return Ok(Report::done(
            format!("Withdrew the new CA {new}."),
            json!({ "state": "cancelled" }),
        ));
    }

    wait_for_verifiers(&site, &pins).await?;
    let lacking = wait_for_nodes(&site, new, &options).await?;
    if !options.finish || !(lacking.is_empty() || options.force) {
        let verdict = if options.finish {
            Err(Error::Failed("nothing was changed, since some nodes lack the new CA pin".into()))
        } else {
            Ok(())
        };
        let json = json!({ "state": "announced", "ca_hashes": pins, "new_ca_hash": new, "lacking": lacking });
        return Ok(Report { text: guide(&pins, new, &lacking), json, verdict });
    }
    secret
        .set(&[
            ("tls.crt", Some(certificate)),
            ("tls.key", Some(key)),
            ("next.crt", None),
            ("next.key", None),
        ])
        .await?;
    wait_for_verifiers(&site, &[new]).await?;
    let text = format!(
        "The verifiers now sign with the new CA, and running nodes stop trusting the old one within two minutes.\n\
        New machines need: --ca-hash {new}\nBack up etcd, since an earlier backup has only the old CA."
    );
    Ok(Report::done(text, json!({ "state": "finished", "ca_hashes": [new], "lacking": lacking })))
}

fn guide(pins: &[Fingerprint], new: Fingerprint, lacking: &[NodeName]) -> String {
    let nodes = match lacking {
        [] => "Every node has its CA pin.".into(),
        _ => format!(
            "These nodes lack its CA pin:\n{}Start them if they are off, or remove them if they are gone. If they run, give --renew.",
            String::from_iter(lacking.iter().map(|name| format!("- {name}\n")))
        ),
    };
    let hashes = Vec::from_iter(pins.iter().map(|pin| format!("--ca-hash {pin}"))).join(" ");
    format!(
        "The new join CA {new} is announced, and the old one still signs.\n{nodes}\n\n\
        1. Give new machines both CA pins, or print their user-data again with `nodeproof userdata`:\n   {hashes}\n\
        2. Run: nodeproof ca rotate --finish"
    )
}

async fn wait_for_verifiers(site: &Context, pins: &[Fingerprint]) -> Result<(), Error> {
    let loaded = async || {
        for replica in site.replicas().await?.iter().filter(|one| one.is_running(Timestamp::now()))
        {
            if pins_in(&replica.join_ca)? != pins {
                let host = printable(&replica.host);
                return Err(Error::Temporary(format!(
                    "the Secret has changed, but the verifier on {host} has not loaded it; see `nodeproof status`"
                )));
            }
        }
        Ok(())
    };
    retried(RELOAD_TIMEOUT, loaded).await
}

/// Returns the nodes that still lack the CA pin.
async fn wait_for_nodes(
    site: &Context,
    pin: Fingerprint,
    options: &Rotate,
) -> Result<Vec<NodeName>, Error> {
    let read = async || {
        let records = site.ledger.listing().await?;
        if let Some(damage) = records.unreadable.first() {
            return Err(Error::Failed(damage.to_string()));
        }
        Ok(Vec::from_iter(
            records
                .records
                .iter()
                .filter(|(_, record)| record.lacks_pin(&pin))
                .filter_map(|(_, record)| record.name().cloned()),
        ))
    };
    let (cluster, mut lacking) = (site.cluster("ca rotate")?, read().await?);
    if options.renew {
        let nodes = cluster.running_nodes().await?;
        let scripts = nodes
            .iter()
            .filter(|node| lacking.contains(&node.name))
            .map(|node| (node, "nodeproof-agent renew --force --timeout 60s".into()));
        let results =
            on_nodes::run(cluster, &options.image, "joined again", scripts.collect()).await?;
        on_nodes::failures(&results).iter().for_each(|failure| print_to_stderr(failure));
    }
    if options.force {
        return Ok(lacking);
    }
    if !lacking.is_empty() && !options.wait.is_zero() {
        print_to_stderr(&format!(
            "Waiting up to {} for nodes to learn the new CA pin.",
            humantime::format_duration(options.wait)
        ));
    }
    let learned = async || {
        lacking = read().await?;
        lacking.is_empty().then_some(()).ok_or(Error::Temporary(String::new()))
    };
    let _the_list_says_so = retried(options.wait, learned).await;
    Ok(lacking)
}

impl<'a> Secret<'a> {
    async fn open(site: &'a Context) -> Result<Self, Error> {
        let by_hand = |what: &str| {
            Error::Usage(format!(
                "{what}. Run `nodeproof install` on each control-plane host, or rotate by hand as docs/recovery.md says"
            ))
        };
        let settings = site
            .config
            .kubernetes
            .as_ref()
            .expect("a config from the cluster has a `kubernetes` section");
        let (namespace, name) =
            settings.join_ca_secret().ok_or_else(|| by_hand("the join CA is not in a Secret"))?;
        if settings.webhooks.is_some()
            && settings.webhook_ca_secret().is_none_or(|(_, own)| own == name)
        {
            return Err(by_hand(
                "the API servers trust the join CA too, as there is no kubernetes.webhooks.ca_secret",
            ));
        }
        let cluster = site.cluster("ca rotate")?;
        let object = cluster.get(&reference("v1", "Secret", Some(&namespace), &name)).await?;
        Ok(Self {
            cluster,
            object: object.ok_or_else(|| {
                Error::Failed(format!("the Secret {namespace}/{name} is missing"))
            })?,
        })
    }

    fn text(&self, key: &str) -> String {
        serde_json::from_value(self.object["data"][key].clone())
            .map_or(String::new(), |Bytes(bytes)| String::from_utf8_lossy(&bytes).into())
    }

    /// The object has the version that was read, so of two people who rotate at once, one fails.
    async fn set(&mut self, values: &[(&str, Option<String>)]) -> Result<(), Error> {
        for (key, text) in values {
            self.object["data"][key] = json!(text.clone().map(|text| Bytes(text.into())));
        }
        self.cluster.merge(&self.object).await?;
        self.object["metadata"]["resourceVersion"] = self
            .cluster
            .get(&self.object)
            .await?
            .unwrap_or_default()["metadata"]["resourceVersion"]
            .take();
        Ok(())
    }
}
