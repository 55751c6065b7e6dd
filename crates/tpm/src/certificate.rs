//! Verifies endorsement key (EK) certificates. These certificates cannot be replaced, and Web PKI
//! verifiers refuse many of them: for an empty subject, a critical alternative name that is only a
//! directory name, a name that is not in DER order, or a trust anchor that is not self-signed.
//! Signatures are checked over the original bytes.

use jiff::Timestamp;
use nodeproof_protocol::Bytes;
use serde::{Deserialize, Serialize};
use x509_parser::certificate::X509Certificate;
use x509_parser::error::X509Error;
use x509_parser::extensions::ParsedExtension as Parsed;
use x509_parser::oid_registry::{
    OID_EC_P256, OID_NIST_EC_P384, OID_NIST_EC_P521, OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA,
    OID_SIG_ECDSA_WITH_SHA256, OID_SIG_ECDSA_WITH_SHA384, OID_SIG_ECDSA_WITH_SHA512,
};
use x509_parser::x509::X509Name;

use crate::{Hash, Key, Result, ensure, error};

/// The longest known chain, Intel's, has five intermediates.
const MAX_INTERMEDIATES: usize = 8;
const MAX_CERTIFICATE_BYTES: usize = 8192;
/// This limit bounds the search for a chain, whatever intermediates the caller sends.
const MAX_SIGNATURE_CHECKS: usize = 32;

/// The manufacturers' certificates that an operator trusts, in DER.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Roots {
    anchors: Vec<Bytes>,
    allows_expired: bool,
}

struct Search<'a> {
    anchors: &'a [X509Certificate<'a>],
    intermediates: &'a [X509Certificate<'a>],
    /// The current time, or `None` if validity periods are ignored.
    now: Option<Timestamp>,
    checks_left: usize,
    /// The reason why the best candidate for an issuer was rejected.
    problem: Option<crate::Error>,
}

impl Roots {
    pub fn new(anchors: Vec<Vec<u8>>, allows_expired: bool) -> Result<Self> {
        anchors.iter().try_for_each(|der| parse(der).map(drop))?;
        Ok(Self { anchors: anchors.into_iter().map(Bytes).collect(), allows_expired })
    }

    /// Checks that `certificate` is for `key` and chains to a root. `certificate` is as the TPM
    /// stores it in NV memory. `intermediates` is concatenated DER, and is not trusted.
    pub fn check(
        &self,
        key: &Key,
        certificate: &[u8],
        intermediates: &[u8],
        now: Timestamp,
    ) -> Result<()> {
        let leaf = parse(certificate)?;
        ensure!(
            Key::from_spki(leaf.public_key().raw)? == *key,
            "the EK certificate is for another key than this endorsement key; its template may be wrong"
        );
        ensure!(!leaf.is_ca(), "the EK certificate is a CA's");
        // Only the key usage distinguishes Google's EK certificates from those for its signing
        // keys.
        let usage = leaf.key_usage().ok().flatten().map(|usage| *usage.value);
        let decrypts = usage.is_some_and(|usage| usage.key_encipherment() || usage.key_agreement());
        ensure!(decrypts, "the EK certificate is not for a key that decrypts");

        let anchors = self.anchors.iter().map(|der| parse(&der.0)).collect::<Result<Vec<_>>>()?;
        let (intermediates, now) = (split(intermediates), (!self.allows_expired).then_some(now));
        let mut search = Search {
            anchors: &anchors,
            intermediates: &intermediates,
            now,
            checks_left: MAX_SIGNATURE_CHECKS,
            problem: None,
        };
        search.check_usable(&leaf)?;
        if search.reaches_an_anchor(&leaf, 0) {
            return Ok(());
        }
        Err(search.problem.unwrap_or_else(|| error!("the EK certificate chains to no root")))
    }
}

pub fn certified_key(certificate: &[u8]) -> Result<Key> {
    Key::from_spki(parse(certificate)?.public_key().raw)
}

/// Returns who a certificate says has issued it. That is not verified.
pub fn claimed_issuer(certificate: &[u8]) -> Result<String> {
    Ok(parse(certificate)?.issuer().to_string())
}

