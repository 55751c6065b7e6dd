//! Simulates the first request of thousands of kubelets: each asks for its client certificate with a token, over
//! a connection of its own. One watch waits for all their certificates.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::PostParams;
use kube::config::{AuthInfo, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config, ResourceExt};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Kubernetes;

const AT_ONCE: usize = 64;
const TRIES: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone)]
pub struct Kubelets {
    admin: Config,
    permits: Arc<Semaphore>,
}

impl Kubelets {
    pub async fn of(cluster: &Kubernetes) -> Self {
        let _ = nodeproof_system::tls::crypto_provider().install_default();
        let file = Kubeconfig::read_from(cluster.path("super-admin.conf")).unwrap();
        let mut admin = Config::from_custom_kubeconfig(file, &Default::default()).await.unwrap();
        admin.proxy_url = None;
        Self { admin, permits: Semaphore::new(AT_ONCE).into() }
    }

    pub async fn ask(self, node: String, token: String) {
        let _permit = self.permits.acquire().await;
        let mut config = self.admin.clone();
        config.auth_info = AuthInfo::default();
        config.auth_info.token = Some(token.into());
        let api = requests(config);
        let (mut object, _key) = Kubernetes::signing_request(
            &node,
            &[],
            "kubernetes.io/kube-apiserver-client-kubelet",
            "client auth",
        );
        object["metadata"] = serde_json::json!({ "name": node });
        let request = serde_json::from_value(object).unwrap();
        for tries in 1.. {
            // The API server learns of a new token from a watch.
            let error = match api.create(&PostParams::default(), &request).await {
                Ok(_) => return,
                Err(kube::Error::Api(status)) if status.code == 409 => return,
                Err(error) => error,
            };
            assert!(tries < TRIES, "{node}: {error}");
            tokio::time::sleep(Duration::from_millis(100) * tries as u32).await;
        }
    }

    /// Returns once `count` requests have been signed.
    pub async fn wait_for(&self, count: u32) {
        let changes = watcher(requests(self.admin.clone()), watcher::Config::default());
        let (mut changes, mut signed) =
            (pin!(changes.default_backoff().applied_objects()), HashSet::new());
        let all = async {
            while signed.len() < count as usize {
                let Some(Ok(request)) = changes.next().await else { continue };
                let (name, status) = (request.name_any(), request.status.unwrap_or_default());
                assert!(
                    status.conditions.iter().flatten().all(|is| is.type_ == "Approved"),
                    "{name}: {status:?}"
                );
                signed.extend(status.certificate.map(|_| name));
            }
        };
        timeout(TIMEOUT, all).await.unwrap();
    }
}

fn requests(config: Config) -> Api<CertificateSigningRequest> {
    Api::all(Client::try_from(config).unwrap())
}
