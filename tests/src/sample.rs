//! Generates a synthetic audit log of a fleet on AWS with the real audit writer, for the benchmark
//! and the report.

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use nodeproof_audit::*;
use nodeproof_audit::{AttestationChange, PendingTpm};
use nodeproof_decision::{Check, EvidenceKind, Prior, Trust};
use nodeproof_decision::{Consequence, Health, HealthState};
use nodeproof_protocol::tpm::Attested;
use nodeproof_protocol::{AuditId, Bytes, Fingerprint};

const GROUPS: [&str; 4] = ["workers", "workers", "ingress", "databases"];
const WEEK: SignedDuration = SignedDuration::from_hours(7 * 24);

pub struct Sample {
    random: fastrand::Rng,
    has_joined: Vec<bool>,
    pub now: Timestamp,
}

/// The signing key is stored next to `directory`.
pub fn home(directory: &Path, replica: &str) -> LogDir {
    LogDir {
        directory: directory.into(),
        signer: Signer::open(&directory.with_extension("key")).unwrap().into(),
        stamp: WriterInfo {
            replica: replica.into(),
            version: "0.1.0",
            policy: Some(Fingerprint::of(b"policy")),
        },
        segment_bytes: 16 << 20,
    }
}

impl Sample {
    pub fn of_fleet(nodes: u32) -> Self {
        Self {
            random: fastrand::Rng::with_seed(1),
            has_joined: vec![false; nodes as usize],
            now: Timestamp::now(),
        }
    }

    /// Writes records that span the last two weeks. Nine in ten are joins.
    pub fn write(&mut self, home: &LogDir, records: u32) {
        let (mut chain, end, at_once) =
            (Chain::open(home, Role::Verifier).unwrap(), Timestamp::now(), records.div_ceil(2000));
        for first in (0..records).step_by(at_once as usize) {
            self.now = end - (2 * WEEK).mul_f64(1.0 - f64::from(first + 1) / f64::from(records));
            let batch: Vec<_> = (first..records.min(first + at_once))
                .map(|_| (AuditId::fresh(), self.any()))
                .collect();
            chain.append(&batch, self.now).unwrap();
        }
    }

