//! Lists the RBAC permissions that the verifier needs. `manifests` grants this list and `check`
//! tests it, so the two cannot drift apart.

use std::fmt;

use crate::kops::{CONTROLLER, HOST_NAMESPACE, KOPS_GROUP};
use crate::ledger::GROUP;
use crate::names::{CLIENT_SIGNER, LEASE_NAMESPACE, NAME, NODE_LEASE_NAMESPACE, SERVING_SIGNER};
use crate::{deny_list, tokens};

pub(crate) const CERTIFICATES: &str = "certificates.k8s.io";
pub(crate) const ADMISSION: &str = "admissionregistration.k8s.io";

const ADMISSION_KINDS: [&str; 4] = [
    "validatingadmissionpolicies",
    "validatingadmissionpolicybindings",
    "validatingwebhookconfigurations",
    "mutatingwebhookconfigurations",
];

/// Describes the parts of the config that need extra permissions.
pub struct Needs {
    pub ledger: bool,
    pub resources: bool,
    pub own_requests: bool,
    pub tokens: bool,
    pub kops: bool,
    pub hosts: bool,
    /// This is the service account's namespace, if the verifier runs with a kubeconfig and so
    /// renews its own token.
    pub own_token: Option<String>,
    /// These are the namespace and the name of each Secret that holds a CA.
    pub secrets: Vec<(String, String)>,
}

#[derive(Debug, Clone)]
pub struct Permission {
    pub verb: &'static str,
    pub group: &'static str,
    /// The resource includes its subresource, if there is one.
    pub resource: &'static str,
    pub name: Option<String>,
    pub namespace: Option<String>,
    pub purpose: &'static str,
    /// The verifier can serve without an optional permission.
    pub is_optional: bool,
}

impl Needs {
    pub fn permissions(&self) -> Vec<Permission> {
        let read = ["get", "list", "watch"];
        let mut all = [
            may(&read, "", "nodes", "adoption and labels"),
            may(&["patch"], "", "nodes", "labels, taints and cordons"),
            may(&["delete"], "", "nodes", "node name takeovers"),
            may(&["list", "watch"], "", "services", "detecting Service port conflicts"),
            within("default", may(&["create"], "", "events", "Events")),
            may(&["list", "watch"], CERTIFICATES, "certificatesigningrequests", "the approver"),
            may(&["patch"], CERTIFICATES, "certificatesigningrequests/approval", "the approver"),
            named(CLIENT_SIGNER, may(&["approve"], CERTIFICATES, "signers", "the approver")),
            named(SERVING_SIGNER, may(&["approve"], CERTIFICATES, "signers", "the approver")),
            within(
                deny_list::NAMESPACE,
                named(
                    deny_list::NAME,
                    may(&["get", "list", "watch", "patch"], "", "configmaps", "revocation"),
                ),
            ),
            within(
                "default",
                named(
                    "kubernetes",
                    may(&["get"], "discovery.k8s.io", "endpointslices", "finding the API servers"),
                ),
            ),
            within(
                LEASE_NAMESPACE,
                may(&["list", "watch"], "coordination.k8s.io", "leases", "new control-plane hosts"),
            ),
            within(
                NODE_LEASE_NAMESPACE,
                may(
                    &["list"],
                    "coordination.k8s.io",
                    "leases",
                    "finding nodes that are switched off",
                ),
            ),
            optional(may(&["list", "delete"], "", "pods", "nodes revoke --evict")),
            optional(may(&["create"], "authorization.k8s.io", "subjectaccessreviews", "check")),
        ]
        .concat();
        for resource in ADMISSION_KINDS {
            all.extend(optional(may(&["get"], ADMISSION, resource, "check")));
        }
        if self.ledger {
            let write = [&read[..], &["create", "update", "delete"]].concat();
            all.extend(may(&write, GROUP, "nodeidentities", "the ledger"));
            all.extend(may(&write, GROUP, "nodenames", "the ledger"));
            for unwatched in ["endorsementkeys", "auditheads"] {
                all.extend(may(
                    &["get", "list", "create", "update", "delete"],
                    GROUP,
                    unwatched,
                    "the ledger",
                ));
            }
            all.extend(may(&["get", "create"], GROUP, "nodeledgers", "the ledger"));
            all.extend(may(&write, GROUP, "verifiers", "status"));
            all.extend(may(
                &["get", "list", "create", "patch", "delete"],
                GROUP,
                "auditchunks",
                "the audit log's copy",
            ));
        }
        if self.resources {
            for (kind, status) in [
                ("enforcements", "enforcements/status"),
                ("nodegroups", "nodegroups/status"),
                ("inventorymachines", "inventorymachines/status"),
            ] {
                all.extend(may(&["list", "watch"], GROUP, kind, "custom resources"));
                all.extend(may(&["update"], GROUP, status, "custom resources"));
            }
            all.extend(may(&["get", "patch"], GROUP, "enforcements", "keeping the mode"));
            all.extend(may(&["patch"], GROUP, "nodegroups", "keeping a group that has machines"));
        }
        if let Some(namespace) = &self.own_token {
            let renew =
                may(&["create"], "", "serviceaccounts/token", "renewing its own credential");
            all.extend(within(namespace, named(NAME, renew)));
        }
        if self.own_requests {
            all.extend(may(
                &["create", "get", "delete"],
                CERTIFICATES,
                "certificatesigningrequests",
                "issuer: csr",
            ));
        }
        if self.tokens {
            all.extend(within(
                tokens::NAMESPACE,
                may(&["create", "delete"], "", "secrets", "issuer: token"),
            ));
        }
        if self.kops {
            let follow = may(&["get"], "", "configmaps", "following kOps's updates");
            all.extend(within("kube-system", named(CONTROLLER, follow)));
        }
        if self.hosts {
            all.extend(within(
                HOST_NAMESPACE,
                may(&["get"], KOPS_GROUP, "hosts", "kOps's bare metal"),
            ));
        }
        for (namespace, name) in &self.secrets {
            all.extend(within(namespace, named(name, may(&["get"], "", "secrets", "its CAs"))));
        }
        all
    }
}

