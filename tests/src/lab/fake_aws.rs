//! This fake EC2 follows the API reference, and covers what moto cannot do: lag, throttling,
//! paging, IPv6, prefixes, a DHCP domain, arbitrary order, and the limit on filter values.
//!
//! The fake STS verifies signatures only for kOps's tokens. Otherwise it names the instance whose
//! ID is in the access key.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use jiff::Timestamp;

use super::clouds::Bucket;
use super::kops::sigv4;
use super::{ACCOUNT, Credentials, HUB, HUB_IPV6, Imds, Moto, REGION, Web};
use crate::Site;

pub const VPC: &str = "vpc-0123456789abcdef0";

pub struct FakeAws {
    state: Arc<Mutex<State>>,
    web: Web,
}

pub struct State {
    pub instances: BTreeMap<String, FakeInstance>,
    /// The keys are in DER, indexed by instance and key type.
    pub endorsement_keys: BTreeMap<(String, String), Vec<u8>>,
    pub throttling: bool,
    /// While set, DescribeInstances does not answer.
    pub stalled: bool,
    /// A page holds at most this many instances, because EC2 may return fewer than requested.
    pub page: usize,
    /// Each reply omits this fraction of the instances.
    pub omits: f64,
    /// Each DescribeInstances call adds the number of IDs that it asked for.
    pub batches: Vec<usize>,
    pub sts_calls: usize,
    /// The verifier's own credentials belong to this account. `own_checks` counts how often it
    /// asked.
    pub own_account: &'static str,
    pub own_checks: usize,
    /// The latest STS call had this `Host` and signing region.
    pub signed_for: (String, String),
    /// Every instance has these tags.
    pub tags: Vec<(&'static str, String)>,
    /// This maps the access key of a kOps token to `ROLE/SESSION`. Other keys have the role
    /// `nodes`.
    pub sessions: BTreeMap<String, String>,
    /// If this is set, the rate limits of EC2 and STS apply, and an EC2 call takes 100 ms.
    pub is_limited: bool,
    pub throttled: usize,
    limits: [Bucket; 2],
    random: fastrand::Rng,
}

#[derive(Clone)]
pub struct FakeInstance {
    pub state: &'static str,
    pub launched: Timestamp,
    pub is_in_a_group: bool,
    pub private_dns_name: String,
    /// The instance has this public DNS name and address.
    pub public: (&'static str, &'static str),
    /// The interfaces are ordered by device index. Replies shuffle them.
    pub interfaces: Vec<Nic>,
}

#[derive(Clone, Default)]
pub struct Nic {
    /// The first address is the primary one.
    pub ipv4: Vec<String>,
    pub ipv6: Vec<String>,
    pub primary_ipv6: Option<String>,
    pub prefixes: Vec<String>,
    pub attached: Option<Timestamp>,
}

impl FakeAws {
    /// The fake STS refuses only this signature.
    pub const FORGED: &str = "badbadbadbadbadbadbadbadbadbadbadbadbadbadbadbadbadbadbadbadbad0";

    pub fn start() -> Self {
        Self::start_on(0)
    }

