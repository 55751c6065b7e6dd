//! Sets up one honest EC2 instance and a policy that admits it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use nodeproof_decision::*;
use nodeproof_protocol::message::Finish;
use nodeproof_protocol::{Bytes, Claim, Fingerprint, Keys, PublicKey, Session, callback};
use rcgen::{CertificateParams, KeyPair, PublicKeyData, SigningKey};
use rustls_pki_types::CertificateDer;

pub const ME: &str = "aws/123456789012/eu-west-1/i-0000000a";
pub const WEEK: Duration = Duration::from_secs(7 * 86_400);
pub const SUBJECT: &str = "O=system:nodes/CN=system:node:node-a";
pub const OTHER: &str = "aws/123456789012/eu-west-1/i-0000000b";

pub struct World {
    pub policy: Policy,
    pub session: Session,
    pub identity: KeyPair,
    pub client: KeyPair,
    pub serving: KeyPair,
    pub attestation: Attestation,
    pub instance: Instance,
    pub record: Record,
    pub owner: Option<Owner>,
    pub has_node: bool,
    pub kubelets_renew: bool,
    pub outages: Vec<Outage>,
    pub node_addresses: Vec<String>,
    pub runs_api_server: bool,
    pub cluster_ca: Vec<CertificateDer<'static>>,
    pub port_conflicts: Vec<PortConflict>,
    pub now: Timestamp,
}

pub fn claim(text: &str) -> Claim {
    text.parse().unwrap()
}

#[expect(clippy::disallowed_methods, reason = "the tests stand in for a provider")]
pub fn attestation(instance: &str, evidence_kind: EvidenceKind) -> Attestation {
    Attestation::verified(claim(instance), evidence_kind)
}

/// Confirms a suspicion, as a provider does when the instance has really been deleted.
pub fn confirmed(absence: Absence) -> Option<Gone> {
    match absence {
        Absence::Gone(gone) => Some(gone),
        Absence::Suspected(suspected) => suspected.confirm(&LookupResult::NotListed, true),
        Absence::Present | Absence::Counting => None,
    }
}

pub fn terminated(instance: &str) -> Gone {
    confirmed(AbsenceTracker::default().judge(
        &claim(instance),
        &LookupResult::Terminated,
        Timestamp::MIN,
    ))
    .unwrap()
}

pub fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

pub fn public(key: &KeyPair) -> PublicKey {
    Bytes(key.subject_public_key_info()).try_into().unwrap()
}

pub fn csr(key: &KeyPair) -> Bytes {
    Bytes(CertificateParams::default().serialize_request(key).unwrap().der().to_vec())
}

pub fn group(name: &str, pool: &str) -> Group {
    let condition =
        |fact: &str, value: &str| Condition { fact: fact.into(), any_of: vec![value.into()] };
    Group {
        name: name.parse().unwrap(),
        scope: claim(ME).scope(),
        conditions: vec![condition("vpc", "vpc-1"), condition("pool", pool)],
        evidence_kinds: vec![EvidenceKind::Instance],
        membership: Membership::Matched { join_window: Duration::from_secs(3600) },
        name_from: "name".into(),
        families: vec![],
        labels: LabelRules::default(),
        tpm: Default::default(),
        listing_window: None,
        has_controller_manager: false,
        priority: None,
        is_closed: false,
    }
}

pub fn continuous_rules() -> ContinuousRules {
    ContinuousRules {
        interval: Duration::from_secs(1),
        stale_after: Duration::from_secs(60),
        on_stale: Consequence::Taint,
        on_bad: Consequence::Deny,
        max_affected: 10,
        ima_policy: None,
        ima_trial_policy: None,
    }
}

pub fn refusal<T>(result: Result<T, Refusal>) -> Refusal {
    result.err().expect("the join passed")
}

impl World {
    pub fn new() -> Self {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        let facts = [("vpc", "vpc-1"), ("pool", "web"), ("name", "Node-A"), ("role", "worker")];
        Self {
            policy: Policy {
                cluster: "prod".parse().unwrap(),
                callback_port: 3987,
                loopback: Loopback::Refused,
                api_name: Some("api.prod".parse().unwrap()),
                groups: vec![group("admin", "admin"), group("web", "web")],
                exemptions: Exemptions {
                    control_plane: vec!["control-*".parse().unwrap()],
                    ..Exemptions::default()
                },
            },
            session: Session {
                cluster: "prod".parse().unwrap(),
                claim: claim(ME),
                exporter: [1; 32].into(),
            },
            identity: new_key(),
            client: new_key(),
            serving: new_key(),
            attestation: attestation(ME, EvidenceKind::Instance),
            instance: Instance {
                id: claim(ME),
                state: State::Running,
                started: Some(now),
                launched: None,
                primary_addresses: vec![
                    "198.18.0.11".parse().unwrap(),
                    "fd00::11".parse().unwrap(),
                ],
                other_addresses: vec!["198.18.9.9".parse().unwrap()],
                dns_names: vec!["node-a".into(), "node-a.internal".into()],
                provider_id: Some("aws:///eu-west-1a/i-0000000a".into()),
                facts: facts.map(|(k, v)| (k.into(), v.into())).into(),
                unknown_facts: Default::default(),
            },
            record: Record::default(),
            owner: None,
            has_node: false,
            kubelets_renew: false,
            outages: vec![],
            node_addresses: vec![],
            runs_api_server: false,
            cluster_ca: vec![],
            port_conflicts: vec![],
            now,
        }
    }

    pub fn joined() -> Self {
        let mut world = Self::new();
        world.record = world.join().unwrap().next_record(&[], None);
        world
    }

