//! Signs tokens and documents as a cloud does, with an RSA key and certificate from openssl.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::rand::SystemRandom;
use ring::rsa::{KeyPair, PublicKeyComponents};
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RSA_PKCS1_SHA256, UnparsedPublicKey};
use serde_json::{Value, json};

use crate::lab::Openssl;

pub struct Signer {
    /// This directory holds `own.key` and `own.crt`.
    pub files: Openssl,
    key: KeyPair,
    pub certificate: Vec<u8>,
}

impl Signer {
    /// `flags` are for `openssl req`.
    pub fn new(name: &str, issuer: Option<&Self>, flags: &str) -> Self {
        let files = Openssl::default();
        let issuer = issuer.map(|by| {
            format!("-CA {} -CAkey {}", by.files.path("own.crt"), by.files.path("own.key"))
        });
        files.rsa_key("own.key");
        files.run(&format!(
            "req -x509 -subj /CN={name} -key own.key -out own.crt {flags} {}",
            issuer.unwrap_or_default()
        ));
        let der = |file| {
            x509_parser::pem::parse_x509_pem(files.read(file).as_bytes()).unwrap().1.contents
        };
        Self {
            key: KeyPair::from_pkcs8(&der("own.key")).unwrap(),
            certificate: der("own.crt"),
            files,
        }
    }

    pub fn pem(&self) -> String {
        self.files.read("own.crt")
    }

    pub fn jwk(&self, id: &str) -> Value {
        let PublicKeyComponents::<Vec<u8>> { n, e } = self.key.public().into();
        json!({ "kty": "RSA", "alg": "RS256", "use": "sig", "kid": id, "n": URL_SAFE_NO_PAD.encode(n), "e": URL_SAFE_NO_PAD.encode(e) })
    }

    pub fn jwt(&self, header: &Value, claims: &Value) -> String {
        let signed =
            [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(self.sign(signed.as_bytes())))
    }

    /// Returns the claims of `jwt`, if this key signed it.
    pub fn claims(&self, jwt: &str) -> Option<Value> {
        let (signed, signature) = jwt.rsplit_once('.')?;
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, self.key.public());
        key.verify(signed.as_bytes(), &URL_SAFE_NO_PAD.decode(signature).ok()?).ok()?;
        serde_json::from_slice(&URL_SAFE_NO_PAD.decode(signed.split_once('.')?.1).ok()?).ok()
    }

    /// Returns base64 PKCS #7 in the shape of Azure's published sample, which openssl cannot
    /// produce: it has no signed attributes, and names a signature algorithm as the digest
    /// algorithm.
    pub fn pkcs7(&self, content: &str, certificates: &[&Self]) -> String {
        let oid = |end: &[u8]| der(0x06, &[b"\x2a\x86\x48\x86\xf7\x0d\x01", end]);
        let algorithm = |last: u8| der(0x30, &[&oid(&[1, last]), b"\x05\x00"]);
        let (_, own) = x509_parser::parse_x509_certificate(&self.certificate).unwrap();
        let name = der(0x30, &[own.issuer().as_raw(), &der(0x02, &[own.raw_serial()])]);
        let signer = der(
            0x30,
            &[
                b"\x02\x01\x01",
                &name,
                &algorithm(11),
                &algorithm(1),
                &der(0x04, &[&self.sign(content.as_bytes())]),
            ],
        );
        let content = der(0x30, &[&oid(&[7, 1]), &der(0xa0, &[&der(0x04, &[content.as_bytes()])])]);
        let certificates: Vec<_> =
            certificates.iter().map(|signer| signer.certificate.as_slice()).collect();
        let certificates =
            if certificates.is_empty() { Vec::new() } else { der(0xa0, &certificates) };
        let data = der(
            0x30,
            &[
                b"\x02\x01\x01",
                &der(0x31, &[&algorithm(11)]),
                &content,
                &certificates,
                &der(0x31, &[&signer]),
            ],
        );
        STANDARD.encode(der(0x30, &[&oid(&[7, 2]), &der(0xa0, &[&data])]))
    }

    /// Returns base64 PKCS #7. `flags` are passed to `openssl cms`.
    pub fn pkcs7_by_openssl(&self, content: &str, flags: &str) -> String {
        self.files.write("content", content);
        self.files.run(&format!("cms -sign -binary -outform DER -in content -signer own.crt -inkey own.key -out signed {flags}"));
        self.files.run("base64 -in signed")
    }

    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        let mut signature = vec![0; self.key.public().modulus_len()];
        self.key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature).unwrap();
        signature
    }
}

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let head = match u16::try_from(content.len()).unwrap().to_be_bytes() {
        [0, short @ 0..0x80] => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [head, content].concat()
}
