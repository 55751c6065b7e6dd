//! The part of `check` that queries the cluster: the verifier's permissions, and the ways to get a
//! node certificate without nodeproof.

use std::path::Path;

use jiff::Timestamp;
use nodeproof_config::Config;
use nodeproof_decision::{PortConflict, Unadopted, Usage};
use nodeproof_kubernetes::manifests::{
    APPROVAL_POLICY, HOST_PORT_POLICY, Installation, SERVICE_POLICY,
};
use nodeproof_kubernetes::names::VERIFIER_GROUP;
use nodeproof_kubernetes::probe::{Installed, PortConflictProbe};
use nodeproof_kubernetes::{Cluster, Error as ApiError};
use nodeproof_ledger::Ledger;
use nodeproof_protocol::message::Node;
use nodeproof_protocol::printable;
use nodeproof_server::enforcement::credential::Credential;
use nodeproof_system::Error;

use super::Checks;

const APPLY: &str = "apply `nodeproof manifests`";
/// From this release on, the API server tells webhooks which certificate a caller used.
pub const LEAST_MINOR: u32 = 32;
const KUBEADM_TOKENS: &str = "system:bootstrappers:kubeadm:default-node-token";

pub(super) struct Probe<'a> {
    pub config: &'a Config,
    pub cluster: &'a Cluster,
    pub installation: Installation,
    pub ledger: Option<&'a dyn Ledger>,
    pub checks: &'a mut Checks,
}

