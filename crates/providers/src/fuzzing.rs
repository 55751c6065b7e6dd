//! Entry points through which the fuzzer reaches private parsers.

use reqwest::StatusCode;

use crate::aws::sts::{read_error, read_reply};
use crate::aws::{Access, Scope, StsEndpoint};
use crate::pkcs7::{Hash, Signed, rsa_key};

/// Asserts that no document verifies without a key, and that only the scope's own account is ever
/// attested.
pub fn replies(bytes: &[u8]) {
    if let Ok(signed) = Signed::parse(bytes) {
        let _ = signed.certificates().map(|(signer, _)| rsa_key(&signer));
        assert!(signed.verify(bytes, &[], Hash::Sha256).is_err());
    }
    let (text, scope) = (String::from_utf8_lossy(bytes), scope().expect("it is well formed"));
    assert!(!read_error(StatusCode::FORBIDDEN, &text).to_string().contains(char::is_control));
    if let Ok(attestation) = read_reply(&scope, StatusCode::OK, &text) {
        assert!(attestation.instance.to_string().starts_with("aws/123456789012/eu-west-1/i-"));
    }
}

fn scope() -> Option<Scope> {
    let region = || "eu-west-1".parse().ok();
    Some(Scope {
        account: "123456789012".parse().ok()?,
        region: region()?,
        partition: "aws".into(),
        sts: StsEndpoint { url: "http://[::1]:1".parse().ok()?, signing_region: region()? },
        document_keys: None,
        needs_roles: false,
        needs_endorsement_keys: false,
        ec2_calls_per_second: 1,
        sts_calls_per_second: 1,
        access: Access::default(),
    })
}
