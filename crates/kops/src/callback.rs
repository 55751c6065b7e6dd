//! Makes the gRPC callback to nodeup, which `proto/kops-callback.proto` describes. It dials only
//! the target that the `decision` crate chose.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use hyper::http::uri::PathAndQuery;
use hyper_util::rt::{TokioExecutor, TokioIo};
use nodeproof_decision::Refusal;
use nodeproof_decision::kops::KopsCallback;
use nodeproof_protocol::{ClusterName, printable};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::Challenge;

const METHOD: &str = "/kops.bootstrap.v1.CallbackService/Challenge";
/// A valid answer has 34 bytes.
const MAX_ANSWER_BYTES: usize = 1024;

#[derive(Clone, PartialEq, prost::Message)]
struct ChallengeRequest {
    #[prost(string, tag = "1")]
    challenge_id: String,
    #[prost(bytes = "vec", tag = "2")]
    challenge_random: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct ChallengeResponse {
    #[prost(bytes = "vec", tag = "1")]
    challenge_response: Vec<u8>,
}

pub struct Dialer {
    pub cluster: ClusterName,
    pub crypto: Arc<CryptoProvider>,
    pub timeout: Duration,
}

impl Dialer {
    /// Returns the common name that nodeup requires in the verifier's client certificate, which the
    /// cluster's CA must sign.
    pub fn own_name(&self) -> String {
        format!("kops-controller.{}", self.cluster)
    }

    /// Calls nodeup and returns its answer, which the caller must still check.
    pub async fn dial(
        &self,
        callback: &KopsCallback,
        challenge: &Challenge,
        own: Arc<CertifiedKey>,
    ) -> Result<Vec<u8>, Refusal> {
        let dialed = callback.target().address();
        match tokio::time::timeout(self.timeout, self.call(callback, challenge, own)).await {
            Ok(answer) => answer.map_err(|cause| match is_certificate_mismatch(&*cause) {
                true => Refusal::CallbackMismatch { dialed },
                false => Refusal::CallbackFailed { dialed, cause: printable(&cause.to_string()) },
            }),
            Err(_) => Err(Refusal::CallbackTimedOut { dialed, waited: self.timeout }),
        }
    }

    async fn call(
        &self,
        callback: &KopsCallback,
        challenge: &Challenge,
        own: Arc<CertifiedKey>,
    ) -> Result<Vec<u8>, Box<dyn Error + Send + Sync>> {
        let expected = ExactCertificateVerifier(
            CertificateDer::from_pem_slice(&challenge.ca.0)?,
            self.crypto.signature_verification_algorithms,
        );
        let mut tls = ClientConfig::builder_with_provider(self.crypto.clone())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(expected))
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        tls.alpn_protocols = vec![b"h2".into()];
        let name = format!("challenge-server.{}", self.cluster);

        let tcp = TcpStream::connect(callback.target().address()).await?;
        tcp.set_nodelay(true)?;
        let stream = TlsConnector::from(Arc::new(tls))
            .connect(ServerName::try_from(name.clone())?, tcp)
            .await?;
        let (sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
                .await?;
        let service = tower::service_fn(move |request: hyper::Request<tonic::body::Body>| {
            sender.clone().send_request(request)
        });
        let mut grpc =
            tonic::client::Grpc::with_origin(service, format!("https://{name}").parse()?)
                .max_decoding_message_size(MAX_ANSWER_BYTES);

        let request = ChallengeRequest {
            challenge_id: challenge.id.clone(),
            challenge_random: callback.random().into(),
        };
        let codec = tonic_prost::ProstCodec::<_, ChallengeResponse>::default();
        let mut answer = std::pin::pin!(grpc.unary(
            tonic::Request::new(request),
            PathAndQuery::from_static(METHOD),
            codec
        ));
        // The connection is driven here, so that it ends with this call.
        let answer = tokio::select! {
            answer = &mut answer => answer,
            _ = connection => answer.await,
        };
        Ok(answer?.into_inner().challenge_response)
    }
}

/// Returns whether the peer showed an unexpected certificate. In that case another machine's nodeup
/// has answered, so the cause is not a firewall.
fn is_certificate_mismatch(cause: &(dyn Error + 'static)) -> bool {
    let inner = cause.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref);
    matches!(
        inner.and_then(|inner| inner.downcast_ref()),
        Some(rustls::Error::InvalidCertificate(_))
    )
}

/// Accepts only the exact certificate that came in the request. The caller made that certificate,
/// so its dates and names prove nothing and are not checked.
#[derive(Debug)]
struct ExactCertificateVerifier(CertificateDer<'static>, WebPkiSupportedAlgorithms);

impl ServerCertVerifier for ExactCertificateVerifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if *shown == self.0 {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(CertificateError::UnknownIssuer.into())
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.1)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use protox::prost_reflect::DynamicMessage;

    use super::*;

    #[test]
    fn the_proto_file_describes_this_call() {
        let mut compiler =
            protox::Compiler::new([concat!(env!("CARGO_MANIFEST_DIR"), "/../../proto")]).unwrap();
        let service = compiler
            .open_file("kops-callback.proto")
            .unwrap()
            .descriptor_pool()
            .services()
            .next()
            .unwrap();
        let method = service.methods().next().unwrap();
        assert_eq!(format!("/{}/{}", service.full_name(), method.name()), METHOD);

        let request = ChallengeRequest { challenge_id: "id".into(), challenge_random: vec![1] }
            .encode_to_vec();
        let request = DynamicMessage::decode(method.input(), &request[..]).unwrap();
        assert_eq!(request.get_field_by_name("challenge_id").unwrap().as_str(), Some("id"));
        assert!(request.has_field_by_name("challenge_random"));
        let response = ChallengeResponse { challenge_response: vec![2] }.encode_to_vec();
        assert!(
            DynamicMessage::decode(method.output(), &response[..])
                .unwrap()
                .has_field_by_name("challenge_response")
        );
    }
}
