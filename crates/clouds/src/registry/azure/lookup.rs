//! The verifier's half, for one subscription.
//!
//! The attested document has only a VM's ID, and Resource Manager knows VMs by name. So the claim
//! has both, and what is found under that name counts only if it has that ID.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use nodeproof_decision::Refusal;
use nodeproof_protocol::{Binding, CloudEvidence, CloudInstance};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};
use url::Url;

use super::credentials::{Credentials, Environment};
use super::document::Signers;
use super::vm::{Nic, Status, Vm};
use super::{NAME, nonce};
use crate::CallError;
use crate::lookup::{
    Account, Api, Budget, Items, Kind, Page, Problem, Server, Settings, Shape, all_pages, is_name,
    is_uuid, signed,
};
use crate::pace::Pacer;

pub const KIND: Kind = Kind {
    name: NAME,
    keys: &[
        "subscription",
        "resource_group",
        "network",
        "environment",
        "roots",
        "intermediates",
        "tenant_id",
        "client_id",
        "client_secret_file",
        "login_endpoint",
        "intermediates_endpoint",
        "metadata_endpoint",
    ],
    facts: &[
        ("scale_set", Shape::AnyCase),
        ("resource_group", Shape::AnyCase),
        ("tags", Shape::Pairs),
    ],
    has_evidence: true,
    has_endorsement_keys: false,
    has_unique_names: true,
    open,
};

/// A principal has a bucket of 250 reads that gains 25 a second; lists of VMs gain 300 a minute.
const BUDGET: Budget = Budget { per_minute: 450, burst: 120 };
const COMPUTE: (&str, &str) = ("api-version", "2024-07-01");
/// The one version that has a uniform set's interfaces.
const NETWORK: (&str, &str) = ("api-version", "2018-10-01");
const WITH_STATE: (&str, &str) = ("$expand", "instanceView");
/// Lists cannot be narrowed, and a large subscription's can outlast the joins that wait for them.
const LIST_PATIENCE: Duration = Duration::from_secs(8);
const AVOID_LISTS_FOR: Duration = Duration::from_secs(300);
const GETS_AT_ONCE: usize = 12;
const MAX_PACED_VMS: usize = 10_000;

struct Subscription {
    api: Api<Credentials>,
    endpoint: String,
    id: String,
    groups: Vec<String>,
    networks: Vec<String>,
    signers: Signers,
    avoids_lists_until: Mutex<Instant>,
    /// By URL.
    reads_of_vms: Mutex<HashMap<String, Arc<Pacer>>>,
}

fn open(settings: &Settings) -> Result<Box<dyn Account>, Problem> {
    let environment = Environment::of(settings)?;
    let is_network = |text: &str| {
        text.split_once('/').is_some_and(|(group, name)| is_name(group) && is_name(name))
    };
    Ok(Box::new(Subscription {
        id: settings.one("subscription", (is_uuid, "the subscription's ID"))?,
        groups: settings.several(
            "resource_group",
            (is_name, "the VMs' resource group, named with only letters, digits, '-', '_' and '.'"),
        )?,
        networks: settings
            .several("network", (is_network, "the virtual network as RESOURCE-GROUP/NAME"))?,
        api: Api::new(settings, Credentials::new(settings, &environment)?, BUDGET)?,
        endpoint: settings.url_or("endpoint", environment.management)?,
        signers: Signers::new(settings, environment.signer)?,
        avoids_lists_until: Instant::now().into(),
        reads_of_vms: Mutex::default(),
    }))
}

#[async_trait]
impl Account for Subscription {
    fn id(&self) -> Option<&str> {
        Some(&self.id)
    }

    fn networks(&self) -> &[String] {
        &self.networks
    }

    /// The URL of the VMs of its resource group, or of its uniform set.
    fn place(&self, instance: &CloudInstance) -> Option<String> {
        let (group, set) = match instance.parts()[..] {
            [_, _, group, _, _] => (group, String::new()),
            [_, _, group, set, _, _] => (group, format!("virtualMachineScaleSets/{set}/")),
            _ => return None,
        };
        let url = || format!("{}/Microsoft.Compute/{set}virtualMachines", self.providers_of(group));
        self.groups.iter().any(|own| own == group).then(url)
    }

    async fn attest(
        &self,
        claimed: &CloudInstance,
        evidence: &CloudEvidence,
        binding: Binding,
    ) -> Result<CloudInstance, Refusal> {
        let attested =
            self.signers.verify(&self.api.http, signed(evidence)?, &nonce(binding)).await?;
        let mut parts = claimed.parts();
        parts.pop();
        parts.push(&attested.vm_id);
        parts[1] = &attested.subscription_id;
        CloudInstance::of(&parts)
            .ok_or_else(|| Refusal::BadEvidence("the attested document names no VM".into()))
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let parts = instance.parts();
        let url =
            format!("{}/{}", self.place(instance).unwrap_or_default(), parts[parts.len() - 2]);
        if self.pacer_of(&url).turn(Duration::ZERO).await.is_err() {
            return Ok(self.by_lists(std::slice::from_ref(instance)).await?.pop());
        }
        let vm: Option<Vm> = self.api.get(&url, &[COMPUTE, WITH_STATE]).await?.json_if_there()?;
        Ok(self
            .describe(Vec::from_iter(vm), std::slice::from_ref(instance), Vec::new())
            .await?
            .pop())
    }

