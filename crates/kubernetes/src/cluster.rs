//! Connects to the API server. Every call has a timeout, and no call is retried here.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use nodeproof_protocol::{Bytes, printable};
use serde::de::DeserializeOwned;

/// A join makes several calls, and all must fit in the 45 seconds that its agent waits for the
/// reply.
const CALL_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Cluster {
    pub(crate) client: Client,
    config: Arc<Config>,
    certificate: Option<Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The object is not the version that the write expected.
    #[error("the object changed meanwhile")]
    Conflict,
    /// RBAC denied the request.
    #[error("Kubernetes: {0}; if that user is a verifier, apply `nodeproof manifests --rbac-only`")]
    NotAllowed(String),
    /// The API server answered with an error.
    #[error("Kubernetes: {message}")]
    Rejected { status: u16, message: String },
    #[error("Kubernetes: {0}")]
    Failed(String),
}

impl Cluster {
    /// Creates a client. Without a kubeconfig it uses the pod's service account, never the
    /// credentials of the user who runs the command. It makes no call, so the verifier can start
    /// while the API server is down.
    ///
    /// The token in `token_file` is sent along with a client certificate, and authenticates the
    /// verifier once the certificate has expired.
    pub async fn connect(
        kubeconfig: Option<&Path>,
        token_file: Option<&Path>,
    ) -> Result<Self, String> {
        let config = match kubeconfig {
            Some(path) => {
                let file = read_kubeconfig(path)?;
                let mut clusters = file.clusters.iter().flat_map(|named| &named.cluster);
                let names_a_proxy = clusters.any(|cluster| cluster.proxy_url.is_some());
                let config =
                    Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
                let mut config =
                    config.map_err(|problem| format!("{}: {problem}", path.display()))?;
                // A proxy from the environment is meant for cloud APIs, and would not reach the
                // API server's private address.
                config.proxy_url.take_if(|_| !names_a_proxy);
                config
            }
            None => Config::incluster().map_err(|_| {
                "this is not a pod with a service account; set kubernetes.kubeconfig".to_owned()
            })?,
        };
        Self::checked(config, token_file)
    }

    /// Creates a client for the person who runs a command. It finds the kubeconfig as kubectl does.
    pub async fn connect_as_user(
        kubeconfig: Option<&Path>,
        context: Option<&str>,
    ) -> Result<Self, String> {
        let none =
            |_| "found no kubeconfig in KUBECONFIG or ~/.kube/config; give --kubeconfig".to_owned();
        let file = kubeconfig.map_or_else(|| Kubeconfig::read().map_err(none), read_kubeconfig)?;
        let options = KubeConfigOptions {
            context: context.map(String::from),
            ..KubeConfigOptions::default()
        };
        let config = Config::from_custom_kubeconfig(file, &options).await;
        Self::checked(config.map_err(|problem| format!("the kubeconfig: {problem}"))?, None)
    }

    fn checked(mut config: Config, token_file: Option<&Path>) -> Result<Self, String> {
        if config.accept_invalid_certs || config.cluster_url.scheme_str() != Some("https") {
            return Err("the kubeconfig does not check the API server's certificate, so anyone on \
                        the path could answer for the cluster. Use https and a certificate-authority"
                .into());
        }
        config.default_retry = false;
        config.connect_timeout = Some(Duration::from_secs(3));

        let user = &config.auth_info;
        let given =
            user.client_certificate_data.clone().and_then(|text| Bytes::try_from(text).ok());
        let certificate = given
            .map(|bytes| bytes.0)
            .or_else(|| std::fs::read(user.client_certificate.as_ref()?).ok());
        if certificate.is_some() && user.token.is_none() && user.token_file.is_none() {
            let readable = token_file.filter(|path| std::fs::File::open(path).is_ok());
            config.auth_info.token_file = readable.and_then(Path::to_str).map(String::from);
        }
        Self::new(config, certificate).map_err(|error| format!("the kubeconfig: {}", chain(&error)))
    }

    fn new(config: Config, certificate: Option<Vec<u8>>) -> kube::Result<Self> {
        Ok(Self { client: config.clone().try_into()?, config: config.into(), certificate })
    }

    /// Returns a client with the same credentials that connects directly to one API server,
    /// bypassing any load balancer.
    pub(crate) fn at(&self, address: SocketAddr) -> Result<Self, Error> {
        let mut config = Config::clone(&self.config);
        config.cluster_url =
            format!("https://{address}").parse().map_err(|e| Error::Failed(chain(&e)))?;
        // The API server's certificate may not include this address, but it does include the name
        // that pods use.
        config.tls_server_name = Some("kubernetes.default.svc".into());
        Self::new(config, self.certificate.clone()).map_err(|error| Error::Failed(chain(&error)))
    }

