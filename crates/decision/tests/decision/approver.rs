//! Tests each action of the CSR approver, with no API server.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use nodeproof_decision::*;

use crate::signing::{joined, token};
use crate::world::*;

/// A cluster that answers whatever the approver asks for, and remembers what that was.
struct Cluster {
    world: World,
    rules: ClusterRules,
    lookup: LookupResult,
    lease: Option<Timestamp>,
    labels: BTreeMap<String, String>,
    fetched: Vec<CsrFact>,
}

impl Cluster {
    fn new() -> Self {
        let world = joined();
        Self {
            rules: world.rules(),
            lookup: world.lookup(),
            lease: None,
            labels: BTreeMap::new(),
            fetched: vec![],
            world,
        }
    }

    fn run(&mut self, request: &SigningRequest, ask: impl Fn(&Approver) -> CsrAction) -> CsrAction {
        let (world, rules) = (&self.world, &self.rules);
        let mut facts = CsrFacts { owner: world.owner.clone(), ..CsrFacts::default() };
        self.fetched.clear();
        loop {
            let approver =
                Approver { policy: &world.policy, rules, request, facts: &facts, now: world.now };
            let fact = match ask(&approver) {
                CsrAction::Fetch(fact) => fact,
                action => return action,
            };
            assert!(!self.fetched.contains(&fact), "{fact:?} is fetched twice");
            match &fact {
                CsrFact::Node(name) => {
                    let node = NodeMetadata {
                        name: name.clone(),
                        uid: "1".into(),
                        created_at: world.now,
                        finalizers: vec![],
                        labels: self.labels.clone(),
                        annotations: BTreeMap::new(),
                    };
                    facts.node = Some(world.has_node.then_some(node));
                }
                CsrFact::ApiServerLease(_) => facts.api_server_lease = Some(self.lease),
                CsrFact::NodeAddresses(_) => {
                    facts.node_addresses = Some(world.node_addresses.clone())
                }
                CsrFact::ApiAddresses => facts.api_addresses = Some(vec![[198, 18, 0, 1].into()]),
                CsrFact::Candidates(_) => {
                    facts.candidates = Some(vec![(claim(ME), self.lookup.clone())])
                }
                CsrFact::Instance(_) => facts.instance = Some(self.lookup.clone()),
            }
            self.fetched.push(fact);
        }
    }

    fn pending(&mut self, request: &SigningRequest) -> String {
        describe(&self.run(request, |approver| approver.on_pending()))
    }

    /// Judges a request that was made `age` seconds ago, and signed as certificate 2.
    fn signed(&mut self, request: &SigningRequest, age: i64) -> CsrAction {
        let created_at = self.world.now - SignedDuration::from_secs(age);
        let certificate = self.world.certificate(2);
        self.run(request, |approver| approver.on_signed(certificate.clone(), created_at))
    }

    fn renewal(&self, with: i64) -> SigningRequest {
        self.world.client(self.world.kubelet("node-a", with), "node-a")
    }

    fn record(&mut self) -> &mut Record {
        &mut self.world.owner.as_mut().unwrap().record
    }
}

fn describe(action: &CsrAction) -> String {
    match action {
        CsrAction::Ignore => "ignore".into(),
        CsrAction::Fetch(fact) => format!("fetch {fact:?}"),
        CsrAction::Approve(_) => "approve".into(),
        CsrAction::Deny(denial) => format!("deny {}", denial.code()),
        CsrAction::Report(denial) => format!("report {}", denial.code()),
        CsrAction::RetryLater(denial) => format!("retry {}", denial.code()),
        CsrAction::Allow(..) => "allow".into(),
    }
}

#[test]
fn a_renewal_costs_one_lookup_and_a_denial_none() {
    let mut cluster = Cluster::new();
    assert_eq!(cluster.pending(&cluster.renewal(1)), "approve");
    assert_eq!(cluster.fetched, [CsrFact::Instance(claim(ME))]);
    assert_eq!(cluster.pending(&cluster.renewal(9)), "deny unknown_credential");
    assert_eq!(cluster.fetched, []);
}

#[test]
fn audit_mode_reports_a_denial_but_still_denies_a_revoked_node() {
    let mut cluster = Cluster::new();
    cluster.rules.enforces = false;
    assert_eq!(cluster.pending(&cluster.renewal(9)), "report unknown_credential");
    cluster.record().revocation = Some(cluster.world.revocation());
    assert_eq!(cluster.pending(&cluster.renewal(1)), "deny revoked");
}

#[test]
fn a_cloud_that_lags_delays_a_request_and_does_not_deny_it() {
    let mut cluster = Cluster::new();
    cluster.lookup = LookupResult::NotListed;
    assert!(cluster.pending(&cluster.renewal(1)).starts_with("retry "));
}

#[test]
fn a_lifetime_is_required_only_where_the_webhook_sets_one() {
    let mut cluster = Cluster::new();
    let request = SigningRequest { lifetime: None, ..cluster.renewal(1) };
    assert_eq!(cluster.pending(&request), "deny lifetime_too_long");
    cluster.rules.has_webhooks = false;
    assert_eq!(cluster.pending(&request), "approve");
}

