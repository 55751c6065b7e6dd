//! Simulates thousands of AWS nodes in one process, each with its own address and key. They make
//! complete joins with the agent's library, and differ from agents only in having no metadata
//! service and no disk.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nodeproof_agent::connection::Connection;
use nodeproof_agent::keys::PrivateKey;
use nodeproof_agent::{Error, Retry, Settings};
use nodeproof_protocol::message::{Grant, Node};
use nodeproof_protocol::{AwsEvidence, Evidence, Fingerprint};
use serde_json::Value;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{ACCOUNT, FakeAws, FakeInstance, HUB, REGION};
use crate::{Caller, Host, Run, Site};

/// The nodes' addresses are on the hub. The first /24 is reserved for the cluster's Services.
const NETWORK: &str = "198.19.0.0/16";
/// The agent uses the same timeout.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Fleet(Arc<Settings>);

#[derive(Clone)]
pub struct Member {
    pub number: u32,
    /// The member connects from this address, which is its own unless a test changes it.
    pub source: IpAddr,
    pub signature: String,
    pub key: String,
}

pub struct Outcome {
    pub member: Member,
    pub result: Result<Grant, Error>,
    pub took: Duration,
    pub tries: u32,
}

impl Fleet {
    /// Call this on the hub. Each site is a replica.
    pub fn of(sites: &[&Site]) -> Self {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        Command::new("ip")
            .words(&format!("route replace local {NETWORK} dev lo"))
            .run()
            .assert_success();
        sites.iter().for_each(|site| site.host.ip(&format!("route replace {NETWORK} via {HUB}")));
        Self(
            Settings {
                servers: sites.iter().map(|site| site.server).collect(),
                ..sites[0].settings()
            }
            .into(),
        )
    }

    pub fn server(&self) -> SocketAddr {
        self.0.servers[0]
    }

    /// Joins all members. Each retries as an agent does, and starts with the replica after the one
    /// that the previous member started with.
    pub async fn storm(&self, members: Vec<Member>, at_once: usize, gap: Duration) -> Vec<Outcome> {
        self.storm_then(members, at_once, gap, |_| {}).await
    }

    /// Also calls `then` as each member is done.
    pub async fn storm_then(
        &self,
        members: Vec<Member>,
        at_once: usize,
        gap: Duration,
        then: impl Fn(&Outcome) + Clone + Send + 'static,
    ) -> Vec<Outcome> {
        let (room, mut joins, start) =
            (Arc::new(Semaphore::new(at_once)), JoinSet::new(), Instant::now());
        for (index, member) in (0..).zip(members) {
            let (turn, fleet, then) =
                (room.clone().acquire_owned().await, self.clone(), then.clone());
            if let Some(wait) = (start + gap * index).checked_duration_since(Instant::now()) {
                tokio::time::sleep(wait).await;
            }
            joins.spawn(async move {
                let (mut servers, began, mut tries) = (fleet.0.servers.clone(), Instant::now(), 0);
                servers.rotate_left(index as usize % fleet.0.servers.len());
                let step = |server| {
                    tries += 1;
                    fleet.try_join(&member, server)
                };
                let result =
                    Retry::new(Duration::from_secs(600), &|_| {}).on_any(&servers, step).await;
                drop(turn);
                let outcome = Outcome { member, result, took: began.elapsed(), tries };
                then(&outcome);
                outcome
            });
        }
        joins.join_all().await
    }

    /// Retries with short pauses until the member joins, or loses its instance or name to a rival.
    pub async fn insist(self, member: Member) -> Outcome {
        let began = Instant::now();
        for (tries, server) in (1..).zip(self.0.servers.iter().cycle().skip(member.number as usize))
        {
            let result = self.try_join(&member, *server).await;
            let is_open = |error: &Error| {
                error.is_retryable()
                    && error.refusal().is_none_or(|refused| refused.reason != "name_taken")
            };
            if !result.as_ref().is_err_and(is_open) || began.elapsed() > Duration::from_secs(400) {
                return Outcome { member, result, took: began.elapsed(), tries };
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(20..200))).await;
        }
        unreachable!("there is a server")
    }

    pub async fn try_join(&self, member: &Member, server: SocketAddr) -> Result<Grant, Error> {
        let (mut caller, node) = self.claim(member, server).await?;
        caller.finish(&node).await
    }

    pub async fn claim(
        &self,
        member: &Member,
        server: SocketAddr,
    ) -> Result<(Caller, Node), Error> {
        let mut caller = self.hello(member, server).await?;
        let node =
            caller.claim(&Host::here(Member::address(member.number)), member.evidence()).await?;
        Ok((caller, node))
    }

    pub async fn hello(&self, member: &Member, server: SocketAddr) -> Result<Caller, Error> {
        let tcp = dial(member.source, server)
            .await
            .map_err(|cause| Error::Connection { server, cause: cause.to_string() })?;
        let connection = Connection::over(tcp, server, &self.0).await?;
        Caller::hello_on(
            connection,
            &self.0,
            &member.claim(),
            PrivateKey::from_pem(&member.key).unwrap(),
        )
        .await
    }
}

