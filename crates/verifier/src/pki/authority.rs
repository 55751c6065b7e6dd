//! One CA: a key, and a file that holds its certificate among any others.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_protocol::{Fingerprint, random};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyUsagePurpose,
    PublicKeyData,
};
use rustls::pki_types::CertificateDer;
use x509_parser::certificate::X509Certificate;
use x509_parser::oid_registry::OID_X509_EXT_SUBJECT_KEY_IDENTIFIER;
use x509_parser::x509::X509Version;

use super::key::CaKey;
use super::{new_key, pins_of, read_certificates, to_pem};
use crate::Error;
use crate::config::{CaFiles, Validity};

/// Ten years, as kubeadm's. A day back, for machines whose clocks are behind.
const NEW_CA: Validity = Validity {
    lifetime: Duration::from_secs(3650 * 86_400),
    backdate: Duration::from_secs(86_400),
};

pub struct Authority {
    issuer: rcgen::Issuer<'static, CaKey>,
    has_key_id: bool,
    /// Of the key that signs.
    pub pin: Fingerprint,
    /// All that the file holds, in its order.
    pub bundle: Vec<CertificateDer<'static>>,
    /// What links a new certificate to a root.
    pub intermediates: Vec<CertificateDer<'static>>,
    /// The first expiry on the way to the root.
    pub expires_at: Timestamp,
}

/// A new self-signed CA: its certificate and its key, in PEM.
pub fn generate(common_name: &str) -> Result<(String, String), rcgen::Error> {
    let (key, now) = (new_key()?, Timestamp::now());
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    set_dates(&mut parameters, now - NEW_CA.backdate, now + NEW_CA.lifetime);
    Ok((parameters.self_signed(&key)?.pem(), key.serialize_pem()))
}

impl Authority {
    pub fn load(files: &CaFiles) -> Result<Self, Error> {
        Self::new(&files.cert, read_certificates(&files.cert)?, CaKey::load(&files.key)?)
    }

    /// `origin` is where the bundle came from.
    pub(super) fn new(
        origin: &Path,
        bundle: Vec<CertificateDer<'static>>,
        key: CaKey,
    ) -> Result<Self, Error> {
        let error = |problem: &str| Error::file(origin, problem);
        let parsed =
            bundle.iter().map(|der| Some(x509_parser::parse_x509_certificate(der).ok()?.1));
        let parsed: Vec<_> =
            parsed.collect::<Option<_>>().ok_or_else(|| error("a certificate is damaged"))?;

        let is_ours =
            |ca: &X509Certificate| *ca.public_key().subject_public_key.data == *key.der_bytes();
        let own = latest(&parsed, is_ours).ok_or_else(|| {
            error(&format!("no certificate in here is for the key {}", key.origin))
        })?;
        if !may_sign(&parsed[own]) {
            return Err(error("the key's certificate is not that of a CA"));
        }
        let chain = chain_from(own, &parsed);
        let expiry = chain.iter().map(|&at| parsed[at].validity.not_after.timestamp()).min();
        let is_intermediate = |at: &&usize| parsed[**at].subject != parsed[**at].issuer;
        let key_id = parsed[own].get_extension_unique(&OID_X509_EXT_SUBJECT_KEY_IDENTIFIER);

        let unusable = "this CA's name repeats an attribute or joins two, which is not supported. \
                        Use an intermediate CA with a plain name";
        let authority = Self {
            issuer: rcgen::Issuer::from_ca_cert_der(&bundle[own], key)
                .map_err(|_| error(unusable))?,
            has_key_id: matches!(key_id, Ok(Some(_))),
            pin: Fingerprint::of(parsed[own].public_key().raw),
            intermediates: chain
                .iter()
                .filter(is_intermediate)
                .map(|&at| bundle[at].clone())
                .collect(),
            expires_at: expiry
                .and_then(|at| Timestamp::from_second(at).ok())
                .unwrap_or(Timestamp::MAX),
            bundle: bundle.clone(),
        };
        // Better to fail now than to hand nodes certificates that no API server takes.
        let trial = authority.trial_certificate().map_err(|problem| error(&problem))?;
        let names_us = x509_parser::parse_x509_certificate(&trial)
            .is_ok_and(|(_, trial)| trial.issuer.as_raw() == parsed[own].subject.as_raw());
        if names_us { Ok(authority) } else { Err(error(unusable)) }
    }

    /// For `--ca-hash`: one for each key in the file.
    pub fn pins(&self) -> Vec<Fingerprint> {
        pins_of(&self.bundle)
    }

    pub fn bundle_pem(&self) -> String {
        to_pem(&self.bundle)
    }

    /// Signs an end-entity certificate, which never outlives this CA.
    pub fn sign(
        &self,
        mut parameters: CertificateParams,
        key: &impl PublicKeyData,
        validity: Validity,
        now: Timestamp,
    ) -> Result<CertificateDer<'static>, String> {
        if now >= self.expires_at {
            return Err(format!("the CA expired at {}; renew it", self.expires_at));
        }
        let expires_at = whole_second(now + validity.lifetime).min(self.expires_at);
        set_dates(&mut parameters, now - validity.backdate, expires_at);
        parameters.serial_number.get_or_insert_with(|| serial(random()));
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages.push(KeyUsagePurpose::DigitalSignature);
        parameters.use_authority_key_identifier_extension = self.has_key_id;
        let signed = parameters.signed_by(key, &self.issuer);
        let signed = signed
            .map_err(|error| self.issuer.key().latest_failure().unwrap_or(error.to_string()))?;
        Ok(signed.into())
    }

    /// For a key that is thrown away.
    fn trial_certificate(&self) -> Result<CertificateDer<'static>, String> {
        let key = new_key().map_err(|error| error.to_string())?;
        let validity = Validity { lifetime: Duration::ZERO, backdate: Duration::ZERO };
        self.sign(CertificateParams::default(), &key, validity, Timestamp::now())
    }
}

/// Positive and of full length, so that every tool prints the same digits.
pub fn serial(mut random: [u8; 16]) -> rcgen::SerialNumber {
    random[0] = random[0] & 0x3f | 0x40;
    random.to_vec().into()
}

/// A CA that was renewed with the same key can be in a bundle twice.
fn latest(bundle: &[X509Certificate], fits: impl Fn(&X509Certificate) -> bool) -> Option<usize> {
    let fitting = bundle.iter().enumerate().filter(|(_, certificate)| fits(certificate));
    fitting.max_by_key(|(_, certificate)| certificate.validity.not_after).map(|(at, _)| at)
}

/// `start` and its ancestors, as far as the bundle has them.
fn chain_from(start: usize, bundle: &[X509Certificate]) -> Vec<usize> {
    let parent = |&at: &usize| {
        let child = Some(&bundle[at]).filter(|child| child.issuer != child.subject)?;
        latest(bundle, |parent| parent.subject == child.issuer)
    };
    std::iter::successors(Some(start), parent).take(bundle.len()).collect()
}

/// Go's rule, since the API server is the judge. Version 1 has no extensions to say so with.
fn may_sign(certificate: &X509Certificate) -> bool {
    let usage = certificate.key_usage();
    (certificate.is_ca() || certificate.version == X509Version::V1)
        && usage.is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
}

fn set_dates(parameters: &mut CertificateParams, from: Timestamp, until: Timestamp) {
    let date = |time: Timestamp| {
        rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(time.as_second().max(0) as u64)
    };
    (parameters.not_before, parameters.not_after) = (date(from), date(until));
}

fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