impl Search<'_> {
    /// Searches for a chain from `child` to a trust anchor. `below` is the number of CAs between
    /// `child`'s issuer and the leaf.
    fn reaches_an_anchor(&mut self, child: &X509Certificate, below: usize) -> bool {
        let anchors = self.anchors.iter().map(|anchor| (anchor, true));
        let candidates = anchors.chain(self.intermediates.iter().map(|ca| (ca, false)));
        // A self-signed root among the intermediates would otherwise match as its own issuer
        // forever.
        let others = candidates.filter(|(ca, _)| ca.as_raw() != child.as_raw());
        for (issuer, is_anchor) in others.filter(|(ca, _)| same_name(&ca.subject, &child.issuer)) {
            match self.check_link(child, issuer, below) {
                Ok(()) if is_anchor || self.reaches_an_anchor(issuer, below + 1) => return true,
                Ok(()) => {}
                Err(problem) => drop(self.problem.get_or_insert(problem)),
            }
        }
        self.problem.get_or_insert_with(|| {
            error!(
                "the issuer {} is not among the roots, or the TPM's intermediates",
                shown(&child.issuer)
            )
        });
        false
    }

    fn check_link(
        &mut self,
        child: &X509Certificate,
        issuer: &X509Certificate,
        below: usize,
    ) -> Result<()> {
        let name = shown(&issuer.subject);
        self.checks_left = self
            .checks_left
            .checked_sub(1)
            .ok_or_else(|| error!("the EK certificate's chain is too tangled"))?;
        let limits = issuer.basic_constraints().ok().flatten().map(|limits| limits.value);
        let is_ca = limits.is_some_and(|ca| {
            ca.ca && ca.path_len_constraint.is_none_or(|most| below <= most as usize)
        });
        let may_sign = issuer
            .key_usage()
            .is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()));
        ensure!(is_ca && may_sign, "{name} may not issue such a certificate");
        self.check_usable(issuer)?;
        let algorithm = &child.signature_algorithm.algorithm;
        ensure!(
            ![OID_PKCS1_SHA1WITHRSA, OID_SHA1_WITH_RSA].contains(algorithm),
            "{name} signed with SHA-1"
        );
        match is_signed_by(child, issuer) {
            Some(true) => Ok(()),
            Some(false) => Err(error!("the signature of {name} is wrong")),
            None => Err(error!(
                "{name} signed with the algorithm {algorithm}, or has a kind of key, that is not supported"
            )),
        }
    }

    fn check_usable(&self, certificate: &X509Certificate) -> Result<()> {
        let (from, until) = (certificate.validity.not_before, certificate.validity.not_after);
        ensure!(
            self.now.is_none_or(|now| (from.timestamp()..=until.timestamp()).contains(&now.as_second())),
            "a certificate of the EK's chain is valid only from {from} to {until}; see allow_expired"
        );
        for extension in certificate.extensions().iter().filter(|extension| extension.critical) {
            let is_known = matches!(
                extension.parsed_extension(),
                Parsed::BasicConstraints(_)
                    | Parsed::KeyUsage(_)
                    | Parsed::ExtendedKeyUsage(_)
                    | Parsed::SubjectAlternativeName(_)
                    | Parsed::CertificatePolicies(_)
            );
            ensure!(
                is_known,
                "a certificate of the EK's chain has the unknown critical extension {}",
                extension.oid
            );
        }
        Ok(())
    }
}

/// Returns `None` for a kind of key or of signature that is not supported.
fn is_signed_by(child: &X509Certificate, issuer: &X509Certificate) -> Option<bool> {
    let hashes = [
        (OID_SIG_ECDSA_WITH_SHA256, Hash::Sha256),
        (OID_SIG_ECDSA_WITH_SHA384, Hash::Sha384),
        (OID_SIG_ECDSA_WITH_SHA512, Hash::Sha512),
    ];
    let hash = hashes
        .into_iter()
        .find(|(oid, _)| *oid == child.signature_algorithm.algorithm)
        .map(|(_, hash)| hash);
    let key = issuer.public_key();
    let curve = key.algorithm.parameters.as_ref().and_then(|named| named.as_oid().ok());
    macro_rules! verify_on {
        ($curve:ident, $hash:expr) => {{
            use $curve::ecdsa::signature::hazmat::PrehashVerifier;
            let key =
                $curve::ecdsa::VerifyingKey::from_sec1_bytes(&key.subject_public_key.data).ok()?;
            let digest = $hash.of(&[child.tbs_certificate.as_ref()]);
            let signature = $curve::ecdsa::Signature::from_der(&child.signature_value.data);
            Some(
                signature
                    .is_ok_and(|signature| key.verify_prehash(digest.as_ref(), &signature).is_ok()),
            )
        }};
    }
    // ring has neither P-521 nor ECDSA with SHA-512, and TPM makers use both.
    match (curve, hash) {
        (Some(curve), Some(hash)) if curve == OID_NIST_EC_P521 => verify_on!(p521, hash),
        (Some(curve), Some(Hash::Sha512)) if curve == OID_NIST_EC_P384 => {
            verify_on!(p384, Hash::Sha512)
        }
        (Some(curve), Some(Hash::Sha512)) if curve == OID_EC_P256 => verify_on!(p256, Hash::Sha512),
        _ => match child.verify_signature(Some(key)) {
            Err(X509Error::SignatureUnsupportedAlgorithm) => None,
            verdict => Some(verdict.is_ok()),
        },
    }
}

/// Parses a certificate, skipping the header that some TPMs put before it and any padding after it.
fn parse(stored: &[u8]) -> Result<X509Certificate<'_>> {
    let der = match stored {
        [0x10, 0x01, 0x00, _, _, der @ ..] => der,
        der => der,
    };
    let parsed = x509_parser::parse_x509_certificate(&der[..der.len().min(MAX_CERTIFICATE_BYTES)]);
    Ok(parsed
        .map_err(|_| {
            error!("a certificate is not X.509 in DER of at most {MAX_CERTIFICATE_BYTES} bytes")
        })?
        .1)
}

fn split(mut stored: &[u8]) -> Vec<X509Certificate<'_>> {
    let next = || {
        let within = &stored[..stored.len().min(MAX_CERTIFICATE_BYTES)];
        let (rest, certificate) = x509_parser::parse_x509_certificate(within).ok()?;
        stored = &stored[within.len() - rest.len()..];
        Some(certificate)
    };
    std::iter::from_fn(next).take(MAX_INTERMEDIATES).collect()
}

/// Compares two names, ignoring the order of their attributes. This only selects candidate issuers;
/// the signature check decides.
fn same_name(a: &X509Name, b: &X509Name) -> bool {
    fn sorted<'a>(name: &'a X509Name) -> Vec<(&'a [u8], &'a [u8])> {
        let mut attributes: Vec<_> = name
            .iter_attributes()
            .map(|one| (one.attr_type().as_bytes(), one.as_slice()))
            .collect();
        attributes.sort_unstable();
        attributes
    }
    sorted(a) == sorted(b)
}

fn shown(name: &X509Name) -> String {
    format!("{:?}", name.to_string().chars().take(200).collect::<String>())
}