    pub fn url(&self) -> String {
        self.config.cluster_url.to_string().trim_end_matches('/').into()
    }

    /// Returns the CA certificates that the API server is verified against, in DER.
    pub fn ca(&self) -> &[Vec<u8>] {
        self.config.root_cert.as_deref().unwrap_or_default()
    }

    /// Returns the verifier's client certificate in PEM, if it has one.
    pub fn client_certificate(&self) -> Option<&[u8]> {
        self.certificate.as_deref()
    }

    /// Returns the certificates and the key from a Secret of type `kubernetes.io/tls`.
    pub async fn tls_secret(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<(Vec<u8>, Vec<u8>)>, Error> {
        let secret =
            find(Api::<Secret>::namespaced(self.client.clone(), namespace).get(name)).await?;
        let mut data = secret.and_then(|secret| secret.data).unwrap_or_default();
        Ok(data.remove("tls.crt").zip(data.remove("tls.key")).map(|(cert, key)| (cert.0, key.0)))
    }
}

fn read_kubeconfig(path: &Path) -> Result<Kubeconfig, String> {
    // The parser's message is not shown, because it may quote a private key.
    Kubeconfig::read_from(path).map_err(|_| match std::fs::File::open(path) {
        Ok(_) => format!("{}: this is not a kubeconfig", path.display()),
        Err(cause) => format!("{}: {cause}", path.display()),
    })
}

pub(crate) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    find(request).await?.ok_or(Error::Conflict)
}

/// Returns `None` if the object does not exist. An unknown kind is an error, because a missing CRD
/// must never look like an empty ledger.
pub(crate) async fn find<T>(
    request: impl Future<Output = kube::Result<T>>,
) -> Result<Option<T>, Error> {
    let late = |_| Error::Failed(format!("the API server did not answer within {CALL_TIMEOUT:?}"));
    match tokio::time::timeout(CALL_TIMEOUT, request).await.map_err(late)? {
        Ok(found) => Ok(Some(found)),
        Err(kube::Error::Api(status)) => {
            let names_it = status.details.as_ref().is_some_and(|details| !details.name.is_empty());
            match status.code {
                404 if names_it => Ok(None),
                404 => Err(Error::Rejected {
                    status: 404,
                    message: "a resource is not defined; apply `nodeproof manifests --rbac-only`"
                        .into(),
                }),
                409 => Err(Error::Conflict),
                403 if status.message.contains(" cannot ") => {
                    Err(Error::NotAllowed(printable(&status.message)))
                }
                code => Err(Error::Rejected { status: code, message: printable(&status.message) }),
            }
        }
        Err(error) => Err(Error::Failed(chain(&error))),
    }
}

/// Returns every object of a kind.
pub(crate) async fn list<K>(api: &Api<K>, query: ListParams) -> Result<Vec<K>, Error>
where
    K: Clone + DeserializeOwned + Debug + Resource,
{
    list_with(api, query, Some).await
}

/// Keeps only what `project` makes of each object. A fleet's objects would take over 100 MiB, so no more
/// than a page of them is in memory.
pub(crate) async fn list_with<K, V>(
    api: &Api<K>,
    mut query: ListParams,
    project: impl Fn(K) -> Option<V>,
) -> Result<Vec<V>, Error>
where
    K: Clone + DeserializeOwned + Debug + Resource,
{
    let mut all = Vec::new();
    query.limit = Some(500);
    loop {
        let page = call(api.list(&query)).await?;
        all.extend(page.items.into_iter().filter_map(&project));
        query.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if query.continue_token.is_none() {
            return Ok(all);
        }
    }
}

/// Returns the innermost cause, because the outer errors only name libraries.
pub(crate) fn chain(error: &dyn std::error::Error) -> String {
    let innermost = std::iter::successors(Some(error), |error| error.source()).last();
    printable(&innermost.unwrap_or(error).to_string())
}

impl Error {
    /// Returns whether the cluster has no such kind of object, as before nodeproof is installed.
    pub fn is_undefined_kind(&self) -> bool {
        matches!(self, Self::Rejected { status: 404, .. })
    }
}

impl From<Error> for nodeproof_decision::Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Conflict => Self::LostRace,
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<Error> for nodeproof_system::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::NotAllowed(_) | Error::Rejected { status: 400..429, .. } => {
                Self::Failed(error.to_string())
            }
            _ => Self::Temporary(error.to_string()),
        }
    }
}
