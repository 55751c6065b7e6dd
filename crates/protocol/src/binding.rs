//! The binding: one hash that ties a claim and its keys to one TLS session. The agent signs it and
//! the cloud's evidence carries it, so neither is of any use in another session.

use serde::{Deserialize, Serialize};

use crate::{Claim, ClusterName, Fingerprint, PublicKey, VERSION};

/// The label under which both ends export 32 bytes from the TLS session, with no context.
pub const EXPORTER_LABEL: &[u8] = b"EXPORTER-nodeproof-join";

const BINDING_LABEL: &[u8] = b"nodeproof binding";
const ADOPTION_LABEL: &[u8] = b"nodeproof adoption";

/// A secret that only the two ends of one TLS session know. It has no `Debug`.
#[derive(Clone)]
pub struct Exporter(pub(crate) [u8; 32]);

impl From<[u8; 32]> for Exporter {
    fn from(secret: [u8; 32]) -> Self {
        Self(secret)
    }
}

/// The public keys of one join.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Keys {
    /// The machine's lasting key, which the ledger pins.
    pub identity: PublicKey,
    /// To be certified as the kubelet's client key.
    pub client: PublicKey,
    /// To be certified as the kubelet's serving key.
    pub serving: PublicKey,
}

/// What both ends know once `hello` is done.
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
        let parts: [&[u8]; 9] = [
            BINDING_LABEL,
            &VERSION.to_be_bytes(),
            self.cluster.as_str().as_bytes(),
            self.claim.provider().as_bytes(),
            claim.as_bytes(),
            &self.exporter.0,
            keys.identity.spki(),
            keys.client.spki(),
            keys.serving.spki(),
        ];
        let mut input = Vec::new();
        for part in parts {
            input.extend((part.len() as u64).to_be_bytes());
            input.extend(part);
        }
        Binding(Fingerprint::of(&input))
    }
}

impl Binding {
    pub fn as_bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }

    /// What a kubelet's key signs to have its Node adopted. The label keeps that signature from
    /// meaning anything in TLS or in a certificate request.
    pub fn for_adoption(&self) -> Vec<u8> {
        [ADOPTION_LABEL, self.as_bytes()].concat()
    }

    pub fn hex(&self) -> String {
        self.0.hex()
    }
}
