//! Version 3 of the request signature, ACS3-HMAC-SHA256, for a call with no body.

use std::collections::BTreeMap;

use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;
use reqwest::header::HeaderMap;
use ring::hmac;
use url::{Position, Url};

use super::credentials::Keys;

const ALGORITHM: &str = "ACS3-HMAC-SHA256";

/// Signs a request and returns its headers. `Action` and `Version` move from the query to the
/// headers, where version 3 expects them.
pub fn sign(url: &mut Url, keys: &Keys, now: Timestamp, nonce: &str) -> HeaderMap {
    let mut query: BTreeMap<String, String> = url.query_pairs().into_owned().collect();
    let empty = Fingerprint::of(b"").hex();
    let mut headers = BTreeMap::from([
        ("host", url[Position::BeforeHost..Position::AfterPort].to_owned()),
        ("x-acs-action", query.remove("Action").unwrap_or_default()),
        ("x-acs-version", query.remove("Version").unwrap_or_default()),
        ("x-acs-date", format!("{now:.0}")),
        ("x-acs-signature-nonce", nonce.into()),
        ("x-acs-content-sha256", empty.clone()),
    ]);
    headers.extend(
        keys.security_token.as_ref().map(|token| ("x-acs-security-token", token.0.clone())),
    );

    let query: Vec<_> =
        query.iter().map(|(key, value)| format!("{}={}", encode(key), encode(value))).collect();
    let (query, names) = (query.join("&"), Vec::from_iter(headers.keys().copied()).join(";"));
    let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let request = format!("POST\n{}\n{query}\n{lines}\n{names}\n{empty}", url.path());
    let message = format!("{ALGORITHM}\n{}", Fingerprint::of(request.as_bytes()).hex());
    let key = hmac::Key::new(hmac::HMAC_SHA256, keys.access_key_secret.0.as_bytes());
    let signature = hex::encode(hmac::sign(&key, message.as_bytes()));

    url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
    headers.insert(
        "authorization",
        format!(
            "{ALGORITHM} Credential={},SignedHeaders={names},Signature={signature}",
            keys.access_key_id
        ),
    );
    headers
        .into_iter()
        .filter_map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)))
        .collect()
}

fn encode(text: &str) -> String {
    let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(encode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lookup::Secret;

    /// The values come from the example in Alibaba Cloud's documentation of V3.
    #[test]
    fn the_vendor_s_example_has_the_vendor_s_signature() {
        let mut url = "https://ecs.cn-shanghai.aliyuncs.com/?RegionId=cn-shanghai&Action=RunInstances&Version=2014-05-26\
                       &ImageId=win2019_1809_x64_dtc_zh-cn_40G_alibase_20230811.vhd".parse().unwrap();
        let keys = Keys {
            access_key_id: "YourAccessKeyId".into(),
            access_key_secret: Secret("YourAccessKeySecret".into()),
            security_token: None,
            expiration: None,
        };
        let headers = sign(
            &mut url,
            &keys,
            "2023-10-26T10:22:32Z".parse().unwrap(),
            "3156853299f313e23d1673dc12e1703d",
        );
        let signature =
            "Signature=06563a9e1b43f5dfe96b81484da74bceab24a1d853912eee15083a6f0f3283c0";
        assert!(headers["authorization"].to_str().unwrap().ends_with(signature));
        assert_eq!(encode(r#"["a b*~"]"#), "%5B%22a%20b%2A~%22%5D");
    }
}