    pub fn start_on(port: u16) -> Self {
        let state = Arc::new(Mutex::new(State {
            instances: BTreeMap::new(),
            endorsement_keys: BTreeMap::new(),
            throttling: false,
            stalled: false,
            page: 150,
            omits: 0.0,
            batches: Vec::new(),
            sts_calls: 0,
            own_account: ACCOUNT,
            own_checks: 0,
            signed_for: Default::default(),
            tags: Vec::new(),
            sessions: BTreeMap::new(),
            is_limited: false,
            throttled: 0,
            limits: [
                Bucket::new(100, Duration::from_secs(5)),
                Bucket::new(600, Duration::from_secs(1)),
            ],
            random: fastrand::Rng::with_seed(1),
        }));
        let shared = state.clone();
        let answer = async move |method: Method, uri: Uri, headers: HeaderMap, body: String| {
            if headers.contains_key("x-kops-request-sha") {
                return shared.lock().unwrap().kops_caller(&method, &uri, &headers, &body);
            }
            let form: BTreeMap<_, _> =
                url::form_urlencoded::parse(body.as_bytes()).into_owned().collect();
            if form["Action"] == "GetCallerIdentity" {
                if !headers.contains_key("authorization") {
                    return (StatusCode::FORBIDDEN, String::new());
                }
                let mut state = shared.lock().unwrap();
                if state.is_over(1) {
                    return sts_error("Throttling");
                }
                let identity = state.caller_identity(&headers);
                let is_forged = headers["authorization"].to_str().unwrap().contains(Self::FORGED);
                return if is_forged {
                    sts_error("SignatureDoesNotMatch")
                } else {
                    (StatusCode::OK, identity)
                };
            }
            while shared.lock().unwrap().stalled {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            let reply = shared.lock().unwrap().describe(&form);
            if shared.lock().unwrap().is_limited {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            reply
        };
        Self { state, web: Web::serve_on(port, Router::new().fallback(answer)) }
    }

    pub fn port(&self) -> u16 {
        self.web.port
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    #[track_caller]
    pub fn edit(&self, instance: &Imds, edit: impl FnOnce(&mut FakeInstance)) {
        edit(self.state().instances.get_mut(&instance.instance_id).unwrap());
    }

    /// Points the site at this fake. `more` holds further keys of the group's `aws` section.
    pub fn serve_site(&self, site: &mut Site, more: &str) {
        let hub =
            if site.host.address.is_ipv4() { HUB.to_string() } else { format!("[{HUB_IPV6}]") };
        let keys = format!("vpc: {VPC}, auto_scaling_group: workers, {more}");
        site.use_aws(
            &format!("http://{hub}:{}", self.web.port),
            ("AKIA".into(), "x".into()),
            &keys,
        );
    }

    pub fn launch(&self, number: u32, instance: FakeInstance) -> Imds {
        let (id, credentials) = Self::identity(number);
        self.state().instances.insert(id.clone(), instance);
        Imds::start(&id, &credentials)
    }

    pub fn identity(number: u32) -> (String, Credentials) {
        let access_key_id = format!("ASIA{number:017x}");
        (
            format!("i-{number:017x}"),
            Credentials { access_key_id, secret: "x".into(), token: "x".into() },
        )
    }
}

impl FakeInstance {
    /// Returns a running instance with one interface, which has only `address`.
    pub fn at(address: impl ToString) -> Self {
        let (address, mut nic) = (address.to_string(), Nic::default());
        let private_dns_name =
            format!("ip-{}.{REGION}.compute.internal", address.replace(['.', ':'], "-"));
        if address.contains(':') { &mut nic.ipv6 } else { &mut nic.ipv4 }.push(address);
        Self {
            state: "running",
            launched: Timestamp::now(),
            is_in_a_group: true,
            private_dns_name,
            public: ("", ""),
            interfaces: vec![nic],
        }
    }

    fn xml(&self, id: &str, tags: &str, random: &mut fastrand::Rng) -> String {
        let Self { state, launched, private_dns_name, public, interfaces, .. } = self;
        let (public_name, public_address) = public;
        let interfaces =
            interfaces.iter().enumerate().map(|(index, nic)| nic.xml(index, random)).collect();
        let (image, interfaces) = (Moto::IMAGE, shuffled(interfaces, random));
        let group = if self.is_in_a_group {
            "<item><key>aws:autoscaling:groupName</key><value>workers</value></item>"
        } else {
            ""
        };
        format!(
            "<item><ownerId>{ACCOUNT}</ownerId><instancesSet><item><instanceId>{id}</instanceId>\
             <imageId>{image}</imageId><instanceType>m7i.large</instanceType><instanceState><name>{state}</name></instanceState>\
             <privateDnsName>{private_dns_name}</privateDnsName><dnsName>{public_name}</dnsName><ipAddress>{public_address}</ipAddress>\
             <launchTime>{launched:.3}</launchTime><vpcId>{VPC}</vpcId>\
             <placement><availabilityZone>{REGION}a</availabilityZone></placement>\
             <tagSet>{tags}{group}</tagSet>\
             <networkInterfaceSet>{interfaces}</networkInterfaceSet></item></instancesSet></item>"
        )
    }
}

impl Nic {
    fn xml(&self, index: usize, random: &mut fastrand::Rng) -> String {
        let element = |name: &str, text: &String| format!("<{name}>{text}</{name}>");
        let primary =
            self.ipv4.first().map(|ip| element("privateIpAddress", ip)).unwrap_or_default();
        let ipv4 = self.ipv4.iter().enumerate().map(|(at, ip)| {
            format!("{}<primary>{}</primary>", element("privateIpAddress", ip), at == 0)
        });
        let ipv6 = self.ipv6.iter().map(|ip| {
            let is_primary = self.primary_ipv6.as_ref() == Some(ip);
            format!("{}<isPrimaryIpv6>{is_primary}</isPrimaryIpv6>", element("ipv6Address", ip))
        });
        let attached =
            self.attached.map(|at| element("attachTime", &format!("{at:.3}"))).unwrap_or_default();
        let prefixes = self.prefixes.iter().map(|prefix| element("ipv4Prefix", prefix));
        format!(
            "{primary}<attachment>{attached}<deviceIndex>{index}</deviceIndex><networkCardIndex>0</networkCardIndex>\
             </attachment><privateIpAddressesSet>{}</privateIpAddressesSet>\
             <ipv6AddressesSet>{}</ipv6AddressesSet><ipv4PrefixSet>{}</ipv4PrefixSet>",
            shuffled(ipv4.collect(), random),
            shuffled(ipv6.collect(), random),
            shuffled(prefixes.collect(), random),
        )
    }
}

fn sts_error(code: &str) -> (StatusCode, String) {
    (
        StatusCode::FORBIDDEN,
        format!("<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>"),
    )
}

fn shuffled(mut items: Vec<String>, random: &mut fastrand::Rng) -> String {
    random.shuffle(&mut items);
    items.iter().map(|item| format!("<item>{item}</item>")).collect()
}

impl State {
    fn is_over(&mut self, limit: usize) -> bool {
        let is_over = self.is_limited && !self.limits[limit].take();
        self.throttled += usize::from(is_over);
        is_over
    }

    fn kops_caller(
        &mut self,
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
        body: &str,
    ) -> (StatusCode, String) {
        self.sts_calls += 1;
        if self.is_over(1) {
            return sts_error("Throttling");
        }
        let Some(key) =
            sigv4::signer_of(method.as_str(), uri.query().unwrap_or_default(), headers, body)
        else {
            return sts_error("SignatureDoesNotMatch");
        };
        let session = self
            .sessions
            .get(&key)
            .cloned()
            .unwrap_or(format!("nodes/i-{}", key.trim_start_matches("ASIA")));
        let caller = format!(
            "<Account>{ACCOUNT}</Account><Arn>arn:aws:sts::{ACCOUNT}:assumed-role/{session}</Arn>"
        );
        (
            StatusCode::OK,
            format!(
                "<GetCallerIdentityResponse><GetCallerIdentityResult>{caller}</GetCallerIdentityResult></GetCallerIdentityResponse>"
            ),
        )
    }

    fn caller_identity(&mut self, headers: &HeaderMap) -> String {
        let header = |name| headers[name].to_str().unwrap();
        if header("authorization").contains("Credential=AKIA") {
            self.own_checks += 1;
            return format!(
                "<GetCallerIdentityResponse><GetCallerIdentityResult><Account>{}</Account>\
                 </GetCallerIdentityResult></GetCallerIdentityResponse>",
                self.own_account
            );
        }
        let scope: Vec<_> =
            header("authorization").split_once("Credential=ASIA").unwrap().1.split('/').collect();
        self.sts_calls += 1;
        self.signed_for = (header("host").into(), scope[2].into());
        format!(
            "<GetCallerIdentityResponse><GetCallerIdentityResult><Account>{ACCOUNT}</Account>\
             <Arn>arn:aws:sts::{ACCOUNT}:assumed-role/aws:ec2-instance/i-{}</Arn>\
             </GetCallerIdentityResult></GetCallerIdentityResponse>",
            scope[0]
        )
    }

    fn describe(&mut self, form: &BTreeMap<String, String>) -> (StatusCode, String) {
        let error = |code| {
            format!("<Response><Errors><Error><Code>{code}</Code></Error></Errors></Response>")
        };
        if form["Action"] == "GetInstanceTpmEkPub" {
            assert_eq!(form["KeyFormat"], "der");
            let Some(key) =
                self.endorsement_keys.get(&(form["InstanceId"].clone(), form["KeyType"].clone()))
            else {
                return (StatusCode::BAD_REQUEST, error("InvalidInstanceID.NotFound"));
            };
            let key = String::from(nodeproof_protocol::Bytes(key.clone()));
            return (
                StatusCode::OK,
                format!(
                    "<GetInstanceTpmEkPubResponse><keyValue>{key}</keyValue></GetInstanceTpmEkPubResponse>"
                ),
            );
        }
        assert_eq!(
            (&*form["Action"], &*form["Filter.1.Name"]),
            ("DescribeInstances", "instance-id")
        );
        let ids =
            form.iter().filter(|(key, _)| key.starts_with("Filter.1.Value.")).map(|(_, id)| id);
        self.batches.push(ids.clone().count());
        let tags: String = self
            .tags
            .iter()
            .map(|(key, value)| format!("<item><key>{key}</key><value>{value}</value></item>"))
            .collect();
        if self.throttling || self.is_over(0) {
            return (StatusCode::SERVICE_UNAVAILABLE, error("RequestLimitExceeded"));
        }
        if ids.clone().count() > 200 {
            return (StatusCode::BAD_REQUEST, error("FilterLimitExceeded"));
        }
        let found: Vec<_> = ids
            .filter_map(|id| {
                let listed = self.instances.get(id).filter(|_| self.random.f64() >= self.omits)?;
                Some(listed.xml(id, &tags, &mut self.random))
            })
            .collect();
        let start = form.get("NextToken").map_or(0, |token| token.parse().unwrap());
        let end = found.len().min(start + self.page);
        let next =
            if end < found.len() { format!("<nextToken>{end}</nextToken>") } else { String::new() };
        let page = found[start..end].concat();
        let xml = format!(
            "<DescribeInstancesResponse><reservationSet>{page}</reservationSet>{next}</DescribeInstancesResponse>"
        );
        (StatusCode::OK, xml)
    }
}