    async fn list(&self, wanted: &[CloudInstance], _: Option<&str>) -> Result<Page, CallError> {
        if wanted.len() <= GETS_AT_ONCE && self.avoids_lists() {
            let found = try_join_all(wanted.iter().map(|instance| self.get(instance))).await?;
            return Ok(Page { servers: found.into_iter().flatten().collect(), next: None });
        }
        let listed = self.by_lists(wanted).await;
        if let Err(CallError::Failed(_)) = listed {
            *self.avoids_lists_until.lock().unwrap_or_else(PoisonError::into_inner) =
                Instant::now() + AVOID_LISTS_FOR;
        }
        Ok(Page { servers: listed?, next: None })
    }

    fn ids_per_list(&self) -> usize {
        if self.avoids_lists() { GETS_AT_ONCE } else { usize::MAX }
    }

    /// Each URL names the subscription, so another's credentials get an error.
    async fn check(&self) -> Result<(), CallError> {
        for group in &self.groups {
            for (kind, version) in [
                ("Microsoft.Compute/virtualMachines", COMPUTE),
                ("Microsoft.Network/networkInterfaces", NETWORK),
            ] {
                let url = format!("{}/{kind}", self.providers_of(group));
                self.api.get(&url, &[version]).await?.shows(&format!("resource group {group}"))?;
            }
        }
        Ok(())
    }
}

impl Subscription {
    fn providers_of(&self, group: &str) -> String {
        format!("{}/subscriptions/{}/resourceGroups/{group}/providers", self.endpoint, self.id)
    }

    fn avoids_lists(&self) -> bool {
        Instant::now() < *self.avoids_lists_until.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One VM has a bucket of 36 reads that gains 12 a minute. A pod that emptied it through us would
    /// get a 429, which pauses every look-up.
    fn pacer_of(&self, vm: &str) -> Arc<Pacer> {
        let mut pacers = self.reads_of_vms.lock().unwrap_or_else(PoisonError::into_inner);
        if pacers.len() >= MAX_PACED_VMS {
            pacers.clear();
        }
        pacers
            .entry(vm.into())
            .or_insert_with(|| Pacer::new(Duration::from_secs(15), 12).into())
            .clone()
    }

    async fn by_lists(&self, wanted: &[CloudInstance]) -> Result<Vec<Server>, CallError> {
        let (url, parts) = (self.place(&wanted[0]).unwrap_or_default(), wanted[0].parts());
        let lists = async {
            if let [_, _, _, _set, _, _] = parts[..] {
                let nics = format!("{}networkInterfaces", url.trim_end_matches("virtualMachines"));
                return tokio::try_join!(
                    self.all(&url, &[COMPUTE, WITH_STATE]),
                    self.all(&nics, &[NETWORK])
                );
            }
            // Only the whole subscription's list has the states of plain VMs.
            let states = format!(
                "{}/subscriptions/{}/providers/Microsoft.Compute/virtualMachines",
                self.endpoint, self.id
            );
            let nics =
                format!("{}/Microsoft.Network/networkInterfaces", self.providers_of(parts[2]));
            let (mut vms, states, nics) = tokio::try_join!(
                self.all::<Vm>(&url, &[COMPUTE]),
                self.all::<Status>(&states, &[COMPUTE, ("statusOnly", "true")]),
                self.all(&nics, &[NETWORK]),
            )?;
            let mut states: HashMap<_, _> = states
                .into_iter()
                .map(|vm| (vm.id.to_lowercase(), vm.properties.instance_view))
                .collect();
            for vm in &mut vms {
                vm.properties.instance_view = states.remove(&vm.id.to_lowercase()).flatten();
            }
            Ok((vms, nics))
        };
        let late = |_| Err(CallError::Failed(format!("the lists took over {LIST_PATIENCE:?}")));
        let (vms, nics) = timeout(LIST_PATIENCE, lists).await.unwrap_or_else(late)?;
        self.describe(vms, wanted, nics).await
    }

    /// Fetches the interfaces that are not among `nics`, as one in another resource group is not.
    async fn describe(
        &self,
        mut vms: Vec<Vm>,
        wanted: &[CloudInstance],
        mut nics: Vec<Nic>,
    ) -> Result<Vec<Server>, CallError> {
        vms.retain(|vm| vm.instance().is_some_and(|instance| wanted.contains(&instance)));
        for id in
            vms.iter().flat_map(Vm::candidate_nics).filter(|id| id.starts_with("/subscriptions/"))
        {
            if !nics.iter().any(|nic| nic.id.eq_ignore_ascii_case(id)) {
                nics.extend(
                    self.api
                        .get(&format!("{}{id}", self.endpoint), &[NETWORK])
                        .await?
                        .json_if_there()?,
                );
            }
        }
        Ok(vms.iter().filter_map(|vm| vm.describe(&nics)).collect())
    }

    async fn all<T: DeserializeOwned>(
        &self,
        url: &str,
        query: &[(&str, &str)],
    ) -> Result<Vec<T>, CallError> {
        let origin = |url: &str| Url::parse(url).ok().map(|url| url.origin());
        let page = |link: Option<String>| async move {
            let reply = match link {
                None => self.api.get(url, query).await?,
                Some(link) if origin(&link) == origin(url) => self.api.get(&link, &[]).await?,
                // The token would go there.
                Some(_) => {
                    return Err(CallError::Failed("a list's nextLink is on another host".into()));
                }
            };
            // A set or a group that is gone has no VMs.
            let list = reply.json_if_there::<List<T>>()?;
            Ok(list.map_or((Vec::new(), None), |list| {
                (list.value.0, list.next_link.filter(|link| !link.is_empty()))
            }))
        };
        all_pages(page).await
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound = "T: DeserializeOwned")]
struct List<T> {
    value: Items<T>,
    next_link: Option<String>,
}
