//! Gives `reqsign` the verifier's HTTP client and ring, so that it brings neither of its own.

use std::sync::Arc;

use hyper::body::Bytes;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{Context, Error, FileRead, HttpSend, OsEnv, Result};
use reqwest::Client;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use ring::{digest, hmac};
use rustls_pki_types::PrivatePkcs8KeyDer;
use rustls_pki_types::pem::PemObject;
use tokio::sync::Mutex;

use crate::lookup::{Reply, read_secret};

/// It runs no programs, so a credentials file cannot make the verifier execute one.
pub fn context(http: &Client, failure: LastFailure) -> Context {
    Context::new()
        .with_http_send(Http(http.clone(), failure))
        .with_file_read(Files)
        .with_env(OsEnv)
        .with_crypto(Ring)
}

/// Why the latest request failed. `reqsign` leaves the cause out of its errors.
pub type LastFailure = Arc<Mutex<Option<String>>>;

#[derive(Debug)]
struct Http(Client, LastFailure);

impl HttpSend for Http {
    async fn http_send(&self, request: hyper::Request<Bytes>) -> Result<hyper::Response<Bytes>> {
        let (head, body) = request.into_parts();
        let request =
            self.0.request(head.method, head.uri.to_string()).headers(head.headers).body(body);
        let reply = Reply::to(request).await;
        *self.1.lock().await = match &reply {
            Ok(reply) => (!reply.status.is_success()).then(|| reply.failure()),
            Err(error) => Some(error.to_string()),
        };
        let reply = reply.map_err(failed)?;
        hyper::Response::builder().status(reply.status).body(reply.body.into()).map_err(failed)
    }
}

#[derive(Debug)]
struct Files;

impl FileRead for Files {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        read_secret(path.as_ref()).map(String::into_bytes).map_err(failed)
    }
}

#[derive(Debug)]
struct Ring;

impl CryptoProvider for Ring {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        array(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    fn rsa_pkcs1v15_sha256_sign(&self, pem: &[u8], message: &[u8]) -> Result<Vec<u8>> {
        let der = PrivatePkcs8KeyDer::from_pem_slice(pem)
            .map_err(|_| failed("private_key is not PKCS#8 in PEM"))?;
        let key = RsaKeyPair::from_pkcs8(der.secret_pkcs8_der()).map_err(failed)?;
        let mut signature = vec![0; key.public().modulus_len()];
        key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature)
            .map_err(failed)?;
        Ok(signature)
    }
}

fn array<const N: usize>(bytes: impl AsRef<[u8]>) -> Result<[u8; N]> {
    bytes.as_ref().try_into().map_err(failed)
}

fn failed(cause: impl ToString) -> Error {
    Error::unexpected(cause.to_string())
}