    pub fn set(&mut self, fact: &str, value: &str) {
        self.instance.facts.insert(fact.into(), value.into());
    }

    /// Changes the kind of evidence that the caller shows.
    pub fn show(&mut self, evidence_kind: EvidenceKind) {
        self.attestation = attestation(&self.attestation.instance().to_string(), evidence_kind);
    }

    pub fn wait(&mut self, seconds: i64) {
        self.now = self.at(seconds);
    }

    /// Returns the time this many seconds from now.
    pub fn at(&self, seconds: i64) -> Timestamp {
        self.now + SignedDuration::from_secs(seconds)
    }

    pub fn keys(&self) -> Keys {
        Keys {
            identity: public(&self.identity),
            client: public(&self.client),
            serving: public(&self.serving),
        }
    }

    pub fn signature(&self) -> Vec<u8> {
        self.identity.sign(self.session.bind(&self.keys()).as_bytes()).unwrap()
    }

    pub fn claim_with(&self, signature: &[u8]) -> Result<Claimed, Refusal> {
        Claimed::check(self.session.clone(), self.keys(), signature, &self.policy)
    }

    pub fn locate_in(&self, lookup: LookupResult) -> Result<Located, Refusal> {
        let claimed = self.claim_with(&self.signature())?;
        claimed.locate(
            self.attestation.clone(),
            lookup,
            self.record.registration.as_ref(),
            &self.policy,
        )
    }

    pub fn lookup(&self) -> LookupResult {
        LookupResult::Found(Box::new(self.instance.clone()))
    }

    pub fn locate(&self) -> Result<Located, Refusal> {
        self.locate_in(self.lookup())
    }

    pub fn answer(&self) -> Result<Answered, Refusal> {
        let located = self.locate()?;
        let answer = callback::answer(&self.session.exporter, &located.challenge());
        located.check_answer(&answer, &self.port_conflicts)
    }

    pub fn finish(&self) -> Finish {
        Finish {
            rejoins: false,
            has_kubelet: false,
            client_csr: csr(&self.client),
            serving_csr: csr(&self.serving),
            labels: Default::default(),
            adoption: None,
            tpm: None,
        }
    }

    pub fn join_context(&self) -> JoinContext<'_> {
        JoinContext {
            lease: Default::default(),
            record: self.record.clone(),
            owner: self.owner.clone(),
            gone: None,
            tpm: Default::default(),
            others: Vec::new(),
            has_node: self.has_node,
            cluster_ca: &self.cluster_ca,
            agent_version: "1.2.3".parse().ok(),
            announced_pins: &[],
            outages: self.outages.clone(),
            kubelet_lifetime: self.kubelets_renew.then_some(WEEK),
            now: self.now,
        }
    }

    pub fn admit(&self, finish: Finish) -> Result<Admitted, Refusal> {
        self.admit_in(finish, self.join_context())
    }

    pub fn admit_in(&self, finish: Finish, context: JoinContext) -> Result<Admitted, Refusal> {
        self.answer()?.without_tpm().check_requests(finish)?.admit(context, &mut drop).result
    }

    pub fn join(&self) -> Result<Admitted, Refusal> {
        self.admit(self.finish())
    }

    /// Returns a client certificate that is valid for 100 seconds.
    pub fn certificate(&self, n: i64) -> Certificate {
        Certificate {
            usage: Usage::Client,
            serial: n.to_string(),
            fingerprint: Fingerprint::of(&n.to_be_bytes()),
            expires_at: self.now + SignedDuration::from_secs(100),
            renewal: None,
        }
    }

    /// Returns `instance` as an owner that has joined as node-a with certificate 1.
    pub fn owner_as(&self, instance: &str) -> Owner {
        Owner {
            instance: claim(instance),
            record: World::new().join().unwrap().next_record(&[self.certificate(1)], None),
        }
    }

    pub fn kubelet(&self, name: &str, certificate: i64) -> Requester {
        Requester {
            user: format!("system:node:{name}"),
            groups: vec!["system:nodes".into()],
            certificate: Some(self.certificate(certificate).fingerprint),
            is_impersonated: false,
        }
    }

    pub fn rules(&self) -> ClusterRules {
        ClusterRules {
            enforces: true,
            has_webhooks: true,
            kubelets_renew: self.kubelets_renew,
            client_lifetime: WEEK,
            serving_lifetime: WEEK,
            api_host: Some("api.prod".into()),
            started_at: self.now,
        }
    }

    pub fn health(&self, state: HealthState) -> Option<Health> {
        Some(Health {
            state,
            since: self.now,
            changed_at: self.now,
            problem: None,
            trial_failure: None,
            consequence: Consequence::Label,
            replica: "a".into(),
            counters: Default::default(),
            went_back: false,
            rules: Fingerprint::of(b""),
            relapses: 0,
        })
    }

    pub fn revocation(&self) -> Revocation {
        Revocation { at: self.now, by: "root".into(), note: None }
    }
}

/// Returns parameters for a request or a certificate. `subject` is written like `O=a/CN=b`.
pub fn parameters(subject: &str, names: &[&str]) -> CertificateParams {
    let mut parameters =
        CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
    parameters.distinguished_name = rcgen::DistinguishedName::new();
    for (kind, value) in subject.split('/').filter_map(|part| part.split_once('=')) {
        let kind = match kind {
            "O" => rcgen::DnType::OrganizationName,
            // `O2` is the same attribute as `O`, so that a subject can have it twice.
            "O2" => rcgen::DnType::CustomDnType(vec![2, 5, 4, 10]),
            _ => rcgen::DnType::CommonName,
        };
        parameters.distinguished_name.push(kind, value);
    }
    parameters
}