impl Probe<'_> {
    /// `admin` is a kubeconfig for the checks that need permissions which the verifier should not
    /// have.
    pub async fn run(mut self, admin: Option<&Path>) -> Result<(), Error> {
        let admin = match admin {
            Some(path) => Cluster::connect(Some(path), None).await.map_err(Error::Usage)?,
            None => self.cluster.clone(),
        };
        if let Err(error) = self.access().await {
            self.checks.add("Kubernetes", Err(error.into()));
            return Ok(());
        }
        self.checks.revocation(self.config, self.cluster, &self.installation).await;
        let installed = self.installed().await;
        let are_approvals_held = self.or_skip("admission", installed) == Some(true);
        let doors = self.doors(&admin, are_approvals_held).await;
        self.or_skip("open doors", doors);
        let port = self.callback_port(&admin).await;
        self.or_skip("callback port", port);
        let nodes = self.nodes().await;
        self.or_skip("Nodes", nodes);
        Ok(())
    }

    async fn access(&mut self) -> Result<(), ApiError> {
        let (me, installation) = (self.cluster.whoami().await?, &self.installation);
        let user = printable(&me.user);
        let account = format!("system:serviceaccount:{}:nodeproof", installation.namespace);
        if me.node().is_some() {
            self.checks.fail(
                "Kubernetes",
                format!("{user} is a node, so the verifier would wait for its own webhook"),
            );
        } else if me.user != account && !me.groups.iter().any(|group| group == VERIFIER_GROUP) {
            self.checks.fail("Kubernetes", format!("the approval policy would stop {user}; use {account}, or a user in {VERIFIER_GROUP}"));
        } else {
            self.checks.add("Kubernetes", Ok(format!("the verifier is {user}")));
        }
        if self.cluster.minor_version().await?.is_some_and(|minor| minor < LEAST_MINOR) {
            self.checks.fail("Kubernetes", format!("before 1.{LEAST_MINOR} it does not say which certificate a node used, so every node would be denied"));
        }
        if !installation.enforces {
            self.checks
                .warn("Kubernetes", "in `mode: audit` only revoked and removed nodes are denied");
        }
        if installation.webhooks.is_none() {
            self.checks.warn("Kubernetes", "with no `webhooks`, Nodes are not checked");
        }

        let control_plane = self.config.control_plane(self.config.listen.port());
        if !installation.needs.ledger
            && control_plane.verifiers.len().max(control_plane.api_servers.len()) > 1
        {
            self.checks.warn("ledger", "an embedded ledger serves one verifier, which every API server must ask; for more, use `ledger: cluster`");
        }
        if let Some(end) = Credential::of(self.config).end(self.cluster) {
            self.checks.expiry("kubeconfig", end);
        }

        let mut has_all = true;
        for permission in installation.needs.permissions() {
            if !self.cluster.allows(&permission).await? {
                let detail = format!("may not {permission}, for {}; {APPLY}", permission.purpose);
                has_all = false;
                if permission.is_optional {
                    self.checks.warn("RBAC", &detail)
                } else {
                    self.checks.fail("RBAC", detail)
                }
            }
        }
        if has_all {
            self.checks.add("RBAC", Ok("has every permission that this config needs".into()));
        }
        Ok(())
    }

    /// Checks the installed policies and webhooks. Returns whether the approval policy is enforced.
    async fn installed(&mut self) -> Result<bool, ApiError> {
        let mut found = self.cluster.installed(&self.installation).await?;
        found.retain(|(.., state)| *state != Installed::UpToDate);
        for (kind, name, state) in &found {
            let problem = if *state == Installed::Missing {
                "is missing"
            } else {
                "is not what this config calls for"
            };
            self.checks.fail("admission", format!("the {kind} {name} {problem}; {APPLY}"));
        }
        if found.is_empty() {
            self.checks.add(
                "admission",
                Ok("the policies and webhooks are as `nodeproof manifests` prints them".into()),
            );
        }
        Ok(self.installation.enforces && found.iter().all(|(_, name, _)| name != APPROVAL_POLICY))
    }

    /// Finds the cases in which controller-manager would approve a node's certificate by itself.
    async fn doors(&mut self, admin: &Cluster, are_approvals_held: bool) -> Result<(), ApiError> {
        let tokens = admin.other_tokens().await;
        let tokens = self.or_skip("other tokens", tokens).unwrap_or_default();
        for (id, _) in &tokens {
            self.checks.warn(
                "other tokens",
                &format!("{} is live, and not from nodeproof", printable(id)),
            );
        }
        let mut groups: Vec<_> = tokens.into_iter().flat_map(|(_, groups)| groups).collect();
        groups.extend(
            [KUBEADM_TOKENS, nodeproof_decision::SigningRequest::TOKEN_GROUP].map(String::from),
        );
        groups.sort();
        groups.dedup();

        let mut doors = Vec::new();
        for group in groups {
            if self
                .cluster
                .is_auto_approved(vec![group.clone(), "system:bootstrappers".into()], true)
                .await?
            {
                doors.push(format!(
                    "a token in {} gets any node's certificate (nodeclient)",
                    printable(&group)
                ));
            }
        }
        for (any_name, door) in [
            (true, "any node gets any node's certificate (nodeclient)"),
            (false, "any node, a revoked one too, renews itself (selfnodeclient)"),
        ] {
            if self.cluster.is_auto_approved(vec![Node::KUBERNETES_GROUP.into()], any_name).await? {
                doors.push(door.into());
            }
        }
        if doors.is_empty() || are_approvals_held {
            let how = if doors.is_empty() {
                "no RBAC binding auto-approves node certificates".into()
            } else {
                format!("the policy {APPROVAL_POLICY} closes {}", doors.len())
            };
            self.checks.add("open doors", Ok(how));
            return Ok(());
        }
        for door in doors {
            self.fail_if_enforcing("open doors", format!("{door}; {APPLY}"));
        }
        Ok(())
    }

    async fn callback_port(&mut self, admin: &Cluster) -> Result<(), ApiError> {
        let port = self.installation.callback_port;
        for PortConflict { service, address, .. } in self.cluster.port_conflicts(port).await? {
            let address = address.map_or("every address".into(), |address| address.to_string());
            self.checks.fail(
                "callback port",
                format!("the Service {service} takes it on {address}; change or delete it"),
            );
        }
        for (intrusion, what, policy) in [
            (PortConflictProbe::HostPort, "a pod with that hostPort", HOST_PORT_POLICY),
            (PortConflictProbe::ExternalIp, "a Service with externalIPs on it", SERVICE_POLICY),
        ] {
            match admin.try_port_conflict(intrusion, port).await {
                Ok(()) => self
                    .checks
                    .fail("callback port", format!("a dry run of {what} passes; {APPLY}")),
                Err(error) if error.to_string().contains(policy) => {
                    self.checks.add("callback port", Ok(format!("a dry run of {what} is refused")))
                }
                Err(error) => drop(self.or_skip::<()>("callback port", Err(error))),
            }
        }
        let range = admin.node_port_range().await;
        if let Some(range) = self.or_skip("nodePort range", range) {
            let shown = format!("{}-{}", range.start(), range.end());
            if range.contains(&port) {
                self.checks.fail(
                    "nodePort range",
                    format!("{shown} holds callback.port {port}; choose a port outside it"),
                );
            } else {
                self.checks.add("nodePort range", Ok(format!("{shown}, which leaves out {port}")));
            }
        }
        Ok(())
    }

    async fn nodes(&mut self) -> Result<(), ApiError> {
        let Some(Ok(records)) =
            futures_util::future::OptionFuture::from(self.ledger.map(Ledger::records)).await
        else {
            return Ok(());
        };
        let exemptions = &self.config.policy.exemptions;
        let named: std::collections::HashSet<_> =
            records.iter().filter_map(|(_, record)| record.name()).collect();
        let mut nodes = self.cluster.nodes().await?;
        // A node can lack an allowed certificate after a restore of the ledger, or after a renewal
        // while no verifier was running.
        for (_, record) in records.iter().filter(|(_, record)| !record.is_revoked_or_removed()) {
            let has_credential = record.token.is_some()
                || !record.approved.is_empty()
                || record
                    .certificates
                    .iter()
                    .any(|own| own.usage == Usage::Client && own.expires_at > Timestamp::now());
            if let Some(registration) = record.registration.as_ref().filter(|registration| {
                !has_credential && nodes.iter().any(|node| node.name == registration.name)
            }) {
                self.checks.fail("Nodes", format!("{} has no live certificate on the allow-list; start nodeproof-resident there, or run `nodes remove`", registration.name));
            }
        }
        // With `when_down: deny`, only the API server's own config can exempt a host while the
        // verifier is down.
        let mut hosts = self.cluster.api_server_hosts().await?;
        hosts.retain(|_, _| {
            !self.installation.webhooks.as_ref().is_some_and(|hooks| hooks.fails_closed)
        });
        nodes.retain(|node| {
            !named.contains(&node.name)
                && !hosts.contains_key(&node.name)
                && !exemptions.is_control_plane(node.name.as_str())
        });
        for node in nodes
            .iter()
            .filter(|node| node.labels.contains_key("node-role.kubernetes.io/control-plane"))
        {
            self.fail_if_enforcing(
                "Nodes",
                format!(
                    "{} could not create its Node without a verifier; add it to control_plane_nodes",
                    node.name
                ),
            );
        }
        let unadopted = format!("not adopted: {}; see `nodeproof nodes list`", nodes.len());
        match (nodes.is_empty(), exemptions.unadopted) {
            (true, Unadopted::Deny) => self.checks.add("Nodes", Ok("all are covered".into())),
            (true, Unadopted::Allow) => self
                .checks
                .warn("Nodes", "all are covered; close the roll-out with `unadopted_nodes: deny`"),
            (false, Unadopted::Allow) => self.checks.warn("Nodes", &unadopted),
            (false, Unadopted::Deny) => self.fail_if_enforcing("Nodes", unadopted),
        }
        Ok(())
    }

    fn fail_if_enforcing(&mut self, name: &str, detail: String) {
        if self.installation.enforces {
            self.checks.fail(name, detail)
        } else {
            self.checks.warn(
                name,
                &format!(
                    "expected in `mode: audit`: {}",
                    detail.trim_end_matches(&format!("; {APPLY}"))
                ),
            )
        }
    }

    /// Reports a check that could not run, because omitting it would look like a pass.
    fn or_skip<T>(&mut self, name: &str, result: Result<T, ApiError>) -> Option<T> {
        let why = |error: &ApiError| match error {
            ApiError::NotAllowed(_) => {
                "permission denied; give --admin-kubeconfig an administrator's kubeconfig".into()
            }
            _ => error.to_string(),
        };
        result
            .inspect_err(|error| self.checks.warn(name, &format!("not checked: {}", why(error))))
            .ok()
    }
}
