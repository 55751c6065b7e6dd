//! Defines the body of `POST /bootstrap` and its reply.

use std::collections::BTreeMap;

use nodeproof_decision::Refusal;
use nodeproof_protocol::{Bytes, Fingerprint, printable};
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use x509_parser::public_key::PublicKey;

use crate::Kind;

/// A request with five keys and a challenge is about 5 KiB.
pub const MAX_REQUEST_BYTES: usize = 32 * 1024;
const API_VERSION: &str = "bootstrap.kops.k8s.io/v1alpha1";

pub struct Request {
    pub wanted: RequestKind,
    pub challenge: Option<Challenge>,
    /// The hash of the request body, which a signed token must match.
    pub hash: Fingerprint,
}

/// What nodeup asks for. It makes one call for its config and another for its certificates.
pub enum RequestKind {
    Config,
    Certificates {
        /// Each key is a SubjectPublicKeyInfo. Nothing proves that the caller holds the private
        /// keys.
        keys: BTreeMap<Kind, Vec<u8>>,
        /// Maps each CA's name to the ID of the key pair that the node expects the CA to sign with.
        keypair_ids: BTreeMap<String, String>,
    },
}

/// nodeup's callback challenge. It holds a secret, so it has no `Debug`. The `endpoint` that nodeup
/// sends with it is never read.
#[derive(Deserialize)]
pub struct Challenge {
    /// The certificate with which nodeup serves the callback, in PEM.
    pub ca: Bytes,
    #[serde(rename = "challengeID")]
    pub id: String,
    #[serde(rename = "challengeSecret")]
    pub secret: Bytes,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Body {
    api_version: String,
    certs: Option<BTreeMap<Kind, String>>,
    #[serde(rename = "keypairIDs")]
    keypair_ids: Option<BTreeMap<String, String>>,
    #[serde(default)]
    include_node_config: bool,
    challenge: Option<Challenge>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    /// The certificates, in PEM. This field is never deserialized, because another server's
    /// certificates must not be passed on through the verifier.
    #[serde(rename = "Certs", skip_serializing_if = "BTreeMap::is_empty", skip_deserializing)]
    pub certificates: BTreeMap<Kind, String>,
    #[serde(rename = "nodeConfig", skip_serializing_if = "Option::is_none")]
    pub config: Option<NodeConfig>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeConfig {
    /// nodeup checks the hash of this config, so it must be the file's exact bytes.
    pub nodeup_config: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_secrets: BTreeMap<String, Bytes>,
}

impl NodeConfig {
    #[must_use]
    pub fn without_secrets(self) -> Self {
        Self { node_secrets: BTreeMap::new(), ..self }
    }
}

impl Request {
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let bad = |problem: &str| Refusal::BadRequest(printable(problem));
        let body: Body = serde_json::from_slice(bytes)
            .map_err(|cause| bad(&format!("failed to decode: {cause}")))?;
        if body.api_version != API_VERSION {
            return Err(bad("unexpected APIVersion"));
        }
        let read = |(kind, pem): (Kind, String)| match public_key(&pem) {
            Some(key) => Ok((kind, key)),
            None => Err(bad(&format!(
                "failed to issue {:?}: the key is not RSA of 2048 bits or more, or ECDSA, in PEM",
                kind.name()
            ))),
        };
        let keys: BTreeMap<_, _> =
            body.certs.into_iter().flatten().map(read).collect::<Result<_, _>>()?;
        let wanted = match (body.include_node_config, keys.is_empty()) {
            (true, true) => RequestKind::Config,
            (false, false) => RequestKind::Certificates {
                keys,
                keypair_ids: body.keypair_ids.unwrap_or_default(),
            },
            _ => return Err(bad("ask for the config or for certificates, as nodeup does")),
        };
        Ok(Self { wanted, challenge: body.challenge, hash: Fingerprint::of(bytes) })
    }

    /// Returns the keys that nodeup wants certificates for.
    pub fn keys(&self) -> impl Iterator<Item = (Kind, &[u8])> {
        let keys = match &self.wanted {
            RequestKind::Certificates { keys, .. } => Some(keys),
            RequestKind::Config => None,
        };
        keys.into_iter().flatten().map(|(kind, key)| (*kind, key.as_slice()))
    }

    /// Returns a hash of the requested keys. Unlike the hash of the body, which covers the
    /// challenge, it stays the same when nodeup retries.
    pub fn hash_of_keys(&self) -> Option<Fingerprint> {
        let lines =
            self.keys().map(|(kind, key)| format!("{} {}\n", kind.name(), Fingerprint::of(key)));
        Some(String::from_iter(lines))
            .filter(|text| !text.is_empty())
            .map(|text| Fingerprint::of(text.as_bytes()))
    }
}

impl Reply {
    /// Returns the reply as JSON with a trailing newline, as Go's encoder writes it.
    pub fn to_line(&self) -> String {
        serde_json::to_string(self).unwrap_or_default() + "\n"
    }
}

/// Returns the key in DER if it is strong enough. The PEM label is ignored, because nodeup labels
/// every kind of key `RSA PUBLIC KEY`.
fn public_key(text: &str) -> Option<Vec<u8>> {
    let der = pem::parse(text).ok()?.into_contents();
    let ([], key) = SubjectPublicKeyInfo::from_der(&der).ok()? else { return None };
    let is_strong = match key.parsed().ok()? {
        PublicKey::RSA(key) => key.key_size() > 2040,
        PublicKey::EC(point) => matches!(point.key_size(), 256 | 384),
        _ => false,
    };
    is_strong.then_some(der)
}
