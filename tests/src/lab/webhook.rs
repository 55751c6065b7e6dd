//! Calls a verifier's webhooks as the API server does: on one connection that stays open.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use rustls::{ClientConnection, StreamOwned};
use serde_json::Value;

use crate::Site;

pub struct Webhook(BufReader<StreamOwned<ClientConnection, TcpStream>>);

impl Webhook {
    pub fn connect(site: &Site) -> Self {
        let _visit = site.host.visit();
        let tcp = TcpStream::connect((Ipv4Addr::LOCALHOST, 3990)).unwrap();
        tcp.set_nodelay(true).unwrap();
        let tls = ClientConnection::new(site.tls(), Ipv4Addr::LOCALHOST.into()).unwrap();
        Self(BufReader::new(StreamOwned::new(tls, tcp)))
    }

    /// Returns the reply, which is null if it is not a review, and how long the call took.
    pub fn ask(&mut self, path: &str, body: &str) -> (Value, Duration) {
        let request = format!(
            "POST {path} HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        let start = Instant::now();
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let head = self.0.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let length =
            head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).last();
        let mut reply = vec![0; length.unwrap()];
        self.0.read_exact(&mut reply).unwrap();
        let took = start.elapsed();
        (serde_json::from_slice(&reply).unwrap_or_default(), took)
    }
}