    pub fn name(node: u32) -> String {
        format!("i-0{:016x}", u64::from(node + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn any(&mut self) -> Event {
        let node = self.random.u32(..self.has_joined.len() as u32);
        match self.random.u32(..1000) {
            0 => {
                self.refused(node, "identity_conflict", "another identity key has been registered")
            }
            1 => {
                let attempt = Attempt {
                    source: ([198, 19, 3, 7], 40_000).into(),
                    ..self.attempt(node, false)
                };
                let detail =
                    format!("{} answered, but not for this session", attempt.callback.unwrap());
                Event::Refused { attempt, reason: "callback_mismatch".into(), detail }
            }
            2..55 => self.refused(node, "instance_not_found", "the provider does not list it"),
            55..80 => self.refused(node, "cloud_unavailable", "ec2:DescribeInstances: timed out"),
            80..92 => self.refused(
                node,
                "name_taken",
                "the name is owned by an instance that is shutting down",
            ),
            92..100 => Event::Abandoned { attempt: self.attempt(node, false) },
            _ => self.joined(node),
        }
    }

    pub fn refused(&mut self, node: u32, reason: &str, detail: &str) -> Event {
        Event::Refused {
            attempt: self.attempt(node, reason == "identity_conflict"),
            reason: reason.into(),
            detail: detail.into(),
        }
    }

    pub fn joined(&mut self, node: u32) -> Event {
        let mut attempt = self.attempt(node, true);
        attempt.tpm = (node % 20 == 3).then(|| self.quote().into());
        let first_join = !std::mem::replace(&mut self.has_joined[node as usize], true);
        let certificates = vec![self.certificate("client"), self.certificate("serving")];
        Event::Joined {
            attempt,
            first_join,
            certificates,
            token_id: None,
            findings: Vec::new(),
            pinned: None,
        }
    }

    pub fn certificate(&mut self, usage: &str) -> IssuedCertificate {
        let serial = format!("{:032x}", self.random.u128(1 << 126..1 << 127));
        IssuedCertificate {
            usage: usage.into(),
            serial,
            fingerprint: self.hash(),
            expires_at: self.now + WEEK,
        }
    }

    pub fn attempt(&mut self, node: u32, proven: bool) -> Attempt {
        let (name, group) = (Self::name(node), GROUPS[node as usize % GROUPS.len()]);
        let address = IpAddr::from(Ipv4Addr::from(0xc612_0100 + node));
        let facts = [
            ("account", "111122223333"),
            ("auto_scaling_group", group),
            ("image", "ami-0123456789abcdef0"),
            ("instance_id", &name),
            ("instance_type", "m7i.large"),
            ("vpc", "vpc-0123456789abcdef0"),
            ("zone", "eu-west-1a"),
        ];
        let cloud = Cloud {
            state: "running".into(),
            evidence_kind: Some(EvidenceKind::Instance),
            started: Timestamp::from_second(1_790_000_000).ok(),
            addresses: vec![address],
            provider_id: Some(format!("aws:///eu-west-1a/{name}")),
            facts: facts.map(|(fact, value)| (fact.into(), value.into())).into(),
            ..Cloud::default()
        };
        let pinned =
            Prior { name: name.parse().ok(), group: group.parse().ok(), ..Prior::default() };
        let mut attempt = Attempt {
            step: if proven { Step::Finish } else { Step::Callback },
            proven,
            instance: Some(format!("aws/111122223333/eu-west-1/{name}")),
            agent_version: if node.is_multiple_of(9) { "0.1.0" } else { "0.2.0" }.parse().ok(),
            identity_key: Some(Fingerprint::of(name.as_bytes())),
            evidence: Some("instance credentials".into()),
            node: name.parse().ok(),
            group: group.parse().ok(),
            callback: Some((address, 3987).into()),
            cloud: Some(cloud.into()),
            ledger: if self.has_joined[node as usize] { pinned } else { Prior::default() },
            ..Attempt::from_source((address, self.random.u16(32_768..)).into())
        };
        use Check::*;
        for check in [
            Cluster,
            Signature,
            Evidence,
            LookUp,
            Group,
            Callback,
            Requests,
            Revocation,
            IdentityKey,
            Name,
        ] {
            attempt.checks.passed.insert(check, self.random.u64(..5000));
        }
        attempt
    }

    fn quote(&mut self) -> TpmEvidence {
        TpmEvidence {
            endorsement_key: self.hash(),
            trust: Some(Trust::Cloud),
            reset_count: Some(1),
            holds_identity: false,
            boot: None,
            boot_changed: self.random.u32(..100) == 0,
            pcrs: nodeproof_tpm::QUOTED_PCRS
                .map(|index| (index, Fingerprint::of(&[index]).hex()))
                .into(),
            event_log: self.hash(),
            endorsement: self.hash(),
            asked_the_cloud: false,
            reported: None,
            attestation_key: Bytes(vec![1; 88]),
            quote: Attested { message: Bytes(vec![2; 145]), signature: Bytes(vec![3; 72]) },
            nonce: self.hash().hex(),
        }
    }

    fn hash(&mut self) -> Fingerprint {
        Fingerprint::of(&self.random.u64(..).to_be_bytes())
    }

    /// Returns one event of each kind, with `text` in every free-text field.
    pub fn every_event(&mut self, text: &str, head: &Head) -> Vec<Event> {
        let (attempt, own, node) =
            (self.attempt(3, true), || text.to_owned(), || Self::name(3).parse().unwrap());
        let by = || Operator { user: own(), kubernetes_user: Some(own()) };
        let signing = || Signing {
            agentless: false,
            request: own(),
            user: own(),
            node: node(),
            instance: Some(own()),
            usage: "client".into(),
        };
        let (hash, edits) = (self.hash(), || [(own(), Some(own())), ("gone".into(), None)].into());
        let denied = Denied {
            gate: "request".into(),
            user: own(),
            credential: Some(hash),
            node: Some(node()),
            reason: "unknown_credential".into(),
            detail: own(),
            enforced: true,
        };
        let operator = |action: &str| Event::Operator {
            until: None,
            address: None,
            action: action.into(),
            by: by(),
            instance: own(),
            node: None,
            note: Some(own()),
            endorsement_key: Some(hash),
        };
        let mut events = vec![
            Event::Started { config: hash, inventory: Some(hash) },
            Event::Admitted {
                attempt: attempt.clone(),
                first_join: true,
                new_identity_key: true,
                replaces: Some(own()),
                adopts: Some(self.certificate("client")),
            },
            self.joined(3),
            self.refused(3, "callback_mismatch", text),
            Event::Refused {
                attempt: Attempt::from_source("[fd00::1]:1".parse().unwrap()),
                reason: "bad_request".into(),
                detail: own(),
            },
            Event::Abandoned { attempt: attempt.clone() },
            Event::Configured {
                attempt: Attempt { kops: Some("evidence_alone".into()), ..attempt.clone() },
            },
            Event::Rebooted { attempt },
            Event::AttestationChanged(
                AttestationChange {
                    instance: own(),
                    node: node(),
                    group: "workers".parse().unwrap(),
                    was: Some(HealthState::Good),
                    evidence: None,
                    health: Some(Health {
                        state: HealthState::Bad,
                        since: self.now,
                        changed_at: self.now,
                        problem: Some(own()),
                        trial_failure: Some(own()),
                        consequence: Consequence::Taint,
                        replica: own(),
                        counters: Default::default(),
                        went_back: false,
                        rules: hash,
                        relapses: 1,
                    }),
                }
                .into(),
            ),
            Event::TpmPending(PendingTpm {
                endorsement_key: hash,
                maker: Some(own()),
                source: "198.18.0.9:1".parse().unwrap(),
                claimed: node(),
            }),
            Event::Summary {
                since: self.now,
                count: 7,
                by_reason: [("no_group".into(), 7)].into(),
                by_source: [([198, 18, 0, 9].into(), 7)].into(),
                by_instance: [(own(), 1)].into(),
            },
            Event::Approved(signing()),
            Event::Issued { signing: signing(), certificate: self.certificate("client") },
            Event::Denied { denied, count: 2 },
            Event::ListingChanged {
                action: "removed".into(),
                instance: "inventory/worker-1".into(),
                node: "worker-1".parse().ok(),
            },
            Event::Published {
                taints: vec!["pci=true:NoSchedule".into()],
                node: node(),
                labels: edits(),
                annotations: edits(),
                by: Some(by()),
            },
            Event::Collected { instance: own(), node: Some(node()) },
            Event::Migrated { by: by(), records: 1 },
            Event::LedgerCreated(by()),
            Event::LedgerRestored {
                by: Some(by()),
                records: 3,
                gaps: vec!["a chain is missing".into()],
            },
            Event::ChainRetired { by: by(), head: head.clone(), note: Some(own()) },
            Event::InventoryLoaded { nodes: 1, changes: [(node(), own())].into() },
            Event::InventoryRejected { detail: own() },
            Event::ConfigLoaded {
                config: nodeproof_protocol::Fingerprint::of(b"config"),
                inventory: None,
                join_ca: nodeproof_protocol::Fingerprint::of(b"ca"),
                cluster_ca: Vec::new(),
                mode: Some("audit".into()),
            },
            Event::ConfigRejected { detail: own() },
            Event::TornLine { text: own(), by_a_crash: true },
            Event::Resumed { failure: own() },
            Event::Pruned { through: head.clone(), files: 0, is_archived: false },
            Event::HeadMismatch { head: head.clone() },
            Event::Stopped,
        ];
        events.extend(["enroll", "revoke", "reinstate", "forget"].map(operator));
        events
    }
}
