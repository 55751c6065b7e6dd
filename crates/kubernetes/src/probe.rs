//! Implements the cluster queries of `nodeproof check`. They leave no objects behind.

use std::ops::RangeInclusive;

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SubjectAccessReview,
    SubjectAccessReviewSpec, SubjectAccessReviewStatus,
};
use kube::Api;
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, PostParams};
use nodeproof_decision::Requester;
use serde_json::{Value, json};

use crate::cluster::{call, find};
use crate::manifests::{APPROVAL_POLICY, Installation};
use crate::names::NAME;
use crate::objects::reference;
use crate::permissions::{ADMISSION, CERTIFICATES, Permission, may};
use crate::{Cluster, Error};

const PROBE: &str = "nodeproof-check";

/// Describes how an admission object in the cluster compares with the object that the config
/// requires.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Installed {
    Missing,
    Different,
    UpToDate,
}

/// Describes a write that would let something other than the agent use the callback port.
#[derive(Debug, Clone, Copy)]
pub enum PortConflictProbe {
    HostPort,
    ExternalIp,
}

impl Cluster {
    pub async fn whoami(&self) -> Result<Requester, Error> {
        let review =
            call(self.all().create(&PostParams::default(), &SelfSubjectReview::default())).await?;
        let user = review.status.and_then(|status| status.user_info).unwrap_or_default();
        Ok(Requester {
            user: user.username.unwrap_or_default(),
            groups: user.groups.unwrap_or_default(),
            ..Requester::default()
        })
    }

    /// Returns the API server's minor version, such as 31 for 1.31.
    pub async fn minor_version(&self) -> Result<Option<u32>, Error> {
        Ok(call(self.client.apiserver_version()).await?.minor.trim_end_matches('+').parse().ok())
    }

