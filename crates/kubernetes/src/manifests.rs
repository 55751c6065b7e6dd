//! Builds every object that a cluster needs for a given config: CRDs, RBAC, admission policies and
//! webhooks.

use std::collections::BTreeMap;

use nodeproof_decision::{Exemptions, NamePattern, REVIEWED, SigningRequest};
use nodeproof_protocol::{Bytes, CALLBACK_PORT, Fingerprint};
use serde_json::{Value, json};

use crate::names::{CLIENT_SIGNER, NAME, PART_OF, SERVING_SIGNER, VERIFIER_GROUP};
use crate::permissions::{
    ADMISSION, CERTIFICATES, Needs, Permission, may, named, of_viewers, within,
};
use crate::review::{self, Access};
use crate::{crds, deny_list};

pub const HOST_PORT_POLICY: &str = "nodeproof-host-ports";
pub const SERVICE_POLICY: &str = "nodeproof-services";
pub const APPROVAL_POLICY: &str = "nodeproof-approvals";
/// These policies deny requests only in enforce mode. The others always deny, because they block
/// only what would break joins or what an admin action has denied.
const ENFORCE_MODE_POLICIES: [&str; 3] =
    [APPROVAL_POLICY, "nodeproof-node-fields", REGISTRATION_POLICY];
const REGISTRATION_POLICY: &str = "nodeproof-registration";
const RBAC: &str = "rbac.authorization.k8s.io";

pub struct Installation {
    pub needs: Needs,
    /// The verifier's service account is in this namespace.
    pub namespace: String,
    pub callback_port: u16,
    pub enforces: bool,
    pub exemptions: Exemptions,
    pub webhooks: Option<Webhooks>,
}

pub struct Webhooks {
    /// The URL has no path.
    pub url: String,
    /// The certificates of the CA that signs for the webhooks, in PEM.
    pub ca: String,
    /// If this is true, nodes are denied while the authorization webhook is down.
    pub fails_closed: bool,
    /// This is false if the API server cannot be given an authorization config.
    pub authorizes: bool,
}

impl Installation {
    /// Returns all objects, in an order in which they can be applied.
    pub fn objects(&self) -> Vec<Value> {
        [self.rbac_objects(), self.admission_objects()].concat()
    }

    /// Returns the policies and webhooks that restrict nodes.
    pub fn admission_objects(&self) -> Vec<Value> {
        labelled([self.policies(), self.webhook_configurations()].concat())
    }

