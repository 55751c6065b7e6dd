//! Answers the verifier's callback. An answer is valid only for the responder's own session, and
//! the responder answers any number of times. A probe by a third party therefore learns nothing and
//! cannot use up the answer.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use nodeproof_protocol::Exporter;
use nodeproof_protocol::callback::{self, CHALLENGE_LEN};
use nodeproof_protocol::message::Hello;
use nodeproof_system::socket::{listen_on, socket};
use regex_lite::Regex;
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::{Error, Listen};

const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// Above this limit the oldest connection is dropped, so that idle connections cannot lock the
/// verifier out.
const MAX_CONNECTIONS: usize = 128;

/// Listens until it is stopped or dropped.
pub struct Responder(JoinSet<()>);

/// Reserves the callback port between joins, so that a pod cannot take the port and block a
/// renewal. It accepts no connections. Responders that run as the same user, from the systemd timer
/// or the credential plugin, can still bind the port.
pub struct Reservation {
    _sockets: Vec<Socket>,
    pub port: u16,
}

impl Reservation {
    pub fn new(listen: &Listen, port: u16) -> Result<Self, Error> {
        let reserve = |address| {
            let socket = socket(address)?;
            socket.set_reuse_port(true)?;
            socket.bind(&address.into()).map(|()| socket)
        };
        Ok(Self { _sockets: on_each(listen, port, reserve)?, port })
    }
}

impl Responder {
    pub fn start(listen: &Listen, port: u16, exporter: &Exporter) -> Result<Self, Error> {
        let listeners = on_each(listen, port, |address| {
            let socket = socket(address)?;
            socket.set_reuse_port(true)?;
            listen_on(socket, address)
        })?;
        Ok(Self(listeners.into_iter().map(|listener| serve(listener, exporter.clone())).collect()))
    }

    /// Returns once the port is free again.
    pub async fn stop(mut self) {
        self.0.shutdown().await;
    }
}

/// The pattern must match a whole name, so that `eth0` does not also mean `veth01`.
pub fn interface_pattern(pattern: &str) -> Result<Regex, Error> {
    Regex::new(&format!("^(?:{pattern})$"))
        .map_err(|cause| Error::Usage(format!("--interface {pattern:?}: {cause}")))
}

/// Returns up to `Hello::MAX_ADDRESSES` addresses at which the agent would answer the callback.
pub(crate) fn own_addresses(listen: &Listen) -> Vec<IpAddr> {
    let mut addresses = match listen {
        Listen::Address(address) => vec![*address],
        Listen::Everywhere => addresses_of(".*").unwrap_or_default(),
        Listen::Interfaces(pattern) => addresses_of(pattern).unwrap_or_default(),
    };
    addresses.truncate(Hello::MAX_ADDRESSES);
    addresses
}

fn addresses_of(pattern: &str) -> Result<Vec<IpAddr>, Error> {
    let names = interface_pattern(pattern)?;
    let mut addresses: Vec<_> = if_addrs::get_if_addrs()
        .map_err(|cause| Error::NotYet(format!("cannot list the interfaces: {cause}")))?
        .iter()
        .filter(|interface| names.is_match(&interface.name) && !interface.is_link_local())
        .map(if_addrs::Interface::ip)
        .collect();
    addresses.sort();
    addresses.dedup();
    if addresses.is_empty() {
        return Err(Error::NotYet(format!("no interface that matches {pattern:?} has an address")));
    }
    Ok(addresses)
}

fn on_each<T>(
    listen: &Listen,
    port: u16,
    open: fn(SocketAddr) -> io::Result<T>,
) -> Result<Vec<T>, Error> {
    let bind = |ip| bind(SocketAddr::new(ip, port), open);
    match listen {
        // Where IPv6 is switched off, fall back to IPv4.
        Listen::Everywhere => bind(Ipv6Addr::UNSPECIFIED.into())
            .or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into()))
            .map(|bound| vec![bound]),
        Listen::Address(address) => bind(*address).map(|bound| vec![bound]),
        Listen::Interfaces(pattern) => addresses_of(pattern)?.into_iter().map(bind).collect(),
    }
}

fn bind<T>(address: SocketAddr, open: fn(SocketAddr) -> io::Result<T>) -> Result<T, Error> {
    open(address).map_err(|cause| {
        let hint = match cause.kind() {
            io::ErrorKind::AddrInUse => "; another process or a pod's hostPort holds that port",
            io::ErrorKind::AddrNotAvailable => "; this machine does not have that address",
            _ => "",
        };
        Error::NotYet(format!("cannot listen for the callback on {address}: {cause}{hint}"))
    })
}

async fn serve(listener: TcpListener, exporter: Exporter) {
    let mut connections = JoinSet::new();
    let mut newest = std::collections::VecDeque::<AbortHandle>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if newest.len() == MAX_CONNECTIONS {
            newest.pop_front().inspect(AbortHandle::abort);
        }
        newest
            .push_back(connections.spawn(timeout(READ_TIMEOUT, answer(stream, exporter.clone()))));
        // Yield, so that a challenge that has already arrived is answered before more connections
        // are accepted.
        tokio::task::yield_now().await;
    }
}

async fn answer(mut stream: TcpStream, exporter: Exporter) -> io::Result<()> {
    let mut challenge = [0; CHALLENGE_LEN];
    stream.read_exact(&mut challenge).await?;
    stream.write_all(&callback::answer(&exporter, &challenge)).await
}

#[cfg(test)]
mod tests {
    use nodeproof_protocol::callback::{ANSWER_LEN, Challenge};

    use nodeproof_system::socket::listen;

    use super::*;

    async fn is_answered(address: SocketAddr, exporter: &Exporter) -> bool {
        let (challenge, mut answer) = (Challenge::fresh(exporter), [0; ANSWER_LEN]);
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(&challenge.frame()).await.unwrap();
        stream.read_exact(&mut answer).await.unwrap();
        challenge.is_answered_by(&answer)
    }

    #[tokio::test]
    async fn strangers_neither_get_an_answer_nor_use_the_responder_up() {
        let listener = listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let (address, ours) = (listener.local_addr().unwrap(), Exporter::from([1; 32]));
        tokio::spawn(serve(listener, ours.clone()));

        let mut idle = Vec::new();
        for _ in 0..MAX_CONNECTIONS + 10 {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        assert!(!is_answered(address, &[2; 32].into()).await);
        assert!(is_answered(address, &ours).await);
        assert!(is_answered(address, &ours).await);
        assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0, "the oldest was dropped");
    }

    #[test]
    fn an_interface_pattern_matches_whole_names() {
        let pattern = interface_pattern("eth0|en.*").unwrap();
        assert!(pattern.is_match("eth0") && pattern.is_match("ens5"));
        assert!(!pattern.is_match("veth01") && !pattern.is_match("xen0"));
    }
}
