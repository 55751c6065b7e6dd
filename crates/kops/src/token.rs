//! Parses nodeup's `Authorization` header: a prefix that names the cloud, a space, and the
//! evidence.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use nodeproof_decision::Refusal;
use nodeproof_protocol::{Bytes, Fingerprint};
use nodeproof_providers::kops::{KopsEvidence, Statement, StsSignature};
use serde::Deserialize;
use serde::de::DeserializeOwned;

const AUDIENCE: &str = "kops.k8s.io/node-bootstrap";
const BARE_IDS: [(&str, &str); 5] = [
    ("x-hetzner-id", "hetzner"),
    ("x-digitalocean-droplet-id", "digitalocean"),
    ("x-scaleway-instance-server-id", "scaleway"),
    ("x-linode-instance-id", "linode"),
    ("x-openstack-id", "openstack"),
];

/// Parses the header. `body` is the hash of the request body. Errors never quote the token.
pub fn parse_token(
    header: &str,
    body: Fingerprint,
    now: Timestamp,
    max_skew: Duration,
) -> Result<KopsEvidence, Refusal> {
    let bad = |problem: &str| Refusal::BadEvidence(format!("the token {problem}"));
    let (prefix, payload) = header.split_once(' ').ok_or_else(|| bad("is missing"))?;
    let evidence = match prefix {
        "x-aws-sts" => decode::<BTreeMap<String, [String; 1]>>(payload)
            .and_then(|headers| {
                StsSignature::from_headers(|name| Some(headers.get(name)?[0].clone()))
            })
            .map(KopsEvidence::Sts),
        "x-aws-sts-v2" => decode(payload)
            .and_then(|Presigned { url }| StsSignature::from_url(&url))
            .map(KopsEvidence::Sts),
        "x-azure-id" => payload.split_once(' ').and_then(|(resource, document)| {
            Some(KopsEvidence::Attested {
                resource: resource.into(),
                pkcs7: Bytes::try_from(document.to_owned()).ok()?.0,
            })
        }),
        "x-pki-tpm" | "x-gce-tpm" => {
            let Envelope { data: Bytes(data), signature: Bytes(signature) } =
                decode(payload).ok_or_else(|| bad("is malformed"))?;
            let claims: TokenClaims =
                serde_json::from_slice(&data).map_err(|_| bad("is malformed"))?;
            claims.check(body, now, max_skew).map_err(bad)?;
            let signed = Statement { instance: claims.instance, data, signature };
            Some(match prefix {
                "x-gce-tpm" => {
                    KopsEvidence::GceTpm { project: claims.project, zone: claims.zone, signed }
                }
                _ => KopsEvidence::Host(signed),
            })
        }
        _ => {
            let (_, cloud) = BARE_IDS
                .into_iter()
                .find(|(own, _)| *own == prefix)
                .ok_or_else(|| bad("is of an unknown kind"))?;
            Some(KopsEvidence::Id { cloud, id: payload.into() })
        }
    };
    evidence.ok_or_else(|| bad("is malformed"))
}

fn decode<T: DeserializeOwned>(base64: &str) -> Option<T> {
    serde_json::from_slice(&Bytes::try_from(base64.to_owned()).ok()?.0).ok()
}

#[derive(Deserialize)]
struct Presigned {
    url: String,
}

#[derive(Deserialize)]
struct Envelope {
    data: Bytes,
    signature: Bytes,
}

/// The claims in a signed token. The token's `keyID` is never read, because only the provider may
/// say which key belongs to the machine.
#[derive(Deserialize)]
struct TokenClaims {
    instance: String,
    audience: String,
    #[serde(rename = "requestHash")]
    request_hash: Bytes,
    timestamp: i64,
    #[serde(rename = "gcpProjectID", default)]
    project: String,
    #[serde(default)]
    zone: String,
}

impl TokenClaims {
    fn check(
        &self,
        body: Fingerprint,
        now: Timestamp,
        max_skew: Duration,
    ) -> Result<(), &'static str> {
        if self.audience != AUDIENCE {
            Err("is for another audience")
        } else if self.request_hash.0 != body.as_bytes() {
            Err("is for another request")
        } else if self.timestamp.abs_diff(now.as_second()) > max_skew.as_secs() {
            Err("is too old or too new; check the node's clock")
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn parse(header: &str) -> Result<KopsEvidence, String> {
        let now = Timestamp::from_second(1000).unwrap();
        parse_token(header, Fingerprint::of(b"body"), now, Duration::from_secs(300))
            .map_err(|refusal| refusal.to_string())
    }

    fn statement(key: &str, value: Value) -> String {
        let hash = Bytes(Fingerprint::of(b"body").as_bytes().into());
        let mut claims = json!({ "instance": "m", "audience": AUDIENCE, "requestHash": hash, "timestamp": 1000 });
        claims[key] = value;
        let envelope = json!({ "data": Bytes(claims.to_string().into()), "signature": "" });
        format!("x-pki-tpm {}", String::from(Bytes(envelope.to_string().into())))
    }

    #[test]
    fn a_statement_must_be_for_this_request_this_audience_and_now() {
        assert!([700, 1300].iter().all(|time| parse(&statement("timestamp", json!(time))).is_ok()));
        for (key, value, words) in [
            ("timestamp", json!(699), "clock"),
            ("timestamp", json!(1301), "clock"),
            ("timestamp", json!(i64::MIN), "clock"),
            ("audience", json!("other"), "audience"),
            ("requestHash", json!("AAAA"), "another request"),
        ] {
            assert!(parse(&statement(key, value)).err().unwrap().contains(words));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn junk_is_refused_and_never_repeated(prefix in "x-(aws-sts|aws-sts-v2|pki-tpm|gce-tpm|azure-id|other)", garbage in "[ -~]{0,40}") {
            let encoded = String::from(Bytes(format!("s3cret{garbage}").into()));
            let refusal = parse(&format!("{prefix} {encoded}")).err().unwrap();
            prop_assert!(!refusal.contains(&encoded[..8]));
        }
    }
}
