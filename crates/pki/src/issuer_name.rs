//! Signs certificates with an issuer name that matches the CA's subject byte for byte.
//!
//! rcgen keeps only one value for each attribute of a name, but Active Directory's CAs repeat `DC`.
//! So rcgen builds the certificate with a placeholder issuer, which is replaced with the CA's
//! subject before signing.

use der::asn1::{AnyRef, BitStringRef};
use der::{Decode, Encode};
use rcgen::{
    CertificateParams, Issuer, KeyIdMethod, PublicKeyData, SignatureAlgorithm, SigningKey,
};

use crate::key::CaKey;

/// The issuer comes after the version, the serial number and the algorithm (RFC 5280, 4.1).
const ISSUER_FIELD: usize = 3;

/// A CA's subject and key identifier, exactly as its certificate has them.
pub(super) struct IssuerName {
    pub subject: Vec<u8>,
    pub key_id: Option<Vec<u8>>,
}

/// A stand-in key that has the CA's algorithm but produces an empty signature.
struct Draft<'a>(&'a CaKey);

impl IssuerName {
    pub fn sign(
        &self,
        mut parameters: CertificateParams,
        subject: &impl PublicKeyData,
        key: &CaKey,
    ) -> Result<Vec<u8>, String> {
        let mut unnamed = CertificateParams::default();
        unnamed.key_identifier_method =
            KeyIdMethod::PreSpecified(self.key_id.clone().unwrap_or_default());
        parameters.use_authority_key_identifier_extension = self.key_id.is_some();
        let draft =
            parameters.signed_by(subject, &Issuer::new(unnamed, Draft(key))).map_err(text)?;
        let [to_be_signed, algorithm, _] = Vec::<AnyRef>::from_der(draft.der()).map_err(text)?[..]
        else {
            return Err("a certificate has three parts".into());
        };
        let mut fields: Vec<AnyRef> = to_be_signed.decode_as().map_err(text)?;
        fields[ISSUER_FIELD] = AnyRef::from_der(&self.subject).map_err(text)?;
        let to_be_signed = fields.to_der().map_err(text)?;
        let signature = key.sign(&to_be_signed)?;
        let assemble = || {
            let signature = BitStringRef::from_bytes(&signature)?.to_der()?;
            vec![AnyRef::from_der(&to_be_signed)?, algorithm, AnyRef::from_der(&signature)?]
                .to_der()
        };
        assemble().map_err(text)
    }
}

impl PublicKeyData for Draft<'_> {
    fn der_bytes(&self) -> &[u8] {
        &self.0.public
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm
    }
}

impl SigningKey for Draft<'_> {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
