//! Stores the deny list in one ConfigMap, which is also the parameter of the admission policy that
//! enforces the list.
//!
//! The list is not a custom resource, because an API server that has just started can take 30
//! seconds to find a policy parameter of a custom kind.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use nodeproof_decision::DenyList;
use serde_json::json;

use crate::cluster::{call, find};
use crate::{Cache, Cluster, Error};

pub(crate) const NAMESPACE: &str = "kube-system";
pub(crate) const NAME: &str = "nodeproof-deny-list";
/// The name of this ConfigMap key includes the format version.
const LIST: &str = "v1.json";

impl Cluster {
    /// Returns the deny list and its resourceVersion.
    pub async fn deny_list(&self) -> Result<(DenyList, String), Error> {
        let message =
            format!("the ConfigMap {NAME} is missing; apply `nodeproof manifests --rbac-only`");
        let map =
            find(self.maps().get(NAME)).await?.ok_or(Error::Rejected { status: 404, message })?;
        // A missing or damaged list is read as empty, and is then rebuilt from the hosts' copies
        // and the ledger.
        let list = map.data.and_then(|data| serde_json::from_str(data.get(LIST)?).ok());
        Ok((list.unwrap_or_default(), map.metadata.resource_version.unwrap_or_default()))
    }

    pub async fn swap_deny_list(&self, from: &str, to: &DenyList) -> Result<(), Error> {
        let ids = to.certificates.keys().map(|hash| format!("X509SHA256={}", hash.hex()));
        // CEL cannot parse JSON, so the entries are also stored separated by spaces. No entry
        // contains a space.
        let denied = Vec::from_iter(to.nodes.keys().map(ToString::to_string).chain(ids)).join(" ");
        let list = serde_json::to_string(to).expect("a deny list is a JSON object");
        let data =
            json!({ LIST: list, "serial": to.serial.to_string(), "denied": format!(" {denied} ") });
        let patch = Patch::Merge(json!({ "metadata": { "resourceVersion": from }, "data": data }));
        call(self.maps().patch(NAME, &PatchParams::default(), &patch)).await.map(drop)
    }

    pub fn watch_deny_list(&self, changed: impl Fn() + Send + Sync + 'static) -> Cache<String> {
        let only = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        let version = |map: ConfigMap| map.metadata.resource_version;
        Cache::watch_selected("the deny list", self.maps(), only, version, move |_| changed())
    }

    /// Returns the serial of the deny list that this API server uses to refuse writes. The
    /// admission policy reports the serial when it rejects this dry run.
    pub(crate) async fn deny_list_in_force(&self) -> Result<Option<u64>, Error> {
        let (dry_run, probe) =
            (PatchParams::default().dry_run(), Patch::Merge(json!({ "data": { "probe": "" } })));
        match call(self.maps().patch(NAME, &dry_run, &probe)).await {
            Ok(_) => Ok(None),
            Err(Error::Rejected { message, status: 403 }) => {
                Ok(message.rsplit_once("deny list ").and_then(|(_, serial)| serial.parse().ok()))
            }
            Err(error) => Err(error),
        }
    }

    fn maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), NAMESPACE)
    }
}
