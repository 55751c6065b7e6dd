//! The verifier's side of Azure, for one subscription.
//!
//! The attested document has only a VM's ID, while Resource Manager finds VMs by name. So the claim
//! has both, and the VM found under that name counts only if it has that ID.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use nodeproof_decision::Refusal;
use nodeproof_protocol::{CloudInstance, Fingerprint};
use nodeproof_ratelimit::KeyedRateLimiter;
use rustls_pki_types::UnixTime;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until, timeout};
use url::Url;

use super::credentials::{Credentials, Environment};
use super::document::Signers;
use super::vm::{Nic, PublicIp, Status, Vm};
use super::{NAME, nonce};
use crate::kops::{KopsEvidence, wrong_provider_refusal};
use crate::lookup::{
    Account, Api, Budget, FactKind, Kind, Page, Presented, Problem, Reply, Server, Settings,
    all_pages, is_name, is_uuid, signed,
};
use crate::verified::Verified;
use crate::{CallError, Caller, CallerClass};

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
        ("scale_set", FactKind::AnyCase),
        ("resource_group", FactKind::AnyCase),
        ("tags", FactKind::Pairs),
    ],
    has_evidence: true,
    has_endorsement_keys: false,
    open,
};

/// Azure gives a principal a bucket of 250 reads that gains 25 a second. The bucket for listing VMs
/// gains 300 a minute.
const BUDGET: Budget = Budget { per_minute: 220, burst: 120 };
const COMPUTE: (&str, &str) = ("api-version", "2024-07-01");
/// Only this API version returns the interfaces of a uniform scale set.
const NETWORK: (&str, &str) = ("api-version", "2018-10-01");
const WITH_STATE: (&str, &str) = ("$expand", "instanceView");
/// Lists cannot be filtered, so in a large subscription a list call can outlast the joins that wait
/// for it.
const LIST_TIMEOUT: Duration = Duration::from_secs(8);
const AVOID_LISTS_FOR: Duration = Duration::from_secs(300);
const GETS_AT_ONCE: usize = 12;
/// The claims of a VM that is over its rate limit wait for the next multiple of this interval, and
/// then share one lookup.
const OVER_LIMIT_INTERVAL: Duration = Duration::from_secs(20);

struct Subscription {
    api: Api<Credentials>,
    endpoint: String,
    id: String,
    groups: Vec<String>,
    networks: Vec<String>,
    signers: Signers,
    avoids_lists_until: Mutex<Instant>,
    /// Claims are rate limited by the VM ID in the attested document.
    claims: KeyedRateLimiter<String>,
    opened: Instant,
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
        claims: KeyedRateLimiter::new(Duration::from_secs(30), 12),
        opened: Instant::now(),
    }))
}

#[async_trait]
impl Account for Subscription {
    fn id(&self) -> Option<&str> {
        Some(&self.id)
    }

    fn is_held_back(&self) -> bool {
        self.api.is_held_back()
    }

    fn networks(&self) -> &[String] {
        &self.networks
    }

