//! The binding is one hash that ties a claim and its keys to one TLS session. The agent signs the
//! binding and the cloud's evidence carries it, so neither the signature nor the evidence can be
//! replayed in another session.

use serde::{Deserialize, Serialize};

use crate::NodeName;
use crate::{Claim, ClusterName, Fingerprint, PublicKey, VERSION};

/// The label under which both ends export 32 bytes from the TLS session, with no context.
pub const EXPORTER_LABEL: &[u8] = b"EXPORTER-nodeproof-join";

const BINDING_LABEL: &[u8] = b"nodeproof binding";
const ATTESTATION_LABEL: &[u8] = b"nodeproof attestation";
const QUOTE_LABEL: &[u8] = b"nodeproof quote";
const ADOPTION_LABEL: &[u8] = b"nodeproof adoption";

/// A secret that only the two ends of one TLS session know. It has no `Debug`, so that it cannot be
/// logged.
#[derive(Clone)]
pub struct Exporter(pub(crate) [u8; 32]);

impl From<[u8; 32]> for Exporter {
    fn from(secret: [u8; 32]) -> Self {
        Self(secret)
    }
}

/// The public keys of one join.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Keys {
    /// The machine's long-lived key, which its registration in the ledger records.
    pub identity: PublicKey,
    /// The key for the kubelet's client certificate.
    pub client: PublicKey,
    /// The key for the kubelet's serving certificate.
    pub serving: PublicKey,
}

/// The facts that both ends share after the `hello` request.
#[derive(Clone)]
pub struct Session {
    pub cluster: ClusterName,
    pub claim: Claim,
    pub exporter: Exporter,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Binding(Fingerprint);

impl Session {
    pub fn bind(&self, keys: &Keys) -> Binding {
        let claim = self.claim.to_string();
        Binding::of(&[
            BINDING_LABEL,
            &VERSION.to_be_bytes(),
            self.cluster.as_str().as_bytes(),
            self.claim.provider().as_bytes(),
            claim.as_bytes(),
            &self.exporter.0,
            keys.identity.spki(),
            keys.client.spki(),
            keys.serving.spki(),
        ])
    }
}

impl Binding {
    /// Ties a session of continuous attestation to its TLS session and to the machine's identity key.
    pub fn of_attestation(
        cluster: &ClusterName,
        node: &NodeName,
        identity: &PublicKey,
        exporter: &Exporter,
    ) -> Self {
        Self::of(&[
            ATTESTATION_LABEL,
            cluster.as_str().as_bytes(),
            node.as_str().as_bytes(),
            &exporter.0,
            identity.spki(),
        ])
    }

    /// Returns the qualifying data of the quote that answers this nonce.
    #[must_use]
    pub fn for_quote(&self, nonce: &[u8]) -> Self {
        Self::of(&[QUOTE_LABEL, self.as_bytes(), nonce])
    }

    fn of(parts: &[&[u8]]) -> Self {
        let mut input = Vec::new();
        for part in parts {
            input.extend((part.len() as u64).to_be_bytes());
            input.extend(*part);
        }
        Self(Fingerprint::of(&input))
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }

    /// Returns the message that a kubelet's key signs to have its Node adopted. The label keeps the
    /// signature from being valid in TLS or in a certificate request.
    pub fn for_adoption(&self) -> Vec<u8> {
        [ADOPTION_LABEL, self.as_bytes()].concat()
    }

    pub fn hex(&self) -> String {
        self.0.hex()
    }
}
