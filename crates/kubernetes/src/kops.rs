//! Reads what the kOps listener needs: a Node's readiness and heartbeat, kOps's Host objects, and
//! the config of kops-controller.

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use nodeproof_decision::kops::SeenNode;
use nodeproof_protocol::NodeName;

use crate::cluster::find;
use crate::{Cluster, Error};

pub(crate) const KOPS_GROUP: &str = "kops.k8s.io";
pub(crate) const HOST_NAMESPACE: &str = "kops-system";

pub(crate) const CONTROLLER: &str = "kops-controller";

pub struct Host {
    /// The key is in PEM.
    pub public_key: String,
    pub instance_group: String,
}

impl Cluster {
    pub async fn seen_node(&self, name: &NodeName) -> Result<Option<SeenNode>, Error> {
        let Some(node) = find(Api::<Node>::all(self.client.clone()).get(name.as_str())).await?
        else {
            return Ok(None);
        };
        let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
        let ready = conditions.into_iter().find(|condition| condition.type_ == "Ready");
        Ok(Some(SeenNode {
            created_at: node.metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            is_ready: ready.as_ref().is_some_and(|ready| ready.status == "True"),
            heartbeat: ready.and_then(|ready| Some(ready.last_heartbeat_time?.0)),
            provider_id: node.spec.and_then(|spec| spec.provider_id).filter(|id| !id.is_empty()),
        }))
    }

    pub async fn kops_controller_config(&self) -> Result<Option<String>, Error> {
        let maps = Api::<ConfigMap>::namespaced(self.client.clone(), "kube-system");
        Ok(find(maps.get(CONTROLLER)).await?.and_then(|map| map.data?.remove("config.yaml")))
    }

    pub async fn host(&self, name: &NodeName) -> Result<Option<Host>, Error> {
        let resource = ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(KOPS_GROUP, "v1alpha2", "Host"),
            "hosts",
        );
        let hosts =
            Api::<DynamicObject>::namespaced_with(self.client.clone(), HOST_NAMESPACE, &resource);
        let found = find(hosts.get(name.as_str())).await.map_err(|error| match error {
            Error::Rejected { status: 404, .. } => Error::Rejected {
                status: 404,
                message: "hosts.kops.k8s.io is not defined; apply kOps's CRD for it".into(),
            },
            other => other,
        });
        Ok(found?.map(|host| {
            let text = |field| host.data["spec"][field].as_str().unwrap_or_default().into();
            Host { public_key: text("publicKey"), instance_group: text("instanceGroup") }
        }))
    }
}