pub async fn dial(from: IpAddr, to: SocketAddr) -> std::io::Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((from, 0).into())?;
    timeout(CONNECT_TIMEOUT, socket.connect(to)).await?
}

impl Member {
    /// Returns a member with a new key. Its instance need not exist in the cloud.
    pub fn claiming(number: u32) -> Self {
        Self {
            number,
            source: Self::address(number),
            signature: "0".repeat(64),
            key: PrivateKey::generate().pem(),
        }
    }

    /// Creates the member's instance. `name` matters to a group with `node_name: private_dns_name`.
    pub fn launch(aws: &FakeAws, number: u32, name: u32) -> Self {
        let instance = FakeInstance {
            private_dns_name: format!("node-{name}"),
            ..FakeInstance::at(Self::address(number))
        };
        aws.state().instances.insert(FakeAws::identity(number).0, instance);
        Self::claiming(number)
    }

    pub fn address(number: u32) -> IpAddr {
        Ipv4Addr::from(0xc613_0100 + number % 65_000).into()
    }

    pub fn claim(&self) -> String {
        format!("aws/{ACCOUNT}/{REGION}/{}", FakeAws::identity(self.number).0)
    }

    pub fn identity_key(&self) -> Fingerprint {
        PrivateKey::from_pem(&self.key).unwrap().public().fingerprint()
    }

    pub fn evidence(&self) -> Evidence {
        // A real token is about this long.
        let (access_key_id, session_token) =
            (FakeAws::identity(self.number).1.access_key_id, "x".repeat(1000));
        Evidence::Aws(AwsEvidence {
            access_key_id,
            session_token,
            signature: self.signature.clone(),
            document: None,
        })
    }
}

/// Checks what must hold after any fault, once every verifier has stopped: every credential has an
/// audit record, no instance has two keys, and no name has two instances. Returns the instances
/// that joined.
#[track_caller]
pub fn check_invariants(sites: &[&Site], outcomes: &[Outcome]) -> BTreeSet<u32> {
    sites.iter().for_each(|site| drop(site.run("audit verify").assert_success()));
    let joins: Vec<_> = sites.iter().flat_map(|site| site.records("joined")).collect();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let (mut keys, mut owners) = (BTreeMap::new(), BTreeMap::new());
    for join in &joins {
        let [instance, key, name] =
            ["instance", "identity_key", "node"].map(|field| text(&join[field]));
        assert_eq!(
            *keys.entry(instance.clone()).or_insert(key.clone()),
            key,
            "two keys for {instance}"
        );
        assert_eq!(
            *owners.entry(name.clone()).or_insert(instance.clone()),
            instance,
            "two instances for {name}"
        );
    }
    let ledger = sites[0].ledger();
    let pinned: BTreeMap<_, _> = ledger
        .as_array()
        .unwrap()
        .iter()
        .map(|node| (text(&node["instance"]), node["pin"]["identity_key"].clone()))
        .collect();
    let by_id: BTreeMap<_, _> = joins.iter().map(|join| (text(&join["id"]), join)).collect();

    let granted = outcomes
        .iter()
        .filter_map(|outcome| Some((&outcome.member, outcome.result.as_ref().ok()?)));
    let check = |(member, grant): (&Member, &Grant)| {
        let record = by_id
            .get(grant.audit_id.as_str())
            .unwrap_or_else(|| panic!("{} has no record", member.claim()));
        match &grant.client_certificate {
            Some(pem) => {
                let der = x509_parser::pem::parse_x509_pem(pem.as_bytes()).unwrap().1.contents;
                assert_eq!(
                    record["certificates"][0]["fingerprint"],
                    Fingerprint::of(&der).to_string()
                );
            }
            None => assert_eq!(record["token_id"], grant.bootstrap_token.as_ref().unwrap().id()),
        }
        assert_eq!(pinned[&member.claim()], member.identity_key().to_string());
        member.number
    };
    granted.map(check).collect()
}