/// Returns what `status`, `nodes list` and the `audit` queries need.
pub(crate) fn of_viewers() -> Vec<Permission> {
    let own = [
        "auditchunks",
        "auditheads",
        "enforcements",
        "inventorymachines",
        "nodegroups",
        "nodeidentities",
        "nodeledgers",
        "nodenames",
        "verifiers",
    ];
    let own = own.into_iter().flat_map(|kind| may(&["get", "list", "watch"], GROUP, kind, ""));
    let admission = ADMISSION_KINDS.into_iter().flat_map(|kind| may(&["get"], ADMISSION, kind, ""));
    let others = [
        may(&["get", "list"], "", "nodes", ""),
        may(&["list"], "coordination.k8s.io", "leases", ""),
    ];
    own.chain(admission).chain(others.concat()).collect()
}

pub(crate) fn may(
    verbs: &[&'static str],
    group: &'static str,
    resource: &'static str,
    purpose: &'static str,
) -> Vec<Permission> {
    let permission = |&verb| Permission {
        verb,
        group,
        resource,
        name: None,
        namespace: None,
        purpose,
        is_optional: false,
    };
    verbs.iter().map(permission).collect()
}

pub(crate) fn named(name: &str, permissions: Vec<Permission>) -> Vec<Permission> {
    permissions.into_iter().map(|p| Permission { name: Some(name.into()), ..p }).collect()
}

pub(crate) fn within(namespace: &str, permissions: Vec<Permission>) -> Vec<Permission> {
    permissions.into_iter().map(|p| Permission { namespace: Some(namespace.into()), ..p }).collect()
}

fn optional(permissions: Vec<Permission>) -> Vec<Permission> {
    permissions.into_iter().map(|p| Permission { is_optional: true, ..p }).collect()
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        self.name.iter().try_for_each(|name| write!(f, " {name}"))?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in {namespace}"))
    }
}