    /// Returns the URL that lists the VMs of the instance's resource group or uniform scale set.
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
        Presented { claimed, caller, evidence, binding, .. }: Presented<'_>,
    ) -> Result<Verified, Refusal> {
        let attested = self
            .signers
            .verify(
                &self.api.http,
                signed(evidence)?,
                &nonce(binding),
                caller.source,
                UnixTime::now(),
            )
            .await?;
        self.wait_for_rate_limit(&attested.vm_id, caller.class).await?;
        let mut parts = claimed.parts();
        parts.pop();
        parts.push(&attested.vm_id);
        parts[1] = &attested.subscription_id;
        CloudInstance::of(&parts)
            .map(Verified::by_document)
            .ok_or_else(|| Refusal::BadEvidence("the attested document names no VM".into()))
    }

    async fn attest_kops(
        &self,
        evidence: &KopsEvidence,
        body: Fingerprint,
        caller: Caller,
    ) -> Result<Verified, Refusal> {
        let KopsEvidence::Attested { resource, pkcs7 } = evidence else {
            return Err(wrong_provider_refusal());
        };
        let attested = self
            .signers
            .verify(&self.api.http, pkcs7, &body.hex()[..32], caller.source, UnixTime::now())
            .await?;
        self.wait_for_rate_limit(&attested.vm_id, caller.class).await?;
        let instance = super::instance(resource, &attested.vm_id)
            .filter(|instance| instance.parts()[1].eq_ignore_ascii_case(&attested.subscription_id));
        let wrong = || {
            Refusal::BadEvidence(
                "the token's resource is not a VM in the document's subscription".into(),
            )
        };
        instance.map(Verified::by_document).ok_or_else(wrong)
    }

    /// Only a resource's own name is unique. A computer name can repeat.
    fn enforces_unique_names(&self, one: &CloudInstance, other: &CloudInstance) -> bool {
        one.as_str().strip_suffix(one.id()) == other.as_str().strip_suffix(other.id())
    }

    async fn get(&self, instance: &CloudInstance) -> Result<Option<Server>, CallError> {
        let parts = instance.parts();
        let url =
            format!("{}/{}", self.place(instance).unwrap_or_default(), parts[parts.len() - 2]);
        let vm: Option<Vm> =
            json_unless_not_found(self.api.get(&url, &[COMPUTE, WITH_STATE]).await?)?;
        let Some(vm) = vm.filter(|vm| vm.instance().as_ref() == Some(instance)) else {
            return Ok(None);
        };
        let mut nics = Vec::new();
        for id in vm.candidate_nics() {
            nics.extend(
                self.api
                    .get(&format!("{}{id}", self.endpoint), &[NETWORK])
                    .await?
                    .json_if_found()?,
            );
        }
        let mut public = Vec::new();
        for id in vm.public_ips(&nics) {
            let reply = self.api.get(&format!("{}{id}", self.endpoint), &[NETWORK]).await;
            public.extend(unless_forbidden(reply.and_then(|reply| reply.json_if_found()))?);
        }
        vm.describe(&nics, &public)
            .map(Some)
            .ok_or_else(|| CallError::Failed(format!("{url} cannot be read")))
    }

    async fn list(&self, wanted: &[CloudInstance], _: Option<&str>) -> Result<Page, CallError> {
        let late = |_| Err(CallError::Failed(format!("the lists took over {LIST_TIMEOUT:?}")));
        let listed = timeout(LIST_TIMEOUT, self.by_lists(wanted)).await.unwrap_or_else(late);
        if let Err(CallError::Forbidden(_) | CallError::Failed(_)) = listed {
            *self.avoids_lists_until.lock().unwrap_or_else(PoisonError::into_inner) =
                Instant::now() + AVOID_LISTS_FOR;
        }
        Ok(Page { servers: listed?, next: None })
    }

    fn single_reads(&self) -> Option<usize> {
        self.avoids_lists().then_some(GETS_AT_ONCE)
    }

    /// Each URL names the subscription, so credentials for another subscription get an error.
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

    /// Limits the rate of claims for one VM. Any pod can get its VM's attested document, and
    /// chooses the name that is looked up. Azure gives one VM a bucket of only 36 reads, and a 429
    /// would pause every lookup. Over the limit, claims that the ledger knows wait and share a
    /// call, so that a pod cannot keep its node from renewing. Other claims are refused.
    async fn wait_for_rate_limit(&self, vm_id: &str, class: CallerClass) -> Result<(), Refusal> {
        match (self.claims.of(vm_id.into()).acquire(Duration::ZERO).await, class) {
            (Ok(()), _) => {}
            (Err(_), CallerClass::Owner | CallerClass::Known) => {
                let beats = self.opened.elapsed().as_secs() / OVER_LIMIT_INTERVAL.as_secs() + 1;
                sleep_until(self.opened + OVER_LIMIT_INTERVAL * beats as u32).await;
            }
            (Err(_), CallerClass::Stranger) => {
                return Err(Refusal::RateLimited(format!(
                    "the VM {vm_id:?} has made too many claims"
                )));
            }
        }
        Ok(())
    }

    async fn by_lists(&self, wanted: &[CloudInstance]) -> Result<Vec<Server>, CallError> {
        let (url, is_uniform) =
            (self.place(&wanted[0]).unwrap_or_default(), wanted[0].parts().len() == 6);
        let mut vms = if is_uniform {
            self.all(&url, &[COMPUTE, WITH_STATE]).await?
        } else {
            self.with_states(&url).await?
        };
        vms.retain(|vm: &Vm| vm.instance().is_some_and(|instance| wanted.contains(&instance)));
        let lists: BTreeSet<_> = vms
            .iter()
            .flat_map(Vm::candidate_nics)
            .filter_map(|id| list_containing(id, "networkInterfaces"))
            .collect();
        let mut nics = Vec::new();
        for list in lists {
            nics.extend(self.all::<Nic>(&format!("{}{list}", self.endpoint), &[NETWORK]).await?);
        }
        let ids = vms.iter().flat_map(|vm| vm.public_ips(&nics));
        let lists: BTreeSet<_> =
            ids.filter_map(|id| list_containing(id, "publicipaddresses")).collect();
        let mut public = Vec::new();
        for list in lists {
            public.extend(unless_forbidden(
                self.all::<PublicIp>(&format!("{}{list}", self.endpoint), &[NETWORK]).await,
            )?);
        }
        let unreadable = || CallError::Failed(format!("a VM of {url} cannot be read"));
        vms.iter().map(|vm| vm.describe(&nics, &public).ok_or_else(unreadable)).collect()
    }

    /// Lists plain VMs with their power states, which only the list for the whole subscription has.
    async fn with_states(&self, url: &str) -> Result<Vec<Vm>, CallError> {
        let states = format!(
            "{}/subscriptions/{}/providers/Microsoft.Compute/virtualMachines",
            self.endpoint, self.id
        );
        let (mut vms, states) = tokio::try_join!(
            self.all::<Vm>(url, &[COMPUTE]),
            self.all::<Status>(&states, &[COMPUTE, ("statusOnly", "true")])
        )?;
        let mut states: HashMap<_, _> = states
            .into_iter()
            .map(|vm| (vm.id.to_lowercase(), vm.properties.instance_view))
            .collect();
        for vm in &mut vms {
            vm.properties.instance_view = states.remove(&vm.id.to_lowercase()).flatten();
        }
        Ok(vms)
    }

    async fn all<T: DeserializeOwned>(
        &self,
        url: &str,
        query: &[(&str, &str)],
    ) -> Result<Vec<T>, CallError> {
        let origin = |url: &str| Url::parse(url).ok().map(|url| url.origin());
        let page = |link: Option<String>| async move {
            let is_first = link.is_none();
            let reply = match link {
                None => self.api.get(url, query).await?,
                Some(link) if origin(&link) == origin(url) => self.api.get(&link, &[]).await?,
                // Following this link would send the token to another host.
                Some(_) => {
                    return Err(CallError::Failed("a list's nextLink is on another host".into()));
                }
            };
            // A 404 on the first page means that the scale set or resource group is gone, and so
            // has no VMs. A 404 on a later page is an error, since that page may have had VMs.
            let list: Option<List<T>> =
                if is_first { json_unless_not_found(reply)? } else { Some(reply.json()?) };
            Ok(list.map_or((Vec::new(), None), |list| {
                (list.value, list.next_link.filter(|link| !link.is_empty()))
            }))
        };
        all_pages(page).await
    }
}

