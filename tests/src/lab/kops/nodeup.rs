//! This client makes nodeup's two calls, and retries as nodeup does.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::Challenge;
use crate::CLUSTER;
use crate::lab::Openssl;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// nodeup's own limits are 10 and 45 minutes.
const TIMEOUT: Duration = Duration::from_secs(300);

type Token = Arc<dyn Fn(&[u8]) -> String + Send + Sync>;

#[derive(Clone)]
pub struct Nodeup {
    pub server: SocketAddr,
    /// The client dials from this address, and listens on it if it takes a callback.
    pub address: Option<IpAddr>,
    pub takes_callback: bool,
    pub kinds: Vec<&'static str>,
    pub token: Token,
    pub roots: Arc<RootCertStore>,
}

/// Both halves are in PEM. The tests use one key for every kind of certificate.
#[derive(Clone)]
pub struct Key {
    pub public: String,
    pub private: String,
}

#[derive(Debug, PartialEq)]
pub enum Boot {
    /// nodeup stops when it gets a 409.
    Stopped,
    Served {
        config: Value,
        certificates: BTreeMap<String, String>,
    },
}

impl Key {
    pub fn rsa() -> Self {
        let files = Openssl::default();
        files.rsa_key("key");
        Self {
            public: files.run("pkey -in key -pubout").replace("PUBLIC KEY", "RSA PUBLIC KEY"),
            private: files.read("key"),
        }
    }
}

impl Nodeup {
    pub fn new(
        server: SocketAddr,
        ca: &str,
        token: impl Fn(&[u8]) -> String + Send + Sync + 'static,
    ) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(ca.as_bytes()).unwrap()).unwrap();
        Self {
            server,
            address: None,
            takes_callback: false,
            kinds: vec!["kubelet", "kubelet-server"],
            token: Arc::new(token),
            roots: roots.into(),
        }
    }

    /// Returns the outcome of the boot, and the number of requests that it took.
    pub async fn boot(&self, key: &Key) -> (Boot, usize) {
        let (start, mut requests, mut replies) = (Instant::now(), 0, Vec::new());
        for (key, after_refusal) in [(None, Duration::ZERO), (Some(key), Duration::from_secs(10))] {
            let mut after_error = Duration::from_secs(1);
            replies.push(loop {
                requests += 1;
                let reply = self.try_call(key).await;
                assert!(start.elapsed() < TIMEOUT, "{reply:?}");
                match reply {
                    Ok((200, body)) => break serde_json::from_str::<Value>(&body).unwrap(),
                    Ok((409, _)) => return (Boot::Stopped, requests),
                    Ok(_) => sleep(after_refusal).await,
                    Err(_) => {
                        sleep(after_error).await;
                        after_error = (after_error * 2).min(Duration::from_secs(15));
                    }
                }
            });
        }
        let certificates: BTreeMap<String, String> =
            serde_json::from_value(replies[1]["Certs"].take()).unwrap();
        assert!(self.kinds.iter().all(|kind| certificates.contains_key(*kind)));
        (Boot::Served { config: replies[0]["nodeConfig"].take(), certificates }, requests)
    }

    /// Requests certificates for `key`, or the node's config if there is no key.
    pub async fn call(&self, key: Option<&Key>) -> (u16, String) {
        self.try_call(key).await.unwrap()
    }

    pub fn body(&self, key: Option<&Key>, challenge: Option<&Challenge>) -> Value {
        let keys = key.map(|key| {
            self.kinds.iter().map(|kind| (*kind, &key.public)).collect::<BTreeMap<_, _>>()
        });
        let ids = key.map(|_| json!({ "kubernetes-ca": "7001", "etcd-clients-ca-cilium": "7002" }));
        let mut body = json!({ "apiVersion": "bootstrap.kops.k8s.io/v1alpha1", "certs": keys, "keypairIDs": ids, "includeNodeConfig": key.is_none() });
        challenge.into_iter().for_each(|challenge| body["challenge"] = challenge.to_json());
        body
    }

    pub async fn send(
        &self,
        line: &str,
        token: &str,
        body: &str,
    ) -> Result<(u16, String), Box<dyn Error + Send + Sync>> {
        let exchange = async {
            let (socket, name) =
                (TcpSocket::new_v4()?, format!("kops-controller.internal.{CLUSTER}"));
            self.address.map_or(Ok(()), |own| socket.bind((own, 0).into()))?;
            let tls = ClientConfig::builder_with_provider(
                nodeproof_system::tls::crypto_provider().into(),
            )
            .with_safe_default_protocol_versions()?;
            let tls = TlsConnector::from(Arc::new(
                tls.with_root_certificates(self.roots.clone()).with_no_client_auth(),
            ));
            let stream = tls
                .connect(ServerName::try_from(name.clone())?, socket.connect(self.server).await?)
                .await?;
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let (method, path) = line.split_once(' ').unwrap();
            let request = hyper::Request::builder()
                .method(method)
                .uri(path)
                .header("host", name)
                .header("authorization", token);
            let reply =
                sender.send_request(request.body(Full::new(Bytes::from(body.to_owned())))?).await?;
            Ok((
                reply.status().as_u16(),
                String::from_utf8(reply.collect().await?.to_bytes().into())?,
            ))
        };
        timeout(REQUEST_TIMEOUT, exchange).await?
    }

    async fn try_call(
        &self,
        key: Option<&Key>,
    ) -> Result<(u16, String), Box<dyn Error + Send + Sync>> {
        let challenge = self.takes_callback.then(Challenge::fresh);
        let mut listener = None;
        if let Some((challenge, address)) = challenge.as_ref().zip(self.address) {
            listener = Some(challenge.listen(address, self.roots.clone()).await.0);
        }
        let body = self.body(key, challenge.as_ref()).to_string();
        let reply = self.send("POST /bootstrap", &(self.token)(body.as_bytes()), &body).await;
        if let Some(mut listener) = listener {
            listener.shutdown().await;
        }
        reply
    }
}
