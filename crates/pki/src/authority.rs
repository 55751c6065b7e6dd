//! One CA: its key, and a file that holds its certificate and possibly others.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_config::certificates::read_certificates;
use nodeproof_config::{CaFiles, Validity};
use nodeproof_protocol::{Fingerprint, random};
use nodeproof_system::Error;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyUsagePurpose,
    PublicKeyData,
};
use rustls::pki_types::{CertificateDer, UnixTime};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::ParsedExtension;
use x509_parser::x509::X509Version;

use crate::issuer_name::IssuerName;
use crate::key::CaKey;
use crate::{new_key, pins_of, to_pem};

/// A new CA lasts ten years, like kubeadm's. It is backdated by a day for machines whose clocks are
/// behind.
const NEW_CA: Validity = Validity {
    lifetime: Duration::from_secs(3650 * 86_400),
    backdate: Duration::from_secs(86_400),
};

pub struct Authority {
    key: CaKey,
    name: IssuerName,
    /// This holds the CA's certificate and its ancestors if any of them has name constraints, and
    /// is otherwise empty.
    constrained: Vec<CertificateDer<'static>>,
    /// This is the CA pin of the signing key.
    pub pin: Fingerprint,
    /// This holds every certificate in the file, in the file's order.
    pub bundle: Vec<CertificateDer<'static>>,
    /// These certificates link a newly signed certificate to a root.
    pub intermediates: Vec<CertificateDer<'static>>,
    /// This is the earliest expiry in the chain from this CA to the root.
    pub expires_at: Timestamp,
}

/// Generates a self-signed CA, and returns its certificate and key in PEM.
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
            |ca: &X509Certificate| *ca.public_key().subject_public_key.data == *key.public;
        let own = latest(&parsed, is_ours).ok_or_else(|| {
            error(&format!("no certificate in here is for the key {}", key.origin))
        })?;
        if !may_sign(&parsed[own]) {
            return Err(error("the key's certificate is not that of a CA"));
        }
        let chain = chain_from(own, &parsed);
        let expiry = chain.iter().map(|&at| parsed[at].validity.not_after.timestamp()).min();
        let is_intermediate = |at: &&usize| parsed[**at].subject != parsed[**at].issuer;
        let key_id = parsed[own].extensions().iter().find_map(|extension| {
            match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
                _ => None,
            }
        });
        let is_constrained =
            chain.iter().any(|&at| matches!(parsed[at].name_constraints(), Ok(Some(_))));
        let authority = Self {
            key,
            name: IssuerName { subject: parsed[own].subject.as_raw().into(), key_id },
            constrained: chain
                .iter()
                .filter(|_| is_constrained)
                .map(|&at| bundle[at].clone())
                .collect(),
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
        // A trial signature makes a bad CA fail now, before nodes get certificates that no API
        // server accepts.
        authority
            .trial_certificate(CertificateParams::default())
            .map_err(|problem| error(&problem))?;
        Ok(authority)
    }

    pub fn has_name_constraints(&self) -> bool {
        !self.constrained.is_empty()
    }

    /// Whether a certificate for this host name or address would be within the name constraints.
    pub fn may_certify(&self, name: &str) -> bool {
        let trial = || self.trial_certificate(CertificateParams::new([name.to_owned()]).ok()?).ok();
        !self.has_name_constraints()
            || trial().is_none_or(|trial| self.is_within_constraints(&trial))
    }

    pub fn is_within_constraints(&self, certificate: &CertificateDer) -> bool {
        let verify = |(top, below): (&CertificateDer, _)| {
            let (anchor, usage) =
                (webpki::anchor_from_trusted_cert(top)?, webpki::KeyUsage::server_auth());
            let leaf = webpki::EndEntityCert::try_from(certificate)?;
            leaf.verify_for_usage(
                webpki::ALL_VERIFICATION_ALGS,
                &[anchor],
                below,
                UnixTime::now(),
                usage,
                None,
                None,
            )
            .map(drop)
        };
        self.constrained.split_last().map(verify)
            != Some(Err(webpki::Error::NameConstraintViolation))
    }

    /// Returns the CA pins for `--ca-hash`, one for each key in the file.
    pub fn pins(&self) -> Vec<Fingerprint> {
        pins_of(&self.bundle)
    }

    /// Returns the CA pins of the other keys in the file, which sign nothing yet or nothing any more.
    pub fn announced_pins(&self) -> Vec<Fingerprint> {
        self.pins().into_iter().filter(|pin| *pin != self.pin).collect()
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
        Ok(self.name.sign(parameters, key, &self.key)?.into())
    }

    /// Signs a short-lived certificate for a throwaway key.
    fn trial_certificate(
        &self,
        parameters: CertificateParams,
    ) -> Result<CertificateDer<'static>, String> {
        let key = new_key().map_err(|error| error.to_string())?;
        let minute = Duration::from_secs(60);
        self.sign(
            parameters,
            &key,
            Validity { lifetime: minute, backdate: minute },
            Timestamp::now(),
        )
    }
}

/// Returns a serial number that is positive and has no leading zeros, so that every tool prints the
/// same digits.
pub fn serial(mut random: [u8; 16]) -> rcgen::SerialNumber {
    random[0] = random[0] & 0x3f | 0x40;
    random.to_vec().into()
}

/// Returns the index of the matching certificate that expires last. A CA that was renewed with the
/// same key can be in a bundle twice.
fn latest(bundle: &[X509Certificate], fits: impl Fn(&X509Certificate) -> bool) -> Option<usize> {
    let fitting = bundle.iter().enumerate().filter(|(_, certificate)| fits(certificate));
    fitting.max_by_key(|(_, certificate)| certificate.validity.not_after).map(|(at, _)| at)
}

/// Returns the indexes of `start` and of those of its ancestors that are in the bundle.
fn chain_from(start: usize, bundle: &[X509Certificate]) -> Vec<usize> {
    let parent = |&at: &usize| {
        let child = Some(&bundle[at]).filter(|child| child.issuer != child.subject)?;
        latest(bundle, |parent| parent.subject == child.issuer)
    };
    std::iter::successors(Some(start), parent).take(bundle.len()).collect()
}

/// Whether the certificate may sign others by Go's rule, which is what the API server applies. A
/// version 1 certificate passes because it has no extensions to mark it as a CA.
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