#[test]
fn only_a_fresh_lease_shows_that_a_name_is_a_control_plane_host() {
    let mut cluster = Cluster::new();
    cluster.world.owner = None;
    let request = cluster.world.client(token("zzzzzz", "system:bootstrappers"), "cp-2");
    let without = cluster.pending(&request);
    assert!(without.starts_with("deny "), "{without}");
    cluster.lease = Some(cluster.world.now - SignedDuration::from_secs(60));
    assert_eq!(cluster.pending(&request), without);
    cluster.lease = Some(cluster.world.now - SignedDuration::from_secs(10));
    assert_eq!(cluster.pending(&request), "approve");

    // Only a token's request is worth a read of the leases.
    cluster.pending(&cluster.world.client(cluster.world.kubelet("cp-2", 1), "cp-2"));
    assert_eq!(cluster.fetched, [CsrFact::Node("cp-2".parse().unwrap())]);
}

#[test]
fn a_trusted_controller_s_addresses_count_but_never_the_api_server_s() {
    let mut cluster = Cluster::new();
    cluster.world.node_addresses = ["198.18.7.7", "198.18.0.1", "api.prod"].map(Into::into).into();
    let serving = |cluster: &mut Cluster, name| cluster.pending(&cluster.world.serving(&[name]));
    assert_ne!(serving(&mut cluster, "198.18.7.7"), "approve");
    cluster.world.policy.exemptions.trusted_users = vec!["cloud-controller".parse().unwrap()];
    assert_eq!(serving(&mut cluster, "198.18.7.7"), "approve");
    assert_ne!(serving(&mut cluster, "198.18.0.1"), "approve");
    assert_ne!(serving(&mut cluster, "api.prod"), "approve");
    cluster.world.node_addresses.push("lb.internal".into());
    assert_eq!(serving(&mut cluster, "lb.internal"), "approve");
    cluster.rules.api_host = Some("LB.internal".into());
    assert_ne!(serving(&mut cluster, "lb.internal"), "approve");
    // Without the webhook, a kubelet can write any address into its own Node.
    cluster.rules.has_webhooks = false;
    assert_ne!(serving(&mut cluster, "198.18.7.7"), "approve");
}

#[test]
fn a_certificate_that_was_approved_here_is_allowed_with_no_lookup() {
    let mut cluster = Cluster::new();
    let request = cluster.renewal(1);
    cluster.record().approved.push(request.uid.clone());
    let CsrAction::Allow(certificate, next) = cluster.signed(&request, 0) else { panic!() };
    assert!(
        next.allows_certificate(Usage::Client, certificate.fingerprint) && next.approved.is_empty()
    );
    assert_eq!(certificate.renewal.unwrap().of, cluster.world.certificate(1).fingerprint);
    assert_eq!(cluster.fetched, []);
    *cluster.record() = *next;
    assert_eq!(describe(&cluster.signed(&request, 0)), "ignore");
}

#[test]
fn a_certificate_that_another_approved_is_judged_first() {
    let mut cluster = Cluster::new();
    let good = SigningRequest { lifetime: None, ..cluster.renewal(1) };
    assert_eq!(describe(&cluster.signed(&good, 0)), "allow");
    assert_eq!(describe(&cluster.signed(&cluster.renewal(9), 0)), "report unknown_credential");
    // The machine has joined since this request was made.
    assert_eq!(describe(&cluster.signed(&good, 5)), "ignore");
    cluster.rules.started_at += SignedDuration::from_secs(5);
    assert_eq!(describe(&cluster.signed(&cluster.renewal(9), 0)), "ignore");
    cluster.lookup = LookupResult::NotListed;
    assert!(describe(&cluster.signed(&good, 0)).starts_with("retry "));
}

#[test]
fn a_name_is_enough_only_for_a_node_that_an_agentless_verifier_has_labelled() {
    let mut cluster = Cluster::new();
    (cluster.world.owner, cluster.world.has_node) = (None, true);
    cluster.world.policy.exemptions.unadopted = Unadopted::Allow;
    let request = cluster.world.serving(&["node-a", "198.18.0.11"]);
    assert_eq!(cluster.pending(&request), "ignore");
    let (key, value) =
        ("node-restriction.kubernetes.io/attestation".to_owned(), "agentless".to_owned());
    cluster.labels.insert(key.clone(), "cloud".into());
    assert_eq!(cluster.pending(&request), "ignore");
    cluster.labels.insert(key, value);
    assert_eq!(cluster.pending(&request), "approve");
    assert_eq!(cluster.pending(&cluster.world.serving(&["198.18.0.12"])), "ignore");

    cluster.world.set(Instance::ENDORSEMENT_KEY, "sha256:00");
    cluster.lookup = cluster.world.lookup();
    assert_eq!(cluster.pending(&request), "ignore");
}
