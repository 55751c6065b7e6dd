//! Finds the Services that could intercept a callback. kube-proxy applies `externalIPs` and a load
//! balancer's address on every node, including the verifier's own host (CVE-2020-8554).

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Service;
use kube::Api;
use nodeproof_decision::PortConflict;

use crate::cache::key;
use crate::cluster::list;
use crate::{Cache, Cluster, Error};

/// A port conflict is remembered for this long after it ends, because kube-proxy's rules briefly
/// outlive their Service and a callback may take 15 seconds.
const LINGER: Duration = Duration::from_secs(20);
/// A join waits this long for the watch to load, so that it is not refused just after the verifier
/// starts.
const TIMEOUT: Duration = Duration::from_secs(3);

pub struct Services {
    cache: Cache<Vec<PortConflict>>,
    ended: Arc<Mutex<Vec<(Instant, PortConflict)>>>,
}

impl Cluster {
    pub fn watch_services(&self, port: u16) -> Services {
        let ended = Arc::new(Mutex::new(Vec::<(Instant, PortConflict)>::new()));
        let remember = {
            let ended = ended.clone();
            move |old: Option<&Vec<PortConflict>>| {
                let mut ended = ended.lock().unwrap_or_else(PoisonError::into_inner);
                ended.retain(|(at, _)| at.elapsed() < LINGER);
                ended.extend(old.into_iter().flatten().map(|old| (Instant::now(), old.clone())));
            }
        };
        let project =
            move |service| Some(port_conflicts(&service, port)).filter(|found| !found.is_empty());
        Services {
            cache: Cache::watch("Services", Api::all(self.client.clone()), project, remember),
            ended,
        }
    }

    pub async fn port_conflicts(&self, port: u16) -> Result<Vec<PortConflict>, Error> {
        let services = list(&Api::all(self.client.clone()), Default::default()).await?;
        Ok(services.iter().flat_map(|service| port_conflicts(service, port)).collect())
    }
}

impl Services {
    pub fn is_live(&self) -> bool {
        self.cache.is_live()
    }

    /// Returns the Service port conflicts that exist now or ended within `LINGER`.
    pub async fn port_conflicts(&self) -> Result<Vec<PortConflict>, Error> {
        if !self.cache.becomes_live(TIMEOUT).await {
            return Err(Error::Failed(
                "Services cannot be watched, so no callback can be trusted".into(),
            ));
        }
        let mut found = self.cache.values().concat();
        let ended = self.ended.lock().unwrap_or_else(PoisonError::into_inner);
        found.extend(
            ended.iter().filter(|(at, _)| at.elapsed() < LINGER).map(|(_, old)| old.clone()),
        );
        Ok(found)
    }
}

fn port_conflicts(service: &Service, port: u16) -> Vec<PortConflict> {
    let Some(spec) = &service.spec else { return Vec::new() };
    let tcp =
        || spec.ports.iter().flatten().filter(|p| p.protocol.as_deref().is_none_or(|p| p == "TCP"));
    let port_conflict = |address| PortConflict { service: key(service), address, port };

    let mut found = Vec::new();
    if tcp()
        .map(|p| p.node_port)
        .chain([spec.health_check_node_port])
        .any(|p| p == Some(port.into()))
    {
        found.push(port_conflict(None));
    }
    if tcp().any(|p| p.port == i32::from(port)) {
        let balancer = service.status.as_ref().and_then(|status| status.load_balancer.as_ref());
        let ingress = balancer.and_then(|balancer| balancer.ingress.as_ref()).into_iter().flatten();
        let addresses =
            spec.external_ips.iter().flatten().chain(ingress.filter_map(|at| at.ip.as_ref()));
        // Kubernetes also accepts forms such as 198.018.0.11. An address that cannot be parsed is
        // treated as matching every address.
        found.extend(addresses.map(|text| port_conflict(text.parse().ok())));
    }
    found
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn taken(spec: Value, ingress: Value) -> Vec<String> {
        let service = json!({ "metadata": {}, "spec": spec, "status": { "loadBalancer": { "ingress": ingress } } });
        let found = port_conflicts(&serde_json::from_value(service).unwrap(), 3987);
        found.iter().map(|d| d.address.map_or("all".into(), |ip| ip.to_string())).collect()
    }

    #[test]
    fn each_way_to_take_the_port_is_seen_and_no_other() {
        let external =
            |port: Value, ip| taken(json!({ "ports": [port], "externalIPs": [ip] }), json!([]));
        assert_eq!(external(json!({ "port": 3987 }), "198.18.0.11"), ["198.18.0.11"]);
        assert_eq!(external(json!({ "port": 3987 }), "198.018.0.11"), ["all"]);
        assert_eq!(external(json!({ "port": 80, "nodePort": 3987 }), "198.18.0.11"), ["all"]);
        assert!(external(json!({ "port": 80, "targetPort": 3987 }), "198.18.0.11").is_empty());
        assert!(external(json!({ "port": 3987, "protocol": "UDP" }), "198.18.0.11").is_empty());

        let ports = json!({ "ports": [{ "port": 3987 }] });
        assert_eq!(
            taken(ports.clone(), json!([{ "ip": "fd00::11" }, { "hostname": "a" }])),
            ["fd00::11"]
        );
        assert!(taken(ports, json!([])).is_empty());
        assert_eq!(taken(json!({ "healthCheckNodePort": 3987 }), json!([])), ["all"]);
    }
}
