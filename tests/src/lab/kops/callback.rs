//! Implements nodeup's side of the callback on plain HTTP/2, sharing no gRPC code with the
//! verifier.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nodeproof_protocol::{CALLBACK_PORT, Fingerprint, random};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::CLUSTER;

#[derive(Clone)]
pub struct Challenge {
    pub id: String,
    pub secret: Vec<u8>,
    /// The certificate and the key are in PEM.
    pub certificate: String,
    pub key: String,
}

/// This records one call as it was received.
#[derive(Clone)]
pub struct Heard {
    pub url: String,
    pub server_name: String,
    pub message: Vec<u8>,
}

impl Challenge {
    pub fn fresh() -> Self {
        let own =
            rcgen::generate_simple_self_signed([format!("challenge-server.{CLUSTER}")]).unwrap();
        Self {
            id: hex::encode(random::<16>()),
            secret: random::<16>().into(),
            certificate: own.cert.pem(),
            key: own.signing_key.serialize_pem(),
        }
    }

    pub fn to_json(&self) -> Value {
        let bytes = |bytes: &[u8]| nodeproof_protocol::Bytes(bytes.into());
        json!({ "endpoint": "[::]:3987", "ca": bytes(self.certificate.as_bytes()), "challengeID": self.id, "challengeSecret": bytes(&self.secret) })
    }

    /// Answers one call while the task lives. The caller needs a certificate with the controller's
    /// name, issued by `roots`.
    pub async fn listen(
        &self,
        address: IpAddr,
        roots: Arc<RootCertStore>,
    ) -> (JoinSet<()>, Arc<Mutex<Option<Heard>>>) {
        let crypto = Arc::new(nodeproof_system::tls::crypto_provider());
        let callers =
            WebPkiClientVerifier::builder_with_provider(roots, crypto.clone()).build().unwrap();
        let (chain, key) = (
            CertificateDer::from_pem_slice(self.certificate.as_bytes()),
            PrivateKeyDer::from_pem_slice(self.key.as_bytes()),
        );
        let config = ServerConfig::builder_with_provider(crypto)
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut config = config
            .with_client_cert_verifier(callers)
            .with_single_cert(vec![chain.unwrap()], key.unwrap())
            .unwrap();
        config.alpn_protocols = vec![b"h2".into()];

        let (listener, heard, mut task) = (
            TcpListener::bind((address, CALLBACK_PORT)).await.unwrap(),
            Arc::new(Mutex::new(None)),
            JoinSet::new(),
        );
        let (challenge, first, tls) =
            (self.clone(), heard.clone(), TlsAcceptor::from(Arc::new(config)));
        task.spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                let Ok(stream) = tls.accept(tcp).await else { continue };
                let session = stream.get_ref().1;
                let (_, caller) =
                    x509_parser::parse_x509_certificate(&session.peer_certificates().unwrap()[0])
                        .unwrap();
                assert_eq!(
                    (caller.subject().to_string(), session.alpn_protocol()),
                    (format!("CN=kops-controller.{CLUSTER}"), Some(&b"h2"[..]))
                );
                let name = session.server_name().unwrap().to_owned();
                let answer = service_fn(|request| {
                    challenge.clone().answer(request, name.clone(), first.clone())
                });
                let _ = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), answer)
                    .await;
            }
        });
        (task, heard)
    }

    async fn answer(
        self,
        request: Request<Incoming>,
        server_name: String,
        heard: Arc<Mutex<Option<Heard>>>,
    ) -> Result<Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>>, Infallible>
    {
        assert_eq!(request.headers()["content-type"], "application/grpc");
        let url = request.uri().to_string();
        let message = request.collect().await.unwrap().to_bytes()[5..].to_vec();
        let random = message
            .strip_prefix(&*[b"\x0a\x20", self.id.as_bytes(), b"\x12\x10"].concat())
            .map(<[u8]>::to_vec);
        let is_first = heard.lock().unwrap().replace(Heard { url, server_name, message }).is_none();
        let (status, body) = match random.filter(|_| is_first) {
            Some(random) => (
                "0",
                [
                    b"\0\0\0\0\x22\x0a\x20",
                    &Fingerprint::of(&[self.secret, random].concat()).as_bytes()[..],
                ]
                .concat(),
            ),
            None => ("5", Vec::new()),
        };
        let trailers =
            HeaderMap::from_iter([("grpc-status".parse().unwrap(), status.parse().unwrap())]);
        let body = Full::from(body).with_trailers(std::future::ready(Some(Ok(trailers))));
        Ok(Response::builder().header("content-type", "application/grpc").body(body).unwrap())
    }
}
