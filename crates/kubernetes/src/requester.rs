//! Reads who made a request from the user info that the API server reports.

use std::collections::BTreeMap;

use nodeproof_decision::Requester;

pub(crate) type Extra = BTreeMap<String, Vec<String>>;

pub(crate) fn requester(user: String, groups: Vec<String>, extra: &Extra) -> Requester {
    let ids = extra.get("authentication.kubernetes.io/credential-id");
    let certificate = match ids.map(Vec::as_slice) {
        Some([id]) => {
            id.strip_prefix("X509SHA256=").and_then(|hex| format!("sha256:{hex}").parse().ok())
        }
        _ => None,
    };
    Requester { user, groups, certificate, is_impersonated: ids.is_none() }
}
