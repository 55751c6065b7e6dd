//! Plain HTTP to a metadata service: by IP address, with no proxy and no redirects.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Bytes;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// Most clouds serve metadata at this address.
pub const LINK_LOCAL: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)), 80);

/// OpenStack and Hetzner also serve metadata at this address, for machines without IPv4.
pub const LINK_LOCAL_IPV6: SocketAddr =
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0xa9fe, 0xa9fe)), 80);
/// The service is one hop away, so a connection succeeds at once or not at all.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The service may have to ask another one for a token or a signature. The limit stays below the
/// ten seconds for which the verifier waits.
const REPLY_TIMEOUT: Duration = Duration::from_secs(6);
/// OpenStack's `meta_data.json`, the largest item that is read, has all of a server's keys and
/// metadata.
const MAX_BYTES: usize = 256 * 1024;

/// The reason why the machine cannot identify itself yet. Early in a boot, any of these errors can
/// be temporary.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no metadata service answers: {0}")]
    Unreachable(String),
    #[error("the metadata service answered {status} for {path}{hint}")]
    Status { status: StatusCode, path: String, hint: &'static str },
    // The message never includes the content, which may be a secret.
    #[error("the metadata service sent something unexpected for {path}")]
    Malformed { path: String },
    #[error("the verifier named no STS host")]
    NoStsHost,
}

impl Error {
    pub fn malformed(path: &str) -> Self {
        Self::Malformed { path: without_query(path) }
    }

    /// Adds a hint to a 404 error that explains what it means for this path.
    pub fn with_not_found_hint(self, hint: &'static str) -> Self {
        match self {
            Self::Status { status: status @ StatusCode::NOT_FOUND, path, .. } => {
                Self::Status { status, path, hint }
            }
            other => other,
        }
    }
}

/// A metadata service. Requests go to the first of these addresses that answers.
pub struct Metadata(pub Vec<SocketAddr>);

type Headers<'a> = &'a [(&'a str, &'a str)];

impl Metadata {
    pub async fn get(&self, path: &str, headers: Headers<'_>) -> Result<String, Error> {
        self.ask(Method::GET, path, headers).await
    }

    pub async fn put(&self, path: &str, headers: Headers<'_>) -> Result<String, Error> {
        self.ask(Method::PUT, path, headers).await
    }

    pub async fn json<T: DeserializeOwned>(
        &self,
        path: &str,
        headers: Headers<'_>,
    ) -> Result<T, Error> {
        serde_json::from_str(&self.get(path, headers).await?).map_err(|_| Error::malformed(path))
    }

    async fn ask(&self, method: Method, path: &str, headers: Headers<'_>) -> Result<String, Error> {
        let mut unreachable_causes = Vec::new();
        for &endpoint in &self.0 {
            match fetch(endpoint, method.clone(), path, headers).await {
                Ok((StatusCode::OK, body)) => return Ok(body),
                Ok((status, _)) => {
                    return Err(Error::Status { status, path: without_query(path), hint: "" });
                }
                Err(Error::Unreachable(cause)) => unreachable_causes.push(cause),
                Err(other) => return Err(other),
            }
        }
        Err(Error::Unreachable(unreachable_causes.join("; ")))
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
        let stream =
            timeout(CONNECT_TIMEOUT, TcpStream::connect(on_default_interface(endpoint))).await;
        let stream = stream.map_err(|_| format!("no connection within {CONNECT_TIMEOUT:?}"))??;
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
        Err(_) => Err(Error::Unreachable(format!("{endpoint}: no reply within {REPLY_TIMEOUT:?}"))),
    }
}

/// Removes the query, which contains the binding and would make the error message differ on each
/// retry.
fn without_query(path: &str) -> String {
    path.split('?').next().unwrap_or_default().into()
}

/// Gives a link-local IPv6 address the interface of the default route. Such an address needs an
/// interface, and on any other interface a pod could answer.
fn on_default_interface(mut endpoint: SocketAddr) -> SocketAddr {
    if let SocketAddr::V6(address) = &mut endpoint
        && address.ip().is_unicast_link_local()
    {
        let read = |name| {
            std::fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default()
        };
        address
            .set_scope_id(default_interface(&read("ipv6_route"), &read("if_inet6")).unwrap_or(0));
    }
    endpoint
}

/// Returns the index of the default route's interface, given the kernel's tables of IPv6 routes and
/// addresses.
fn default_interface(routes: &str, addresses: &str) -> Option<u32> {
    let default = |line| match Vec::from_iter(str::split_whitespace(line))[..] {
        [_, "00", _, _, _, metric, .., name] if name != "lo" => Some((metric, name)),
        _ => None,
    };
    let (_, name) = routes.lines().filter_map(default).min()?;
    let own = addresses.lines().find(|line| line.split_whitespace().last() == Some(name))?;
    u32::from_str_radix(own.split_whitespace().nth(1)?, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_local_service_is_asked_only_on_the_interface_of_the_best_default_route() {
        let route = |length, metric, name| {
            format!(
                "{0} {length} {0} 00 {0} {metric} 00000001 00000000 00000003 {name}\n",
                "0".repeat(32)
            )
        };
        let others = [route("40", "00000100", "veth1"), route("00", "ffffffff", "lo")].concat();
        let defaults = [route("00", "00000800", "eth1"), route("00", "00000400", "eth0")].concat();
        let addresses = "fe80 03 40 20 80 eth1\nfe80 1a 40 20 80 eth0\nfe80 04 40 20 80 veth1\n";
        assert_eq!(default_interface(&format!("{others}{defaults}"), addresses), Some(26));
        assert_eq!(default_interface(&others, addresses), None);
    }
}