    /// Returns the objects that restrict nobody but the verifier: CRDs, accounts, roles, and the
    /// policies that limit those roles.
    pub fn rbac_objects(&self) -> Vec<Value> {
        let mut definitions = if self.needs.ledger { crds::of_state() } else { Vec::new() };
        definitions.extend(if self.needs.resources { crds::of_resources() } else { Vec::new() });
        // The ConfigMap has no data, so that applying it again keeps the deny list. The verifier
        // does not create the ConfigMap itself, because RBAC cannot limit `create` to one name.
        let metadata = json!({ "name": deny_list::NAME, "namespace": deny_list::NAMESPACE });
        let deny_list = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata });
        labelled([definitions, vec![deny_list], self.token_policy(), self.rbac()].concat())
    }

    /// Returns the policy that limits the verifier to its own bootstrap tokens, because RBAC cannot
    /// limit a permission to one type of Secret.
    pub(crate) fn token_policy(&self) -> Vec<Value> {
        if self.needs.tokens {
            self.fill_in(include_str!("../token-policy.yaml"))
        } else {
            Vec::new()
        }
    }

    fn rbac(&self) -> Vec<Value> {
        let group = |name: &str| json!({ "apiGroup": RBAC, "kind": "Group", "name": name });
        let account =
            json!({ "kind": "ServiceAccount", "name": NAME, "namespace": self.namespace });
        let mut objects = vec![json!({
            "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "name": NAME, "namespace": self.namespace },
        })];
        let (optional, required): (Vec<_>, _) =
            self.needs.permissions().into_iter().partition(|p| p.is_optional);
        let verifiers = json!([account, group(VERIFIER_GROUP)]);
        objects.extend(grant(NAME, &verifiers, required));
        objects.extend(grant("nodeproof-commands", &verifiers, optional));

        if self.needs.ledger {
            objects.extend(grant(
                "nodeproof-viewer",
                &json!([group("nodeproof:viewers")]),
                of_viewers(),
            ));
        }
        let requests = "certificatesigningrequests";
        let break_glass = [
            may(&["get", "list", "watch"], CERTIFICATES, requests, ""),
            may(&["update", "patch"], CERTIFICATES, "certificatesigningrequests/approval", ""),
            named(CLIENT_SIGNER, may(&["approve"], CERTIFICATES, "signers", "")),
            named(SERVING_SIGNER, may(&["approve"], CERTIFICATES, "signers", "")),
        ];
        objects.extend(grant(
            "nodeproof-break-glass",
            &json!([group(Exemptions::BREAK_GLASS_GROUP)]),
            break_glass.concat(),
        ));
        if self.needs.tokens {
            // A bootstrap token may create the kubelet's CSR, and read what `kubeadm join` needs.
            let config =
                |name| within("kube-system", named(name, may(&["get"], "", "configmaps", "")));
            let joining = [
                may(&["create", "get", "list", "watch"], CERTIFICATES, requests, ""),
                may(&["get"], "", "nodes", ""),
                config("kubeadm-config"),
                config("kubelet-config"),
                config("kube-proxy"),
            ];
            objects.extend(grant(
                "nodeproof-tokens",
                &json!([group(SigningRequest::TOKEN_GROUP)]),
                joining.concat(),
            ));
        }
        objects
    }

    pub(crate) fn policies(&self) -> Vec<Value> {
        let mut objects = self.fill_in(include_str!("../policies.yaml"));
        objects.extend(self.webhooks.iter().flat_map(|_| self.registration_policy()));
        for object in &mut objects {
            let is_of = |names: &[&str], field: &Value| names.iter().any(|name| field == name);
            if !self.enforces && is_of(&ENFORCE_MODE_POLICIES, &object["spec"]["policyName"]) {
                object["spec"]["validationActions"] = json!(["Warn", "Audit"]);
            }
            if object["metadata"]["name"] == APPROVAL_POLICY
                && object["spec"]["variables"].is_array()
            {
                object["spec"]["variables"][0]["expression"] =
                    json!(self.exemptions.trusted_users).to_string().into();
            }
        }
        objects
    }

    /// Returns the policy that refuses, with a 403, a new Node that the mutating webhook has not
    /// seen. That webhook fails open instead of closed, because an unreachable webhook causes a
    /// 500, and a restarting kubelet that gets a 500 stops reporting its status.
    fn registration_policy(&self) -> [Value; 2] {
        let object = |kind: &str, spec: Value| json!({ "apiVersion": format!("{ADMISSION}/v1"), "kind": kind, "metadata": { "name": REGISTRATION_POLICY }, "spec": spec });
        let policy = json!({
            "failurePolicy": "Fail",
            "paramKind": { "apiVersion": format!("{ADMISSION}/v1"), "kind": "MutatingWebhookConfiguration" },
            "matchConstraints": { "resourceRules": [rule("", &["nodes"], &["CREATE"])] },
            "matchConditions": [{ "name": "gated", "expression": self.enforcement_condition() }],
            "validations": [{
                "expression": is_reviewed(),
                "message": "no nodeproof verifier has answered, so no new Node can register now",
                "reason": "Forbidden",
            }],
        });
        // The policy applies only while the mutating webhook is installed, so deleting the webhooks
        // turns the policy off too.
        let binding = json!({
            "policyName": REGISTRATION_POLICY,
            "paramRef": { "name": NAME, "parameterNotFoundAction": "Allow" },
            "validationActions": ["Deny"],
        });
        [
            object("ValidatingAdmissionPolicy", policy),
            object("ValidatingAdmissionPolicyBinding", binding),
        ]
    }

    fn fill_in(&self, text: &str) -> Vec<Value> {
        parse(
            &text.replace(&CALLBACK_PORT.to_string(), &self.callback_port.to_string()).replace(
                "serviceaccount:kube-system:",
                &format!("serviceaccount:{}:", self.namespace),
            ),
        )
    }

    pub(crate) fn webhook_configurations(&self) -> Vec<Value> {
        let Some(Webhooks { url, ca, .. }) = &self.webhooks else { return Vec::new() };
        let webhook = |name: &str,
                       path: &str,
                       fails_closed: bool,
                       rule: Value,
                       conditions: Value| {
            json!({
                "name": format!("{name}.nodeproof.io"),
                "admissionReviewVersions": ["v1"],
                // The webhook is never called through a Service, which would depend on a node that
                // this webhook must first admit.
                "clientConfig": { "url": format!("{url}{path}"), "caBundle": Bytes(ca.clone().into()) },
                "failurePolicy": if fails_closed && self.enforces { "Fail" } else { "Ignore" },
                "sideEffects": "NoneOnDryRun",
                "timeoutSeconds": 10,
                "rules": [rule],
                "matchConditions": conditions,
            })
        };
        let is_enforced = json!({ "name": "gated", "expression": self.enforcement_condition() });
        // Heartbeats change neither the provider ID nor the addresses, so they never wait for a
        // verifier.
        let changes = json!({
            "name": "changes",
            "expression": "oldObject == null || object.spec.?providerID != oldObject.spec.?providerID || \
                !object.status.?addresses.orValue([]).all(a, a in oldObject.status.?addresses.orValue([]))",
        });
        // A new Node that has the reviewed annotation is always validated, so a kubelet gains
        // nothing by forging the annotation.
        let reviewed = json!({ "name": "reviewed", "expression": format!("oldObject != null || {}", is_reviewed()) });
        let signers = json!({
            "name": "kubelet-signers",
            "expression": format!("object.spec.signerName in {}", json!([CLIENT_SIGNER, SERVING_SIGNER])),
        });
        let configuration = |kind: &str, webhooks: Value| json!({ "apiVersion": format!("{ADMISSION}/v1"), "kind": kind, "metadata": { "name": NAME }, "webhooks": webhooks });
        let (new_nodes, all_writes) = (
            rule("", &["nodes"], &["CREATE"]),
            rule("", &["nodes", "nodes/status"], &["CREATE", "UPDATE"]),
        );
        let new_requests = rule(CERTIFICATES, &["certificatesigningrequests"], &["CREATE"]);
        vec![
            configuration(
                "MutatingWebhookConfiguration",
                json!([
                    webhook("nodes", review::MUTATE_NODE, false, new_nodes, json!([is_enforced])),
                    // The CSR approver denies a request that this webhook did not see, so the
                    // webhook can fail open.
                    webhook(
                        "requests",
                        review::MUTATE_REQUEST,
                        false,
                        new_requests,
                        json!([signers])
                    ),
                ]),
            ),
            configuration(
                "ValidatingWebhookConfiguration",
                json!([webhook(
                    "nodes",
                    review::VALIDATE_NODE,
                    true,
                    all_writes,
                    json!([is_enforced, changes, reviewed])
                ),]),
            ),
        ]
    }

    /// Returns a CEL expression that is false for the exemptions of `Policy::check_node`, so that
    /// the API server can apply them without a verifier.
    fn enforcement_condition(&self) -> String {
        let (user, name) = ("request.userInfo.username", "object.metadata.?name.orValue('')");
        let (group, trusted) =
            (Exemptions::BREAK_GLASS_GROUP, json!(self.exemptions.trusted_users));
        let control_plane = self.is_control_plane(name, "");
        format!(
            "!('{group}' in request.userInfo.groups) && !({user} in {trusted}) && \
             !(({control_plane}) && ({user} == 'system:node:' + {name} || !{user}.startsWith('system:node:')))"
        )
    }

    /// Returns a CEL expression that matches control-plane names. Node names contain no characters
    /// that need escaping in CEL.
    fn is_control_plane(&self, value: &str, prefix: &str) -> String {
        let tests = self.exemptions.control_plane.iter().map(|pattern| match pattern {
            NamePattern::Exact(name) => format!("{value} == '{prefix}{name}'"),
            NamePattern::Prefix(start) => format!("{value}.startsWith('{prefix}{start}')"),
        });
        tests.reduce(|a, b| format!("{a} || {b}")).unwrap_or("false".into())
    }

    /// Returns a digest of everything that `authorization` takes from the config. An API server can
    /// be asked whether it has loaded the config with this digest.
    pub fn authorization_digest(&self) -> Option<String> {
        let Webhooks { url, ca, fails_closed, .. } = self.webhooks.as_ref()?;
        let all = json!([url, ca, fails_closed, self.is_control_plane("", "")]).to_string();
        Some(Fingerprint::of(all.as_bytes()).hex())
    }

    /// Returns the API server's `--authorization-config` file, and the kubeconfig that the file
    /// expects at `path`.
    pub fn authorization(&self, path: &str) -> Option<[Value; 2]> {
        let &Webhooks { ref url, ref ca, fails_closed, .. } = self.webhooks.as_ref()?;
        let probe = format!("{}{}", Access::CONFIG_PROBE_USER, self.authorization_digest()?);
        let control_plane = self.is_control_plane("request.user", "system:node:");
        let webhook = json!({
            "timeout": "2s",
            // "No opinion" is cached for `unauthorizedTTL`, so a revocation can be delayed by that
            // long.
            "authorizedTTL": "2s",
            "unauthorizedTTL": "2s",
            "failurePolicy": if fails_closed { "Deny" } else { "NoOpinion" },
            "subjectAccessReviewVersion": "v1",
            "matchConditionSubjectAccessReviewVersion": "v1",
            "connectionInfo": { "type": "KubeConfigFile", "kubeConfigFile": path },
            "matchConditions": [{ "expression": format!("request.user.startsWith('system:node:') && !({control_plane}) || request.user == '{probe}'") }],
        });
        let configuration = json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "AuthorizationConfiguration",
            "authorizers": [
                { "type": "Webhook", "name": NAME, "webhook": webhook },
                { "type": "Node", "name": "node" },
                { "type": "RBAC", "name": "rbac" },
            ],
        });
        let server = json!({ "server": format!("{url}{}", review::AUTHORIZE), "certificate-authority-data": Bytes(ca.clone().into()) });
        Some([configuration, kubeconfig(server, "api-server", json!({}))])
    }
}

