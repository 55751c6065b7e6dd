//! The agent's private keys are ECDSA P-256 keys that are generated on this machine and never leave
//! it.

use nodeproof_protocol::message::Node;
use nodeproof_protocol::{Binding, Bytes, PublicKey};
use rcgen::{
    CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData, SanType, SigningKey,
};

/// Signing with P-256 fails only when the system has no random source.
const NO_RANDOM: &str = "the system has no random source";

pub struct PrivateKey {
    pair: KeyPair,
    public: PublicKey,
}

impl PrivateKey {
    pub fn generate() -> Self {
        let pair = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect(NO_RANDOM);
        Self::new(pair).expect("a new P-256 key is a P-256 key")
    }

    pub fn from_pem(pem: &str) -> Option<Self> {
        Self::new(KeyPair::from_pem(pem).ok()?)
    }

    fn new(pair: KeyPair) -> Option<Self> {
        Some(Self { public: Bytes(pair.subject_public_key_info()).try_into().ok()?, pair })
    }

    pub fn public(&self) -> PublicKey {
        self.public.clone()
    }

    pub fn pem(&self) -> String {
        self.pair.serialize_pem()
    }

    pub fn sign(&self, binding: Binding) -> Bytes {
        Bytes(self.pair.sign(binding.as_bytes()).expect(NO_RANDOM))
    }

    /// Returns a CSR with the subject that Kubernetes expects for this node.
    pub fn request(&self, node: &Node) -> Bytes {
        self.request_for(node, Vec::new())
    }

    /// Returns a CSR that also has the node's DNS names and addresses, for a signer that copies
    /// them into the certificate.
    pub fn serving_request(&self, node: &Node) -> Bytes {
        let names = node.dns_names.iter().filter_map(|name| name.as_str().try_into().ok());
        let addresses = node.addresses.iter().copied().map(SanType::IpAddress);
        self.request_for(node, names.map(SanType::DnsName).chain(addresses).collect())
    }

    fn request_for(&self, node: &Node, names: Vec<SanType>) -> Bytes {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name = DistinguishedName::new();
        parameters.distinguished_name.push(DnType::OrganizationName, Node::KUBERNETES_GROUP);
        parameters.distinguished_name.push(DnType::CommonName, node.kubernetes_user());
        parameters.subject_alt_names = names;
        Bytes(parameters.serialize_request(&self.pair).expect(NO_RANDOM).der().to_vec())
    }
}
