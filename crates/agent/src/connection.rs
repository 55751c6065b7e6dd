//! Connects to a verifier over TLS. Each connection carries one join.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use nodeproof_protocol::message::{Hello, REPLY_TIMEOUT, Request, StatusQuery, Welcome};
use nodeproof_protocol::{Claim, EXPORTER_LABEL, Exporter, printable};
use rustls::CertificateError;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::{Error, Settings, VERSION, responder, trust};

/// The timeout is short, so that a dead address does not delay trying the next. It allows for one
/// lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The limit is high enough for a large CA bundle.
const MAX_REPLY_BYTES: usize = 1 << 20;

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Connection {
    server: SocketAddr,
    sender: SendRequest<Full<Bytes>>,
    exporter: Exporter,
}

impl Connection {
    pub async fn open(server: SocketAddr, settings: &Settings) -> Result<Self, Error> {
        Self::over(dial(server).await?, server, settings).await
    }

    /// Starts TLS on a socket that is already connected.
    pub async fn over(
        tcp: TcpStream,
        server: SocketAddr,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let (tls, exporter) = secure(tcp, server, settings, None).await?;
        let (sender, driver) =
            handshake(TokioIo::new(tls)).await.map_err(|cause| explain(server, &cause.into()))?;
        tokio::spawn(driver);
        Ok(Self { server, sender, exporter })
    }

    pub fn exporter(&self) -> &Exporter {
        &self.exporter
    }

    /// Sends the hello message. Without a claim, the message only asks for the control plane's
    /// addresses.
    pub async fn hello(
        &mut self,
        settings: &Settings,
        claim: Option<Claim>,
    ) -> Result<Welcome, Error> {
        self.greet(settings, claim, None).await
    }

    pub(crate) async fn greet(
        &mut self,
        settings: &Settings,
        claim: Option<Claim>,
        status_of: Option<StatusQuery>,
    ) -> Result<Welcome, Error> {
        let agent_version = VERSION.parse().expect("a crate's version is a valid agent version");
        let cluster = settings.cluster.clone();
        let is_by_name = claim.as_ref().is_some_and(|claim| {
            matches!(claim, Claim::Inventory { .. }) || claim.provider() == Claim::CLUSTER_API
        });
        let addresses =
            if is_by_name { responder::own_addresses(&settings.listen) } else { Vec::new() };
        let welcome =
            self.ask(&Hello { cluster, agent_version, claim, status_of, addresses }).await?;
        if welcome.control_plane.api_servers.is_empty() {
            return Err(self.failed("it named no API server"));
        }
        Ok(welcome)
    }

    pub async fn ask<R: Request>(&mut self, request: &R) -> Result<R::Reply, Error> {
        let body = serde_json::to_vec(request).expect("every request is a JSON object");
        let (status, body) = self.post(R::PATH, body).await?;
        let unreadable =
            |cause| self.failed(&format!("unreadable reply with status {status}: {cause}"));
        if status == StatusCode::OK {
            return serde_json::from_slice(&body).map_err(unreadable);
        }
        let refused = serde_json::from_slice(&body).map_err(unreadable)?;
        Err(Error::Refused { server: self.server, refused })
    }

    pub async fn post(&mut self, path: &str, body: Vec<u8>) -> Result<(StatusCode, Bytes), Error> {
        let exchange = async {
            let request = hyper::Request::post(path)
                .header("host", self.server.to_string())
                .header("content-type", "application/json")
                .body(Full::from(body))?;
            self.sender.ready().await?;
            let (head, body) = self.sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes();
            Ok::<_, Failure>((head.status, body))
        };
        match timeout(REPLY_TIMEOUT, exchange).await {
            Ok(reply) => {
                reply.map_err(|cause| self.failed(&format!("lost in mid-join, at {path}: {cause}")))
            }
            Err(_) => Err(self.failed(&format!("no reply to {path} in {REPLY_TIMEOUT:?}"))),
        }
    }

    pub(crate) fn failed(&self, cause: &str) -> Error {
        Error::Connection { server: self.server, cause: printable(cause) }
    }
}

pub async fn dial(server: SocketAddr) -> Result<TcpStream, Error> {
    let no_answer = "no answer; check the address, and that its port is allowed from this machine";
    let tcp = match timeout(CONNECT_TIMEOUT, TcpStream::connect(server)).await {
        Ok(Err(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused => {
            Err(io::Error::other("Connection refused; is `nodeproof serve` running there?"))
        }
        Ok(result) => result,
        Err(_) => Err(io::Error::other(no_answer)),
    };
    tcp.map_err(|cause| explain(server, &cause.into()))
}

/// Authenticates the verifier. `protocol` is offered by ALPN.
pub async fn secure(
    tcp: TcpStream,
    server: SocketAddr,
    settings: &Settings,
    protocol: Option<&[u8]>,
) -> Result<(TlsStream<TcpStream>, Exporter), Error> {
    let handshake = async {
        tcp.set_nodelay(true)?;
        let name = ServerName::try_from(settings.cluster.verifier_name())?;
        let mut config = Arc::unwrap_or_clone(trust::client_config(&settings.pins)?);
        config.alpn_protocols.extend(protocol.map(Vec::from));
        let tls = TlsConnector::from(Arc::new(config)).connect(name, tcp);
        let tls =
            timeout(HANDSHAKE_TIMEOUT, tls).await.map_err(|_| "the TLS handshake stalled")??;
        let exporter = tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None)?;
        Ok((tls, exporter.into()))
    };
    handshake.await.map_err(|failure| explain(server, &failure))
}

/// Converts a connection failure into an error. The three reasons for rejecting a verifier's
/// certificate get separate messages, because each has its own fix.
fn explain(server: SocketAddr, failure: &Failure) -> Error {
    let tls = failure.downcast_ref::<io::Error>().and_then(|io| io.get_ref()?.downcast_ref());
    let Some(rustls::Error::InvalidCertificate(problem)) = tls else {
        return Error::Connection { server, cause: failure.to_string() };
    };
    match problem {
        CertificateError::ExpiredContext { .. } | CertificateError::NotValidYetContext { .. } => {
            let now = jiff::Timestamp::now();
            let cause =
                format!("its certificate is not valid at {now:.0}; check this machine's clock");
            Error::Connection { server, cause }
        }
        CertificateError::NotValidForNameContext { .. } => Error::Untrusted {
            server,
            problem: "is not a verifier of this cluster (wrong_cluster). Check --cluster.",
        },
        _ => Error::Untrusted {
            server,
            problem: "has no certificate from the pinned join CA. Check the flags of `join`: \
                      --ca-hash or --ca-cert must name the join CA, not the cluster's CA. If that CA \
                      was replaced, run `join` with the CA pin that `nodeproof check` prints.",
        },
    }
}
