//! The signed instance identity document. The verifier checks it offline, so that unauthenticated
//! requests cost no call to AWS.
//!
//! The document has no nonce and never expires, so it only shows that the caller once saw this
//! instance's metadata. It never replaces the STS check.

use nodeproof_evidence::aws::IdentityDocument;
use nodeproof_protocol::CloudInstance;

use crate::pkcs7::{Hash, Mismatch, Signed, rsa_key};

/// The keys of one region's "RSA-2048" certificates, from the config. Certificates that come with
/// a document are never read.
#[derive(Debug, Clone)]
pub struct RegionKeys(Vec<Vec<u8>>);

impl RegionKeys {
    pub fn from_certificates<'a>(ders: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, String> {
        let wrong = "AWS publishes three certificates per region; use the one headed RSA-2048";
        ders.into_iter().map(rsa_key).collect::<Option<_>>().map(Self).ok_or_else(|| wrong.into())
    }

    /// Returns the instance that AWS signed the document for. The error says what is wrong with the
    /// document.
    pub(super) fn verify(&self, pkcs7: &[u8]) -> Result<CloudInstance, &'static str> {
        let signed = Signed::parse(pkcs7)?;
        let content = signed.content.as_ref().ok_or("has no content")?;
        signed.verify(content, &self.0, Hash::Sha256).map_err(|mismatch| match mismatch {
            Mismatch::Key => "is not signed by the configured identity_certificate",
            Mismatch::Content => "was changed after it was signed",
        })?;
        let document = serde_json::from_slice::<IdentityDocument>(content);
        document.map(CloudInstance::from).map_err(|_| "names no instance")
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::pkcs7::MAX_BYTES;
    use crate::recorded::Recorded;

    pub const DOCUMENT: &[u8] = include_bytes!("../../fixtures/document.p7");
    const CLAIM: &str = "aws/123456789012/eu-west-1/i-0000000a";

    pub fn keys() -> RegionKeys {
        RegionKeys::from_certificates([&include_bytes!("../../fixtures/region.der")[..]]).unwrap()
    }

    #[test]
    fn a_document_in_ber_or_der_names_its_instance() {
        for document in [DOCUMENT, include_bytes!("../../fixtures/document-der.p7")] {
            assert_eq!(keys().verify(document), Ok(CLAIM.parse().unwrap()));
        }
    }

    #[test]
    fn a_document_that_brings_its_own_certificate_is_refused() {
        let forged = include_bytes!("../../fixtures/forged.p7");
        assert_eq!(
            keys().verify(forged),
            Err("is not signed by the configured identity_certificate")
        );
    }

    #[test]
    fn an_edited_instance_id_is_refused() {
        let mut edited = DOCUMENT.to_vec();
        let at = edited.windows(10).position(|window| window == b"i-0000000a").unwrap();
        edited[at + 9] = b'b';
        assert_eq!(keys().verify(&edited), Err("was changed after it was signed"));
    }

    #[test]
    fn size_and_depth_are_bounded() {
        assert_eq!(keys().verify(&[DOCUMENT, &[0; MAX_BYTES]].concat()), Err("is too large"));
        let nested = [&DOCUMENT[..15], &[0x30, 0x80].repeat(4000)].concat();
        assert_eq!(keys().verify(&nested), Err("is not PKCS#7 with one signer"));
    }

    #[test]
    fn the_regions_1024_bit_certificate_is_named_as_the_wrong_one() {
        let small = &include_bytes!("../../fixtures/rsa1024.der")[..];
        assert!(RegionKeys::from_certificates([small]).unwrap_err().contains("RSA-2048"));
    }

    #[test]
    fn each_published_certificate_gives_its_key_which_refuses_another_s_document() {
        let Some(aws) = Recorded::of("aws") else { return };
        for (region, first, last) in [
            ("eu-west-1", "8c4ee756ef9a1cbb", "23388c302364a039"),
            ("us-east-1", "8d2dafa99bbd9843", "24177332665bbeaf"),
        ] {
            let file = aws.bytes(&format!("rsa2048-{region}.pem"));
            let ders = nodeproof_protocol::pem::certificates(&file).unwrap();
            let keys = RegionKeys::from_certificates(ders.iter().map(Vec::as_slice)).unwrap();
            let [key] = &keys.0[..] else { panic!("{region} has {} keys", keys.0.len()) };
            // In PKCS#1, the modulus stands between 9 bytes of headers and 5 of the exponent.
            let modulus = hex::encode(&key[9..key.len() - 5]);
            assert_eq!((&modulus[..16], &modulus[496..]), (first, last));
            assert_eq!(
                keys.verify(DOCUMENT),
                Err("is not signed by the configured identity_certificate")
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_edit_panics_or_names_another_instance(
            edits in prop::collection::vec((0..DOCUMENT.len(), any::<u8>()), 1..4),
        ) {
            let mut edited = DOCUMENT.to_vec();
            for (at, byte) in edits {
                edited[at] = byte;
            }
            if let Ok(claim) = keys().verify(&edited) {
                prop_assert_eq!(claim.to_string(), CLAIM);
            }
        }
    }
}
