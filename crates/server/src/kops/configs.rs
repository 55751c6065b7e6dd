//! Fetches a node's config: its instance group's file in the state store or, where kOps computes
//! the config, the unmodified kops-controller's answer.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nodeproof_config::{Config, Kops, Place};
use nodeproof_decision::Refusal;
use nodeproof_decision::kops::Proven;
use nodeproof_kops::{NodeConfig, PATH, Reply, instance_group};
use nodeproof_pki::kops::Pki;
use nodeproof_protocol::{Bytes, NodeName, printable};
use nodeproof_providers::aws::S3;
use nodeproof_providers::error_chain;
use nodeproof_providers::kops::KopsEvidence;
use nodeproof_system::Error;
use reqwest::{Certificate, Client, StatusCode};
use serde::Deserialize;
use tokio::sync::OnceCell;
use tokio::time::Instant;

/// Requests in a join storm share a read for this long. A stale result is harmless, because nodeup
/// rejects a config that it does not expect and asks again.
const SHARED_FOR: Duration = Duration::from_secs(1);
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(10);

type Read = (Instant, Arc<OnceCell<Result<NodeConfig, Refusal>>>);

pub struct Configs {
    state: Option<Place>,
    secrets: Option<Place>,
    s3: Option<S3>,
    /// The client for kops-controller, and its URL.
    controller: Option<(Client, String)>,
    reads: Mutex<HashMap<NodeName, Read>>,
}

#[derive(Deserialize)]
struct Secret {
    #[serde(rename = "Data")]
    data: Bytes,
}

impl Configs {
    pub(super) async fn new(config: &Config, settings: &Kops, pki: &Pki) -> Result<Self, Error> {
        let Kops { state, secrets, .. } = settings.clone();
        let is_in_s3 = state.iter().chain(&secrets).any(|place| matches!(place, Place::S3(_)));
        let controller = settings.controller.map(|address| {
            let name = format!("kops-controller.internal.{}", config.policy.cluster);
            let roots = pki.cluster_ca().iter().filter_map(|der| Certificate::from_der(der).ok());
            let client = Client::builder()
                .no_proxy()
                .tls_certs_only(roots)
                .resolve(&name, address)
                .redirect(reqwest::redirect::Policy::none());
            let client = client
                .timeout(CONTROLLER_TIMEOUT)
                .build()
                .map_err(|error| Error::Usage(error_chain(&error)))?;
            Ok::<_, Error>((client, format!("https://{name}:{}{PATH}", address.port())))
        });
        let of_store = std::env::var("S3_REGION").ok().filter(|region| !region.is_empty());
        let region = of_store.or(config.aws.first().map(|scope| scope.region.to_string()));
        let connect = || crate::s3::connect(settings.s3_endpoint.clone(), region);
        let s3 = if is_in_s3 { Some(connect().await?) } else { None };
        Ok(Self {
            state,
            secrets,
            s3,
            controller: controller.transpose()?,
            reads: Mutex::default(),
        })
    }

    /// Returns the node's config. `token` and `body` come from the caller's request, which has
    /// passed every check.
    pub async fn of(
        &self,
        proven: &Proven,
        token: &str,
        body: &[u8],
    ) -> Result<NodeConfig, Refusal> {
        match (self.state.as_ref().zip(instance_group(proven.instance())), &self.controller) {
            (Some((state, group)), _) => {
                self.shared(&group).get_or_init(|| self.read(state, &group)).await.clone()
            }
            (None, Some((client, url))) => {
                ask_controller(
                    client.post(url).header("authorization", token).body(body.to_vec()),
                    proven,
                )
                .await
            }
            (None, None) => Err(Refusal::Missing(
                "instance group. For a Cluster API machine, set kops.controller".into(),
            )),
        }
    }

    /// Checks that the stores and kops-controller can be reached, for `nodeproof check`.
    pub async fn check(&self) -> Result<String, Refusal> {
        match &self.state {
            Some(Place::Directory(base)) if !base.join("igconfig/node").is_dir() => {
                let base = base.display();
                return Err(Refusal::Unavailable(format!(
                    "kops.state: {base} has no igconfig/node; name a copy of kOps's configBase"
                )));
            }
            Some(state) => drop(self.file(state, "igconfig/node/check/nodeupconfig.yaml").await?),
            None => {}
        }
        self.secret().await?;
        if let Some((client, url)) = &self.controller {
            client
                .get(url.replace(PATH, "/healthz"))
                .send()
                .await
                .map_err(|error| controller_failed(&error_chain(&error)))?;
        }
        Ok("the sources of nodes' configs answer".into())
    }