/// Returns `None` only for the error codes of a missing resource. Resource Manager also answers 404
/// for a subscription that it does not know, and so may a proxy.
fn json_unless_not_found<T: DeserializeOwned>(reply: Reply) -> Result<Option<T>, CallError> {
    const GONE: [&str; 4] =
        ["NotFound", "ResourceNotFound", "ParentResourceNotFound", "ResourceGroupNotFound"];
    let body = || serde_json::from_slice::<serde_json::Value>(&reply.body).unwrap_or_default();
    let is_gone = reply.status == 404 && GONE.iter().any(|code| body()["error"]["code"] == *code);
    if is_gone { Ok(None) } else { reply.json().map(Some) }
}

/// Treats a failed read as empty, so that a role that may not read public addresses does not stop
/// joins. A throttled read stays an error, and is retried.
fn unless_forbidden<T: Default>(read: Result<T, CallError>) -> Result<T, CallError> {
    match read {
        Err(CallError::Forbidden(_)) => Ok(T::default()),
        read => read,
    }
}

/// Returns the path of the list that contains this resource: the `kind` list of its uniform scale
/// set, or the list of its resource group.
fn list_containing(id: &str, kind: &str) -> Option<String> {
    let id = id.to_lowercase();
    let set = id.rsplit_once("/virtualmachines/").map(|(set, _)| format!("{set}/{kind}"));
    set.or_else(|| Some(id.rsplit_once('/')?.0.into()))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound = "T: DeserializeOwned")]
struct List<T> {
    /// An item that cannot be parsed fails the whole list, since it could be a wanted VM.
    value: Vec<T>,
    next_link: Option<String>,
}

#[cfg(test)]
mod tests;
