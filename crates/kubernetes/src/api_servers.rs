//! Finds where each of the cluster's API servers runs and what it enforces.
//!
//! No answer comes from a file or a config. Each comes from a request that the API server evaluates
//! as it would a node's request.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use jiff::Timestamp;
use k8s_openapi::api::authorization::v1::SubjectAccessReviewStatus;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::api::ListParams;
use kube::runtime::watcher;
use nodeproof_protocol::{NodeName, printable};
use nodeproof_revoker::{Probe, UNREACHABLE_URL};

use crate::cluster::{call, find, list};
use crate::names::LEASE_NAMESPACE;
use crate::permissions::may;
use crate::review::Access;
use crate::{Cache, Cluster, Error};

const LEASES: &str = "apiserver.kubernetes.io/identity=kube-apiserver";

/// Connects directly to one API server, bypassing any load balancer.
pub struct ApiServer(Cluster);

impl Cluster {
    /// Returns the endpoints of the `kubernetes` Service.
    pub async fn api_server_addresses(&self) -> Result<BTreeSet<SocketAddr>, Error> {
        let slices = Api::<EndpointSlice>::namespaced(self.client.clone(), "default");
        let Some(slice) = find(slices.get("kubernetes")).await? else { return Ok(BTreeSet::new()) };
        let port = slice.ports.iter().flatten().find_map(|port| port.port?.try_into().ok());
        let addresses = slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
        Ok(addresses.filter_map(|text| Some(SocketAddr::new(text.parse().ok()?, port?))).collect())
    }

    pub fn api_server(&self, address: SocketAddr) -> Result<ApiServer, Error> {
        self.at(address).map(ApiServer)
    }

    /// Returns the API servers' hosts, each with the time that its lease was last renewed. Nodes
    /// cannot write to these leases.
    pub async fn api_server_hosts(&self) -> Result<BTreeMap<NodeName, Timestamp>, Error> {
        let leases = list(&self.leases(), ListParams::default().labels(LEASES)).await?;
        let mut seen = Vec::from_iter(
            leases.into_iter().filter_map(|lease| Some((host(&lease)?, lease.spec?.renew_time?.0))),
        );
        // If a host has two leases, sorting makes the map keep the later renewal.
        seen.sort();
        Ok(seen.into_iter().collect())
    }

    /// Watches the hosts that have an API server lease. Kubernetes deletes such a lease an hour
    /// after its last renewal.
    pub fn watch_api_server_hosts(&self) -> Cache<NodeName> {
        Cache::watch_selected(
            "API servers' leases",
            self.leases(),
            watcher::Config::default().labels(LEASES),
            |lease| host(&lease),
            |_| {},
        )
    }

    fn leases(&self) -> Api<Lease> {
        Api::namespaced(self.client.clone(), LEASE_NAMESPACE)
    }
}

fn host(lease: &Lease) -> Option<NodeName> {
    lease.metadata.labels.as_ref()?.get("kubernetes.io/hostname")?.parse().ok()
}

impl ApiServer {
    /// Returns its release, such as `v1.34.3`, once it is ready to serve.
    pub async fn version(&self) -> Result<String, Error> {
        let ready = kube::core::Request::new("").get("readyz", &Default::default());
        call(self.0.client.request_text(ready.map_err(|cause| Error::Failed(cause.to_string()))?))
            .await?;
        Ok(printable(&call(self.0.client.apiserver_version()).await?.git_version))
    }

    /// Returns whether the verifier is in enforce mode, or `None` if this API server does not ask a
    /// verifier to authorize nodes' requests.
    pub async fn verifier_enforces(&self) -> Result<Option<bool>, Error> {
        self.answer_for(Access::PROBE_USER).await
    }

    /// Returns whether this API server has loaded the authorization config with this digest. The
    /// check needs a running verifier.
    pub async fn has_config(&self, digest: &str) -> Result<bool, Error> {
        Ok(self.answer_for(&format!("{}{digest}", Access::CONFIG_PROBE_USER)).await?.is_some())
    }

    /// Returns whether the revoker on this API server's host has reached the state that `probe`
    /// describes, and the API server has loaded the result.
    pub async fn has(&self, probe: Probe) -> Result<bool, Error> {
        let status = self.review(&probe.user()).await?;
        let is_ours = status.evaluation_error.is_some_and(|error| error.contains(UNREACHABLE_URL));
        Ok(status.denied == Some(true) && is_ours)
    }

    /// Returns the serial of the deny list that this API server uses to refuse writes.
    pub async fn deny_list_serial(&self) -> Result<Option<u64>, Error> {
        self.0.deny_list_in_force().await
    }

    async fn answer_for(&self, user: &str) -> Result<Option<bool>, Error> {
        let reason = self.review(user).await?.reason.unwrap_or_default();
        Ok([true, false]
            .into_iter()
            .find(|enforces| reason.contains(&Access::probe_answer(*enforces))))
    }

    async fn review(&self, user: &str) -> Result<SubjectAccessReviewStatus, Error> {
        self.0.review(user, Vec::new(), &may(&["get"], "", "nodes", "")[0]).await
    }
}