    pub async fn allows(&self, permission: &Permission) -> Result<bool, Error> {
        let spec = SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes(permission)),
            ..Default::default()
        };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        Ok(call(self.all().create(&PostParams::default(), &review))
            .await?
            .status
            .is_some_and(|status| status.allowed))
    }

    /// Returns whether controller-manager would approve kubelet certificates for members of
    /// `groups`: for any node name if `any_name` is true, and otherwise for a node's own name.
    pub async fn is_auto_approved(
        &self,
        groups: Vec<String>,
        any_name: bool,
    ) -> Result<bool, Error> {
        let resource = if any_name {
            "certificatesigningrequests/nodeclient"
        } else {
            "certificatesigningrequests/selfnodeclient"
        };
        let groups = [groups, vec!["system:authenticated".into()]].concat();
        Ok(self
            .review(PROBE, groups, &may(&["create"], CERTIFICATES, resource, "")[0])
            .await?
            .allowed)
    }

    pub(crate) async fn review(
        &self,
        user: &str,
        groups: Vec<String>,
        permission: &Permission,
    ) -> Result<SubjectAccessReviewStatus, Error> {
        let spec = SubjectAccessReviewSpec {
            user: Some(user.into()),
            groups: Some(groups),
            resource_attributes: Some(attributes(permission)),
            ..Default::default()
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        Ok(call(self.all().create(&PostParams::default(), &review))
            .await?
            .status
            .unwrap_or_default())
    }

    /// Returns the kind, name and state of each policy, binding and webhook configuration of
    /// `installation`.
    pub async fn installed(
        &self,
        installation: &Installation,
    ) -> Result<Vec<(String, String, Installed)>, Error> {
        let mut found = Vec::new();
        for wanted in [
            installation.token_policy(),
            installation.policies(),
            installation.webhook_configurations(),
        ]
        .concat()
        {
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let (kind, name) = (text(&wanted["kind"]), text(&wanted["metadata"]["name"]));
            let state = match self.get(&wanted).await? {
                None => Installed::Missing,
                Some(object)
                    if ["spec", "webhooks"]
                        .iter()
                        .all(|part| has(&object[part], &wanted[part])) =>
                {
                    Installed::UpToDate
                }
                Some(_) => Installed::Different,
            };
            found.push((kind, name, state));
        }
        Ok(found)
    }

    /// Deletes the admission objects that need a running verifier. Returns the kind and name of
    /// each deleted object.
    pub async fn break_glass(&self) -> Result<Vec<String>, Error> {
        let mut deleted = Vec::new();
        for (kind, name) in [
            ("ValidatingWebhookConfiguration", NAME),
            ("MutatingWebhookConfiguration", NAME),
            ("ValidatingAdmissionPolicyBinding", APPROVAL_POLICY),
        ] {
            let was_there =
                self.delete(&reference(&format!("{ADMISSION}/v1"), kind, None, name)).await?;
            deleted.extend(was_there.then(|| format!("{kind} {name}")));
        }
        Ok(deleted)
    }

    /// Tries the write as a dry run. `Ok` means that the cluster would have accepted it.
    pub async fn try_port_conflict(
        &self,
        intrusion: PortConflictProbe,
        port: u16,
    ) -> Result<(), Error> {
        let (kind, spec) = match intrusion {
            PortConflictProbe::HostPort => {
                let ports = json!([{ "containerPort": port, "hostPort": port }]);
                (
                    "Pod",
                    json!({ "containers": [{ "name": PROBE, "image": PROBE, "ports": ports }] }),
                )
            }
            PortConflictProbe::ExternalIp => {
                ("Service", json!({ "ports": [{ "port": port }], "externalIPs": ["198.18.0.1"] }))
            }
        };
        self.create_probe(kind, spec, &PostParams { dry_run: true, ..PostParams::default() }).await
    }

    /// Finds the nodePort range by requesting an invalid nodePort. The API server reveals the range
    /// only in that error, and a dry run stops before the check.
    pub async fn node_port_range(&self) -> Result<RangeInclusive<u16>, Error> {
        let spec = json!({ "type": "NodePort", "ports": [{ "port": 1, "nodePort": 1 }] });
        let Err(error) = self.create_probe("Service", spec, &PostParams::default()).await else {
            find(self.probes("Service").delete(PROBE, &DeleteParams::default())).await?;
            return Err(Error::Failed(
                "the nodePort range starts at 1, and its end is not known".into(),
            ));
        };
        let range = |message: String| {
            let (first, rest) = message.split_once("valid ports is ")?.1.split_once('-')?;
            Some(
                first.parse().ok()?
                    ..=rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?,
            )
        };
        range(error.to_string()).ok_or(error)
    }

    async fn create_probe(
        &self,
        kind: &str,
        spec: Value,
        options: &PostParams,
    ) -> Result<(), Error> {
        let object = DynamicObject::new(PROBE, &core(kind)).data(json!({ "spec": spec }));
        call(self.probes(kind).create(options, &object)).await.map(drop)
    }

    fn probes(&self, kind: &str) -> Api<DynamicObject> {
        self.dynamic("v1", kind, Some("default"))
    }

    fn all<K: kube::Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }
}

fn core(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind))
}

fn attributes(
    Permission { verb, group, resource, name, namespace, .. }: &Permission,
) -> ResourceAttributes {
    let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
    ResourceAttributes {
        verb: Some((*verb).into()),
        group: Some((*group).into()),
        resource: Some(resource.into()),
        subresource: Some(subresource.into()),
        name: name.clone(),
        namespace: namespace.clone(),
        ..ResourceAttributes::default()
    }
}

/// Returns whether `found` equals `wanted` apart from the defaults that the API server adds.
fn has(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(found), Value::Object(wanted)) => {
            let narrows = |key: &str| {
                found.get(key).is_some_and(|set| *set != json!({})) && !wanted.contains_key(key)
            };
            ![
                "matchResources",
                "matchConditions",
                "namespaceSelector",
                "objectSelector",
                "excludeResourceRules",
            ]
            .into_iter()
            .any(narrows)
                && wanted
                    .iter()
                    .all(|(key, value)| found.get(key).is_some_and(|found| has(found, value)))
        }
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len()
                && found.iter().zip(wanted).all(|(found, wanted)| has(found, wanted))
        }
        _ => found == wanted,
    }
}
