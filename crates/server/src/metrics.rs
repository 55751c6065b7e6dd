//! Prometheus metrics. No label value comes from a caller, so no caller can add a series.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nodeproof_audit::Head;
use nodeproof_decision::HealthState;
use nodeproof_protocol::ReasonCode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Metric, Registry};

/// Each new head of the audit chain creates a new series, so the head is updated only this often
/// and not at every scrape.
const HEAD_PERIOD: Duration = Duration::from_secs(300);

type By<M> = Family<[(&'static str, &'static str); 1], M>;

pub struct Metrics {
    registry: Registry,
    joins: By<Counter>,
    join_duration: Histogram,
    refusals: By<Counter>,
    abandoned: Counter,
    connections: By<Counter>,
    inventory_nodes: Gauge,
    inventory_ok: Gauge,
    config_ok: Gauge,
    audit_records: Gauge,
    audit_head: Family<[(&'static str, String); 1], Gauge>,
    head_set_at: Mutex<Option<Instant>>,
    audit_jobs: By<Gauge>,
    ca_expiry: By<Gauge>,
    reviews: Family<[(&'static str, &'static str); 2], Counter>,
    webhook_strangers: Counter,
    protections: By<Gauge>,
    removals_held: Gauge,
    attestations: By<Counter>,
    attestation_sessions: Gauge,
    attested_nodes: By<Gauge>,
    attestation_held: Gauge,
}

/// What happened to a connection before its first request.
#[derive(Clone, Copy)]
pub enum Opening {
    Established,
    /// The caller sent nothing, as a load balancer's health check does.
    Empty,
    HandshakeFailed,
    OverLimit,
    /// The connection was closed in favour of another before its handshake finished.
    Evicted,
}

impl Default for Metrics {
    fn default() -> Self {
        fn add<M: Metric + Clone>(to: &mut Registry, name: &str, help: &str, metric: M) -> M {
            to.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("nodeproof");
        let r = &mut registry;
        r.register("build", "This verifier's release", Info::new([("version", crate::VERSION)]));
        let seconds = Histogram::new(exponential_buckets(0.005, 2.0, 14));
        let metrics = Self {
            joins: add(r, "joins", "Joins that got credentials", By::default()),
            join_duration: add(
                r,
                "join_duration_seconds",
                "From handshake to credentials",
                seconds,
            ),
            refusals: add(r, "refusals", "Joins that were refused", By::default()),
            abandoned: add(r, "abandoned", "Joins whose caller left", Counter::default()),
            connections: add(r, "connections", "Connections to the join port", By::default()),
            inventory_nodes: add(r, "inventory_nodes", "Inventory entries", Gauge::default()),
            inventory_ok: add(r, "inventory_ok", "0 while the file is broken", Gauge::default()),
            config_ok: add(
                r,
                "config_ok",
                "0 while a changed config is rejected",
                Gauge::default(),
            ),
            audit_records: add(r, "audit_records", "Records in the chain", Gauge::default()),
            audit_head: add(r, "audit_head", "A recent head of the chain", Family::default()),
            head_set_at: None.into(),
            audit_jobs: add(r, "audit_task_ok", "0 while that task fails", By::default()),
            ca_expiry: add(r, "ca_expiry_timestamp_seconds", "CA expiry time", By::default()),
            reviews: add(
                r,
                "reviews",
                "Verdicts of the webhooks and the approver",
                Family::default(),
            ),
            webhook_strangers: add(
                r,
                "webhook_strangers",
                "Callers outside allow_from",
                Counter::default(),
            ),
            protections: add(r, "protection_ok", "0 if off on any API server", By::default()),
            removals_held: add(
                r,
                "removals_held",
                "Machines that went missing with many others",
                Gauge::default(),
            ),
            attestations: add(r, "attestations", "Quotes between joins", By::default()),
            attestation_sessions: add(
                r,
                "attestation_sessions",
                "Agents that are connected to attest",
                Gauge::default(),
            ),
            attested_nodes: add(
                r,
                "attested_nodes",
                "Machines with a TPM, by attestation state",
                By::default(),
            ),
            attestation_held: add(
                r,
                "attestation_held",
                "Failing machines that are spared, as too many fail",
                Gauge::default(),
            ),
            registry,
        };
        // A series that starts at 1 hides its first event from `increase()`.
        for code in ReasonCode::ALL {
            metrics.refusals.get_or_create(&[("reason", code.as_str())]).inc_by(0);
        }
        for first in [true, false] {
            metrics.joins.get_or_create(&kind(first)).inc_by(0);
        }
        for review_kind in ["request", "node", "certificate"] {
            metrics.reviews.get_or_create(&review(review_kind, false)).inc_by(0);
        }
        for outcome in ["unchanged", "changed", "refused"] {
            metrics.attestations.get_or_create(&[("outcome", outcome)]).inc_by(0);
        }
        metrics.attested_nodes(&[], 0);
        metrics.inventory_ok.set(1);
        metrics.config_ok.set(1);
        metrics
    }
}

impl Metrics {
    pub fn joined(&self, first: bool, took: Duration) {
        self.joins.get_or_create(&kind(first)).inc();
        self.join_duration.observe(took.as_secs_f64());
    }

    pub fn refused(&self, code: ReasonCode) {
        self.refusals.get_or_create(&[("reason", code.as_str())]).inc();
    }

    pub fn abandoned(&self) {
        self.abandoned.inc();
    }

    pub fn connection(&self, opening: Opening) {
        let outcome = match opening {
            Opening::Established => "established",
            Opening::Empty => "empty",
            Opening::HandshakeFailed => "handshake_failed",
            Opening::Evicted => "evicted",
            Opening::OverLimit => "over_limit",
        };
        self.connections.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn reviewed(&self, review_kind: &'static str, passed: bool) {
        self.reviews.get_or_create(&review(review_kind, passed)).inc();
    }

    pub fn webhook_stranger(&self) {
        self.webhook_strangers.inc();
    }

    pub fn protection(&self, protection: &'static str, is_on: bool) {
        self.protections.get_or_create(&[("protection", protection)]).set(is_on.into());
    }

    pub fn removals_held(&self, machines: usize) {
        self.removals_held.set(machines as i64);
    }

    pub fn attestation(&self, outcome: &'static str) {
        self.attestations.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn attestation_sessions(&self, more: i64) {
        self.attestation_sessions.inc_by(more);
    }

    /// `states` has the state of each machine.
    pub fn attested_nodes(&self, states: &[&str], held: usize) {
        for state in HealthState::NAMES {
            self.attested_nodes
                .get_or_create(&[("state", state)])
                .set(states.iter().filter(|own| **own == state).count() as i64);
        }
        self.attestation_held.set(held as i64);
    }

    pub fn inventory_loaded(&self, nodes: usize) {
        self.inventory_nodes.set(nodes as i64);
        self.inventory_ok.set(1);
    }

    pub fn config_ok(&self, is_ok: bool) {
        self.config_ok.set(is_ok.into());
    }

    pub fn inventory_rejected(&self) {
        self.inventory_ok.set(0);
    }

    pub fn ca_expires(&self, ca: &'static str, at: Timestamp) {
        self.ca_expiry.get_or_create(&[("ca", ca)]).set(at.as_second());
    }

    pub fn audit_job(&self, job: &'static str, is_ok: bool) {
        self.audit_jobs.get_or_create(&[("task", job)]).set(is_ok.into());
    }

    pub fn render(&self, head: &Head) -> String {
        self.audit_records.set(head.seq as i64);
        let mut set_at = self.head_set_at.lock().unwrap_or_else(PoisonError::into_inner);
        if set_at.is_none_or(|at| at.elapsed() >= HEAD_PERIOD) {
            *set_at = Some(Instant::now());
            self.audit_head.clear();
            self.audit_head.get_or_create(&[("head", head.to_string())]).set(1);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a String takes any text");
        text
    }
}

fn kind(first: bool) -> [(&'static str, &'static str); 1] {
    [("kind", if first { "first" } else { "renewal" })]
}

fn review(review_kind: &'static str, passed: bool) -> [(&'static str, &'static str); 2] {
    [("gate", review_kind), ("verdict", if passed { "passed" } else { "denied" })]
}
