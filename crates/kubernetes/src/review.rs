//! Parses the API server's webhook requests and builds the replies. Only the fields that are
//! evaluated are parsed. Every reply is built from a verdict, so no reply defaults to "allowed".

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::certificates::v1::CertificateSigningRequestSpec;
use nodeproof_decision::{NodeChange, REVIEWED, Requester, SigningRequest, Taint};
use nodeproof_protocol::{Bytes, ProviderId};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::requester::{Extra, requester};

pub const AUTHORIZE: &str = "/v1/authorize";
pub const VALIDATE_NODE: &str = "/v1/nodes/validate";
pub const MUTATE_NODE: &str = "/v1/nodes/mutate";
pub const MUTATE_REQUEST: &str = "/v1/requests/mutate";

/// Holds the parts of a SubjectAccessReview that the verifier reads.
#[derive(Deserialize)]
pub struct Access {
    spec: User,
}

/// Holds the parts of an AdmissionReview that the verifier reads.
#[derive(Deserialize)]
pub struct Admission<T> {
    request: Request<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request<T> {
    uid: String,
    user_info: User,
    object: T,
    old_object: Option<T>,
    #[serde(default)]
    dry_run: bool,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct User {
    #[serde(alias = "username")]
    user: String,
    groups: Vec<String>,
    extra: Extra,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Node {
    metadata: Metadata,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Metadata {
    name: String,
    annotations: BTreeMap<String, String>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct NodeSpec {
    #[serde(rename = "providerID")]
    provider_id: String,
    taints: Vec<Value>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct NodeStatus {
    addresses: Vec<Address>,
}

/// Addresses are compared with their type, because moving an address to a type that the API server
/// prefers counts as a change.
#[derive(Deserialize, Default, PartialEq)]
#[serde(default)]
struct Address {
    r#type: String,
    address: String,
}

#[derive(Deserialize)]
pub struct Csr {
    spec: CertificateSigningRequestSpec,
}

impl Access {
    /// No node can have this name. `check` asks about this user to learn whether the API server
    /// calls the authorization webhook.
    pub const PROBE_USER: &str = "system:node:nodeproof check";

    /// This prefix plus a digest names a probe user. The API server sends that user's requests to
    /// the webhook only if it has loaded the authorization config with that digest.
    pub const CONFIG_PROBE_USER: &str = "nodeproof:config:";

    pub fn is_probe(&self) -> bool {
        self.spec.user == Self::PROBE_USER || self.spec.user.starts_with(Self::CONFIG_PROBE_USER)
    }

    pub fn probe_answer(enforces: bool) -> String {
        format!("nodeproof answers in mode: {}", if enforces { "enforce" } else { "audit" })
    }

    pub fn requester(&self) -> Requester {
        self.spec.requester()
    }

    /// Replies with "denied" or "no opinion". The reply is never "allowed", which would bypass the
    /// Node authorizer.
    pub fn reply(denied: Option<String>) -> Value {
        let status = json!({ "allowed": false, "denied": denied.is_some(), "reason": denied.unwrap_or_default() });
        json!({ "apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "status": status })
    }
}

impl<T> Admission<T> {
    pub fn requester(&self) -> Requester {
        self.request.user_info.requester()
    }

    pub fn is_dry_run(&self) -> bool {
        self.request.dry_run
    }

    pub fn allow(&self, warning: Option<String>) -> Value {
        self.reply(json!({ "allowed": true, "warnings": warning.as_slice() }))
    }

    pub fn deny(&self, message: String) -> Value {
        self.reply(json!({ "allowed": false, "status": { "code": 403, "reason": "Forbidden", "message": message } }))
    }

    /// Replies with the AlreadyExists error that the API server's storage would have returned next.
    /// Every kubelet version continues after this error.
    pub fn already_exists(&self, message: String) -> Value {
        self.reply(json!({ "allowed": false, "status": { "code": 409, "reason": "AlreadyExists", "message": message } }))
    }

    fn patch(&self, sets: Vec<(&str, Value)>) -> Value {
        let operation = |(path, value)| json!({ "op": "add", "path": path, "value": value });
        let patch = Bytes(Value::from_iter(sets.into_iter().map(operation)).to_string().into());
        self.reply(json!({ "allowed": true, "patchType": "JSONPatch", "patch": patch }))
    }

    fn reply(&self, mut response: Value) -> Value {
        response["uid"] = self.request.uid.as_str().into();
        json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response })
    }
}

impl Admission<Node> {
    /// Returns `None` if the Node has no valid name.
    pub fn change(&self) -> Option<NodeChange> {
        let (Request { object: new, old_object, .. }, none) = (&self.request, Node::default());
        let old = old_object.as_ref().unwrap_or(&none);
        let added = new.status.addresses.iter().filter(|at| !old.status.addresses.contains(at));
        let id = &new.spec.provider_id;
        Some(NodeChange {
            name: new.metadata.name.parse().ok()?,
            is_new: old_object.is_none(),
            provider_id: (*id != old.spec.provider_id).then(|| id.clone()),
            addresses: added.map(|at| at.address.clone()).collect(),
            taints: new.spec.taints.iter().filter_map(crate::nodes::read_taint).collect(),
        })
    }

    /// Returns a patch that adds the taints, sets the provider ID if the Node has none, and marks
    /// the Node as reviewed.
    pub fn add(&self, taints: &[Taint], provider_id: Option<&ProviderId>) -> Value {
        let Node { metadata, spec, .. } = &self.request.object;
        let mut annotations = metadata.annotations.clone();
        let given = Vec::from_iter(taints.iter().map(Taint::to_string));
        annotations.insert(REVIEWED.into(), given.join(","));
        let mut sets = vec![
            ("/metadata/annotations", json!(annotations)),
            ("/spec/taints", crate::nodes::with_taints(&spec.taints, taints, &[])),
        ];
        sets.extend(
            provider_id
                .filter(|_| spec.provider_id.is_empty())
                .map(|id| ("/spec/providerID", json!(id))),
        );
        self.patch(sets)
    }
}

impl Admission<Csr> {
    /// Returns `None` if the request is not for a kubelet signer. At admission, the request has no
    /// UID and no requester yet.
    pub fn signing_request(&self) -> Option<SigningRequest> {
        crate::signing::signing_request(String::new(), self.request.object.spec.clone())
    }

    pub fn limit(&self, lifetime: Duration) -> Value {
        self.patch(vec![("/spec/expirationSeconds", lifetime.as_secs().into())])
    }
}

impl User {
    fn requester(&self) -> Requester {
        requester(self.user.clone(), self.groups.clone(), &self.extra)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn review(object: Value, old: Value) -> Admission<Node> {
        let request = json!({ "uid": "1", "userInfo": { "username": "u" }, "object": object, "oldObject": old });
        serde_json::from_value(json!({ "request": request })).unwrap()
    }

    fn node(id: &str, addresses: &[(&str, &str)]) -> Value {
        let addresses: Vec<_> =
            addresses.iter().map(|(kind, at)| json!({ "type": kind, "address": at })).collect();
        json!({ "metadata": { "name": "n" }, "spec": { "providerID": id }, "status": { "addresses": addresses } })
    }

    #[test]
    fn a_change_is_what_the_write_adds() {
        let old = node("a", &[("Hostname", "x"), ("InternalIP", "y")]);
        let change = review(old.clone(), Value::Null).change().unwrap();
        assert_eq!(
            (change.is_new, change.provider_id.as_deref(), change.addresses.len()),
            (true, Some("a"), 2)
        );

        let change =
            review(node("a", &[("InternalIP", "x"), ("InternalIP", "y")]), old).change().unwrap();
        assert_eq!(
            (change.is_new, change.provider_id, change.addresses),
            (false, None, vec!["x".to_owned()])
        );
    }

    #[test]
    fn only_one_certificate_id_names_a_certificate() {
        let id = format!("X509SHA256={}", "ab".repeat(32));
        let certificate = |ids: &[&str]| {
            let ids = ids.iter().map(ToString::to_string).collect();
            requester(
                "u".into(),
                vec![],
                &[("authentication.kubernetes.io/credential-id".into(), ids)].into(),
            )
            .certificate
        };
        assert_eq!(certificate(&[&id]).unwrap().hex(), "ab".repeat(32));
        assert_eq!(certificate(&[&id, &id]), None);
        assert_eq!(certificate(&[&id.replace("X509SHA256", "JTI")]), None);
    }

    #[test]
    fn no_access_review_is_ever_allowed() {
        for denied in [None, Some("why".to_owned())] {
            let status = &Access::reply(denied.clone())["status"];
            assert_eq!(
                (&status["allowed"], &status["denied"]),
                (&json!(false), &json!(denied.is_some()))
            );
        }
    }
}
