//! This client joins one step at a time, for tests that play an attacker or stop halfway.

use std::sync::Arc;

use nodeproof_agent::connection::Connection;
use nodeproof_agent::keys::PrivateKey;
use nodeproof_agent::responder::Responder;
use nodeproof_agent::{Error, Listen, Settings};
use nodeproof_protocol::message::{Finish, Grant, Node, Proof, Welcome};
use nodeproof_protocol::{Binding, Claim, Evidence, Keys, Session};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::{CLUSTER, Host, Site};

pub struct Caller {
    pub connection: Connection,
    pub welcome: Welcome,
    session: Session,
    identity: PrivateKey,
    pub client: PrivateKey,
    pub serving: PrivateKey,
}

#[track_caller]
pub fn reason_of<T>(result: Result<T, Error>) -> String {
    match result {
        Err(Error::Refused { refused, .. }) => refused.reason,
        Err(other) => panic!("no refusal, but: {other}"),
        Ok(_) => panic!("it was not refused"),
    }
}

impl Caller {
    pub async fn hello(site: &Site, claim: &str) -> Self {
        let connection = Connection::open(site.server, &site.settings()).await.unwrap();
        Self::hello_on(connection, &site.settings(), claim, PrivateKey::generate()).await.unwrap()
    }

    pub async fn hello_on(
        mut connection: Connection,
        settings: &Settings,
        claim: &str,
        identity: PrivateKey,
    ) -> Result<Self, Error> {
        let claim: Claim = claim.parse().unwrap();
        let welcome = connection.hello(settings, Some(claim.clone())).await?;
        let exporter = connection.exporter().clone();
        let session = Session { cluster: settings.cluster.clone(), claim, exporter };
        let [client, serving] = std::array::from_fn(|_| PrivateKey::generate());
        Ok(Self { connection, welcome, session, identity, client, serving })
    }

    pub fn binding(&self) -> Binding {
        self.session.bind(&self.keys())
    }

    pub fn proof(&self, evidence: Evidence) -> Proof {
        Proof {
            keys: self.keys(),
            evidence,
            signature: self.identity.sign(self.binding()),
            tpm: None,
        }
    }

    /// Answers this session's callback at `host` until the returned value is dropped.
    pub fn listen(&self, host: &Host) -> Responder {
        let (at, port) = (Listen::Address(host.address), self.welcome.callback_port);
        Responder::start(&at, port, &self.session.exporter).unwrap()
    }

    pub async fn claim(&mut self, host: &Host, evidence: Evidence) -> Result<Node, Error> {
        let responder = self.listen(host);
        let node = self.connection.ask(&self.proof(evidence)).await;
        responder.stop().await;
        node.map(|reply| reply.node)
    }

    pub async fn finish(&mut self, node: &Node) -> Result<Grant, Error> {
        self.connection.ask(&self.requests(node)).await
    }

    /// Returns the client and serving certificate requests for `node`.
    pub fn requests(&self, node: &Node) -> Finish {
        let (client_csr, serving_csr) =
            (self.client.request(node), self.serving.serving_request(node));
        Finish {
            client_csr,
            serving_csr,
            labels: Default::default(),
            adoption: None,
            tpm: None,
            rejoins: false,
            has_kubelet: false,
        }
    }

    fn keys(&self) -> Keys {
        let (client, serving) = (self.client.public(), self.serving.public());
        Keys { identity: self.identity.public(), client, serving }
    }
}

impl Site {
    /// Returns settings that are enough to connect. Their machine is a placeholder.
    pub fn settings(&self) -> Settings {
        Settings {
            cluster: CLUSTER.parse().unwrap(),
            servers: vec![self.server],
            pins: vec![self.pin],
            machine: nodeproof_agent::Machine::Inventory { name: "nobody".parse().unwrap() },
            listen: Listen::Everywhere,
            kubelet: Default::default(),
            tpm: None,
        }
    }

    pub fn tls(&self) -> Arc<rustls::ClientConfig> {
        nodeproof_agent::trust::client_config(&[self.pin]).unwrap()
    }

    pub async fn connect(
        &self,
        tls: Arc<rustls::ClientConfig>,
    ) -> tokio_rustls::client::TlsStream<TcpStream> {
        let name = ServerName::try_from(self.settings().cluster.verifier_name()).unwrap();
        let tcp = TcpStream::connect(self.server).await.unwrap();
        TlsConnector::from(tls).connect(name, tcp).await.unwrap()
    }

    /// Sends raw bytes over TLS, and returns all that the verifier sends until it closes.
    pub async fn send(&self, bytes: impl AsRef<[u8]>) -> String {
        let (mut stream, mut reply) = (self.connect(self.tls()).await, Vec::new());
        stream.write_all(bytes.as_ref()).await.unwrap();
        stream.flush().await.unwrap();
        // A close without a TLS alert is reported as an error, but it still ends the reply.
        let _ = stream.read_to_end(&mut reply).await;
        String::from_utf8(reply).unwrap()
    }

    pub async fn get(&self, path: &str) -> String {
        self.send(format!("GET {path} HTTP/1.1\r\nconnection: close\r\n\r\n")).await
    }
}