/// Returns a kubeconfig with one server and one user.
pub fn kubeconfig(server: Value, user: &str, credential: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": NAME, "cluster": server }],
        "users": [{ "name": user, "user": credential }],
        "contexts": [{ "name": NAME, "context": { "cluster": NAME, "user": user } }],
        "current-context": NAME,
    })
}

fn rule(group: &str, resources: &[&str], operations: &[&str]) -> Value {
    json!({ "apiGroups": [group], "apiVersions": ["v1"], "resources": resources, "operations": operations })
}

fn is_reviewed() -> String {
    format!("'{REVIEWED}' in object.metadata.?annotations.orValue({{}})")
}

/// Returns a role and its binding for the cluster scope and for each namespace in `permissions`.
fn grant(name: &str, subjects: &Value, permissions: Vec<Permission>) -> Vec<Value> {
    let mut scopes = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for Permission { verb, group, resource, name, namespace, .. } in permissions {
        scopes.entry(namespace).or_default().entry((group, resource, name)).or_default().push(verb);
    }
    let mut objects = Vec::new();
    for (namespace, rules) in scopes {
        let rule = |((group, resource, name), verbs): ((_, _, Option<_>), _)| {
            let mut rule = json!({ "apiGroups": [group], "resources": [resource], "verbs": verbs });
            name.inspect(|name: &String| rule["resourceNames"] = json!([name]));
            rule
        };
        let (kind, metadata) = match namespace {
            Some(namespace) => ("Role", json!({ "name": name, "namespace": namespace })),
            None => ("ClusterRole", json!({ "name": name })),
        };
        let (version, rules) =
            (format!("{RBAC}/v1"), Value::from_iter(rules.into_iter().map(rule)));
        objects.push(
            json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules }),
        );
        objects.push(json!({
            "apiVersion": version,
            "kind": format!("{kind}Binding"),
            "metadata": metadata,
            "roleRef": { "apiGroup": RBAC, "kind": kind, "name": name },
            "subjects": subjects,
        }));
    }
    objects
}

/// Adds a common label, so that one selector finds all the objects.
fn labelled(mut objects: Vec<Value>) -> Vec<Value> {
    for object in &mut objects {
        object["metadata"]["labels"] = json!({ PART_OF: NAME });
    }
    objects
}

fn parse(text: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(text).expect("the files in deploy/ are YAML")
}