    fn shared(&self, group: &NodeName) -> Arc<OnceCell<Result<NodeConfig, Refusal>>> {
        let mut reads = self.reads.lock().unwrap_or_else(PoisonError::into_inner);
        reads.retain(|_, (since, _)| since.elapsed() < SHARED_FOR);
        reads.entry(group.clone()).or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
    }

    async fn read(&self, state: &Place, group: &NodeName) -> Result<NodeConfig, Refusal> {
        let path = format!("igconfig/node/{group}/nodeupconfig.yaml");
        let (text, secret) = tokio::try_join!(self.file(state, &path), self.secret())?;
        let text = text.and_then(|bytes| String::from_utf8(bytes).ok());
        let nodeup_config =
            text.ok_or_else(|| Refusal::Unavailable(format!("kops.state has no text at {path}")))?;
        Ok(NodeConfig {
            nodeup_config,
            node_secrets: secret.map(|data| ("dockerconfig".into(), data)).into_iter().collect(),
        })
    }

    async fn secret(&self) -> Result<Option<Bytes>, Refusal> {
        let Some(secrets) = &self.secrets else { return Ok(None) };
        let parse = |bytes: Vec<u8>| {
            serde_json::from_slice::<Secret>(&bytes).map_err(|_| {
                Refusal::Unavailable("dockerconfig in kops.secrets is not a kOps secret".into())
            })
        };
        Ok(self
            .file(secrets, "dockerconfig")
            .await?
            .map(parse)
            .transpose()?
            .map(|secret| secret.data))
    }

    async fn file(&self, place: &Place, path: &str) -> Result<Option<Vec<u8>>, Refusal> {
        match (place, &self.s3) {
            (Place::S3(base), Some(s3)) => Ok(s3.get(&format!("{base}/{path}")).await?),
            (Place::S3(_), None) => unreachable!("there is a client if any place needs one"),
            (Place::Directory(base), _) => match std::fs::read(base.join(path)) {
                Ok(bytes) => Ok(Some(bytes)),
                Err(cause) if cause.kind() == ErrorKind::NotFound && base.is_dir() => Ok(None),
                Err(cause) => {
                    Err(Refusal::Unavailable(format!("{}: {cause}", base.join(path).display())))
                }
            },
        }
    }
}

/// Forwards the request to kops-controller, and takes only the config from the reply. Go matches
/// JSON keys case-insensitively, so a body could request certificates in a field that this code
/// does not see.
async fn ask_controller(
    request: reqwest::RequestBuilder,
    proven: &Proven,
) -> Result<NodeConfig, Refusal> {
    let instance = &proven.instance().id;
    let failed = |error| controller_failed(&error_chain(&error));
    let reply = request.header("content-type", "application/json").send().await.map_err(failed)?;
    match (reply.status(), reply.bytes().await.map_err(failed)?) {
        (StatusCode::OK, body) => serde_json::from_slice::<Reply>(&body)
            .ok()
            .and_then(|reply| reply.config)
            .ok_or_else(|| controller_failed("it sent no config")),
        (StatusCode::CONFLICT, _) if instance.provider() == KopsEvidence::HOSTS => {
            Err(Refusal::AlreadyJoined {
                instance: instance.clone(),
                why: "kops-controller sees its Node as Ready",
            })
        }
        // Any other machine was just found to need credentials, so the Ready Node belongs to a
        // different machine.
        (StatusCode::CONFLICT, _) => {
            Err(Refusal::NodeInTheWay { name: proven.node().name.clone() })
        }
        (status, body) => {
            Err(controller_failed(&format!("{status}: {}", String::from_utf8_lossy(&body))))
        }
    }
}

fn controller_failed(cause: &str) -> Refusal {
    Refusal::Unavailable(format!("kops.controller: {}", printable(cause)))
}
