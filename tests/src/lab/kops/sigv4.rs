//! Implements Signature Version 4 for STS from AWS's description, sharing no code with the
//! verifier.

use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use jiff::Timestamp;
use nodeproof_protocol::Fingerprint;
use ring::hmac;
use serde_json::json;

use crate::lab::Credentials;

/// kOps's recordings were signed with this secret key.
pub const SECRET: &str = "example-secret";
const BODY: &str = "Action=GetCallerIdentity&Version=2011-06-15";

/// Returns nodeup's AWS token in its version 1 format.
pub fn token(credentials: &Credentials, host: &str, region: &str, body: &[u8]) -> String {
    let date = Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
    let (scope, hash) = (
        format!("{}/{region}/sts/aws4_request", &date[..8]),
        STANDARD_NO_PAD.encode(Fingerprint::of(body).as_bytes()),
    );
    let kind = "application/x-www-form-urlencoded; charset=utf-8";
    let headers = [
        ("content-length", "43"),
        ("content-type", kind),
        ("host", host),
        ("x-amz-date", &date),
        ("x-amz-security-token", &credentials.token),
        ("x-kops-request-sha", &hash),
    ];
    let (names, signature) = (
        headers.map(|(name, _)| name).join(";"),
        signature(&credentials.secret, &date, &scope, ["POST", "", BODY], &headers),
    );
    let authorization = format!(
        "AWS4-HMAC-SHA256 Credential={}/{scope}, SignedHeaders={names}, Signature={signature}",
        credentials.access_key_id
    );
    let map = json!({ "Authorization": [authorization], "Content-Type": [kind], "X-Amz-Date": [date], "X-Amz-Security-Token": [credentials.token], "X-Kops-Request-Sha": [hash] });
    format!("x-aws-sts {}", STANDARD.encode(map.to_string()))
}

/// Returns the access key of a request that is signed with [`SECRET`], in its headers or its query.
pub fn signer_of(method: &str, query: &str, headers: &HeaderMap, body: &str) -> Option<String> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let part = |name: &str| {
        let in_query = url::form_urlencoded::parse(query.as_bytes())
            .find(|(key, _)| *key == format!("X-Amz-{name}"));
        let in_header = || {
            header("authorization")?
                .split([' ', ','])
                .find_map(|part| part.strip_prefix(&format!("{name}=")))
                .map(String::from)
        };
        in_query.map(|(_, value)| value.into_owned()).or_else(in_header)
    };
    let (credential, names, date) = (
        part("Credential")?,
        part("SignedHeaders")?,
        part("Date").or(header("x-amz-date").map(String::from))?,
    );
    let (key, scope) = credential.split_once('/')?;
    let signed: Vec<_> =
        names.split(';').map(|name| Some((name, header(name)?))).collect::<Option<_>>()?;
    let mut pairs: Vec<_> =
        query.split('&').filter(|pair| !pair.starts_with("X-Amz-Signature=")).collect();
    pairs.sort();
    (signature(SECRET, &date, scope, [method, &pairs.join("&"), body], &signed)
        == part("Signature")?)
    .then(|| key.into())
}

fn signature(
    secret: &str,
    date: &str,
    scope: &str,
    [method, query, body]: [&str; 3],
    headers: &[(&str, &str)],
) -> String {
    let hash = |text: &str| Fingerprint::of(text.as_bytes()).hex();
    let lines: String = headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
    let names: Vec<_> = headers.iter().map(|(name, _)| *name).collect();
    let message = format!(
        "AWS4-HMAC-SHA256\n{date}\n{scope}\n{}",
        hash(&[method, "/", query, &lines, &names.join(";"), &hash(body)].join("\n"))
    );
    let step = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    hex::encode(
        scope.split('/').chain([message.as_str()]).fold(format!("AWS4{secret}").into_bytes(), step),
    )
}
