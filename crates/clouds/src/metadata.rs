//! Plain HTTP to a metadata service: by IP address, with no proxy and no redirects.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// Where most clouds have it.
pub const LINK_LOCAL: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)), 80);

/// The service is one hop away, and is there at once or not at all.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// It may have to ask elsewhere for a token or a signature. The verifier waits for ten seconds.
const REPLY_TIMEOUT: Duration = Duration::from_secs(6);
/// OpenStack's item, the largest that we read, has all of a server's keys and metadata.
const MAX_BYTES: usize = 256 * 1024;

/// Why the machine cannot say who it is yet. Early in a boot, any of these can pass.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no metadata service answers: {0}")]
    Unreachable(String),
    #[error("the metadata service answered {status} for {path}{hint}")]
    Status { status: StatusCode, path: String, hint: &'static str },
    // Never with the content, which may be a secret.
    #[error("the metadata service sent something unexpected for {path}")]
    Malformed { path: String },
}

impl Error {
    pub(crate) fn malformed(path: &str) -> Self {
        Self::Malformed { path: without_query(path) }
    }

    /// Says what a 404 means here.
    pub(crate) fn if_missing(self, hint: &'static str) -> Self {
        match self {
            Self::Status { status: status @ StatusCode::NOT_FOUND, path, .. } => {
                Self::Status { status, path, hint }
            }
            other => other,
        }
    }
}

/// A service, at the first of these addresses that answers.
pub struct Metadata(pub Vec<SocketAddr>);

type Headers<'a> = &'a [(&'a str, &'a str)];

impl Metadata {
    pub(crate) async fn get(&self, path: &str, headers: Headers<'_>) -> Result<String, Error> {
        self.ask(Method::GET, path, headers).await
    }

    pub(crate) async fn put(&self, path: &str, headers: Headers<'_>) -> Result<String, Error> {
        self.ask(Method::PUT, path, headers).await
    }

    pub(crate) async fn json<T: DeserializeOwned>(
        &self,
        path: &str,
        headers: Headers<'_>,
    ) -> Result<T, Error> {
        serde_json::from_str(&self.get(path, headers).await?).map_err(|_| Error::malformed(path))
    }

    async fn ask(&self, method: Method, path: &str, headers: Headers<'_>) -> Result<String, Error> {
        let mut silent = Vec::new();
        for &endpoint in &self.0 {
            match fetch(endpoint, method.clone(), path, headers).await {
                Ok((StatusCode::OK, body)) => return Ok(body),
                Ok((status, _)) => {
                    return Err(Error::Status { status, path: without_query(path), hint: "" });
                }
                Err(Error::Unreachable(cause)) => silent.push(cause),
                Err(other) => return Err(other),
            }
        }
        Err(Error::Unreachable(silent.join("; ")))
    }
}

pub(crate) async fn fetch(
    endpoint: SocketAddr,
    method: Method,
    path: &str,
    headers: Headers<'_>,
) -> Result<(StatusCode, String), Error> {
    let exchange = async {
        let mut request = Request::builder().method(method).uri(path);
        let host = endpoint.to_string();
        let fixed = [("host", host.strip_suffix(":80").unwrap_or(&host)), ("content-length", "0")];
        for (name, value) in fixed.iter().chain(headers) {
            request = request.header(*name, *value);
        }
        let request = request.body(Empty::<Bytes>::new())?;
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(endpoint)).await;
        let stream = stream.map_err(|_| format!("silent for {CONNECT_TIMEOUT:?}"))??;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_BYTES).collect().await?.to_bytes();
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>((head.status, body))
    };
    match timeout(REPLY_TIMEOUT, exchange).await {
        Ok(Ok((status, body))) => Ok((status, String::from_utf8_lossy(&body).into_owned())),
        Ok(Err(cause)) => Err(Error::Unreachable(format!("{endpoint}: {cause}"))),
        Err(_) => Err(Error::Unreachable(format!("{endpoint}: silent for {REPLY_TIMEOUT:?}"))),
    }
}

/// A query has the binding, and would make each retry's message a new one.
fn without_query(path: &str) -> String {
    path.split('?').next().unwrap_or_default().into()
}
