//! `nodeproof.yaml` as it is typed. `docs/config-reference.md` and `proto/config.schema.json` are
//! made from this file and its comments, by `tests/reference.rs`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeproof_decision::{Family, TpmNeed, Trust, Unadopted};
use nodeproof_protocol::{
    ApiEndpoint, AwsAccount, AwsRegion, ClusterName, DnsName, GroupName, LabelKey, LabelValue,
};
use serde::Deserialize;

use super::{LogFormat, LogLevel};
use crate::yaml::{Entries, PathOr, Spanned, Texts, Wanted, or_empty, present, present_or_empty};

type Optional<T> = Option<Spanned<T>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    /// The format of this file
    /// Default: `1`
    pub version: Optional<u32>,
    /// Any name. Agents must give the same; it is never resolved
    pub cluster: ClusterName,
    /// `[::]` takes IPv4 too
    /// Default: `"[::]:3988"`
    pub listen: Optional<Texts>,
    /// Where nodes reach the verifiers. Agents save these and try them first. The port defaults to
    /// the one listened on
    pub advertise: Optional<Texts>,
    /// How kubelets reach the API
    pub api: Api,
    /// Signs the verifier's own certificate. It must share no key with the cluster CA
    #[serde(default, deserialize_with = "or_empty")]
    pub join_ca: JoinCa,
    /// Signs the kubelets' certificates
    #[serde(default, deserialize_with = "or_empty")]
    pub cluster_ca: ClusterCa,
    /// [In any of its formats](inventory.md). Read if a group has no `aws` and no `cloud`
    /// Default: `inventory.yaml`
    pub inventory: Optional<PathBuf>,
    /// Holds the ledger, the audit log, its key and [other state](operations.md#state). Move them
    /// there, or run `nodeproof ledger create`
    /// Default: the file's folder
    pub state_dir: Option<PathBuf>,
    /// The embedded ledger, in SQLite; needs a local disk
    /// Default: `ledger.db` in `state_dir`
    pub ledger: Optional<PathBuf>,
    /// [The audit log](audit-keeping.md). A path alone is short for `dir`
    pub audit: Optional<PathOr<Audit>>,
    /// How a machine is called back
    #[serde(default, deserialize_with = "or_empty")]
    pub callback: Callback,
    /// [What a node gets](issuing.md)
    #[serde(default, deserialize_with = "or_empty")]
    pub certificates: Certificates,
    /// The process's own log, on stderr
    #[serde(default, deserialize_with = "or_empty")]
    pub log: Log,
    /// [Health and metrics](operations.md#monitoring)
    #[serde(default, deserialize_with = "or_empty")]
    pub monitoring: Monitoring,
    /// [Dropping the records](operations.md#machines) of instances that are gone
    #[serde(default, deserialize_with = "or_empty")]
    pub collection: Collection,
    /// Switches on [the gate](kubernetes.md) by being there, even empty
    #[serde(default, deserialize_with = "present_or_empty")]
    pub kubernetes: Option<Kubernetes>,
    /// Switches on [a listener for stock kOps nodes](kops.md). It needs a `kubernetes` section and
    /// the default callback port
    #[serde(default, deserialize_with = "present")]
    pub kops: Optional<Kops>,
    /// Who may join
    pub groups: Spanned<Vec<Group>>,
    /// How to reach AWS. An entry is optional, and applies to the groups with its account and
    /// region
    #[serde(default, deserialize_with = "or_empty")]
    pub aws: Vec<AwsScope>,
    /// [Accounts in other clouds](clouds.md), by a name of your own. Each cloud's page has its keys
    #[serde(default, deserialize_with = "or_empty")]
    pub clouds: Entries<Entries<Spanned<Texts>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Api {
    /// Port 6443 unless given
    pub servers: Spanned<Texts>,
    /// A name in the API server's certificate. Agents [map it in
    /// `/etc/hosts`](agent.md#reaching-the-api-with-no-dns)
    pub name: Optional<DnsName>,
    /// `HOST:PORT`, as kubeadm's `controlPlaneEndpoint`. Kubelets use it in place of `servers`
    pub endpoint: Optional<ApiEndpoint>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct JoinCa {
    /// [In PEM](configuration.md#ca-files)
    /// Default: `join-ca.crt`
    pub cert: Optional<PathBuf>,
    /// In PEM
    /// Default: `join-ca.key`
    pub key: Optional<PathBuf>,
    /// In place of those: a TLS Secret in `kubernetes.namespace`, read at start
    pub secret: Optional<DnsName>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct ClusterCa {
    /// [In PEM](configuration.md#ca-files)
    /// Default: `cluster-ca.crt`
    pub cert: Optional<PathBuf>,
    /// In PEM
    /// Default: `cluster-ca.key`
    pub key: Optional<PathBuf>,
    /// [In place of the key](issuing.md#direct)
    pub pkcs11: Optional<Pkcs11>,
    /// [In place of the key](issuing.md#direct)
    pub aws_kms: Optional<AwsKms>,
}

#[derive(Deserialize, Clone)]
#[serde(deny_unknown_fields)]
pub struct Pkcs11 {
    /// The vendor's library
    pub module: PathBuf,
    /// The token's label
    pub token: String,
    /// The key's label
    pub key: String,
    /// Holds the user's PIN
    pub pin_file: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AwsKms {
    /// An ID, an ARN or an alias
    pub key: String,
    /// The key's
    pub region: AwsRegion,
    /// `https://HOST[:PORT]`
    /// Default: AWS's
    pub endpoint: Optional<String>,
    /// Allows `http://`, for tests
    /// Default: `false`
    pub insecure_http: Option<bool>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Audit {
    /// The log's folder
    /// Default: `audit` in `state_dir`
    pub dir: Optional<PathBuf>,
    /// Not inside `dir`
    /// Default: `audit.key` in `state_dir`
    pub key: Optional<PathBuf>,
    /// In each record
    /// Default: the host's name
    pub replica: Option<DnsName>,
    /// A file is closed at this size
    /// Default: `16MiB`, which is the most
    pub segment_size: Optional<String>,
    /// Or once its first record is this old
    /// Default: `1d`; with an archive, `10m`
    pub segment_age: Optional<String>,
    /// Closed files are removed after this; with an archive, only once it has them
    /// Default: for ever
    pub retention: Optional<String>,
    /// Prints [every record](audit-keeping.md#live-copies)
    /// Default: `false`
    pub stdout: Option<bool>,
    /// Gets [the findings](audit-keeping.md#live-copies)
    #[serde(default, deserialize_with = "present")]
    pub webhook: Optional<AuditWebhook>,
    /// [A copy in S3](audit-keeping.md#the-archive)
    #[serde(default, deserialize_with = "present")]
    pub archive: Option<Archive>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AuditWebhook {
    /// Give this or `url_file`
    pub url: Optional<String>,
    /// For a URL that is a secret
    pub url_file: Option<PathBuf>,
    /// Holds a bearer token
    pub token_file: Option<PathBuf>,
    /// The CAs to trust
    /// Default: the system's CAs
    pub ca_file: Option<PathBuf>,
    /// Allows `http://`
    /// Default: `false`
    pub insecure_http: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Archive {
    /// `s3://BUCKET/PATH`. Replicas share one
    pub url: Spanned<String>,
    /// The bucket's
    /// Default: `AWS_REGION`
    pub region: Option<String>,
    /// `https://HOST[:PORT]`
    /// Default: `AWS_ENDPOINT_URL_S3`, else AWS's
    pub endpoint: Optional<String>,
    /// Allows `http://`
    /// Default: `false`
    pub insecure_http: Option<bool>,
    /// Object Lock's mode
    /// Default: [by the bucket](audit-keeping.md#the-archive)
    pub lock: Option<LockMode>,
    /// How long each file is locked, and must be there
    /// Default: `365d`
    pub keep_for: Optional<String>,
    /// TPM event logs too. They hold kernel command lines, and `replay` needs them
    /// Default: `true`
    pub event_logs: Option<bool>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum LockMode {
    Governance,
    Compliance,
    None,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Collection {
    /// At most 1d. EC2 lists a terminated instance for about an hour
    /// Default: `10m`
    pub interval: Optional<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Kubernetes {
    /// Its current context. `KUBECONFIG` is never read
    /// Default: the pod's service account
    pub kubeconfig: Option<PathBuf>,
    /// Of the service account and `join_ca.secret`. It must exist
    /// Default: `kube-system`
    pub namespace: Option<DnsName>,
    /// `audit` records what would be denied, and denies only what an operator has ordered
    /// Default: `enforce`
    pub mode: Option<Mode>,
    /// `cluster` is for [replicas](kubernetes.md#replicas)
    /// Default: `embedded`
    pub ledger: Option<LedgerPlace>,
    /// Names, or their starts and a `*`. These are outside the gate
    pub control_plane_nodes: Optional<Texts>,
    /// `deny` closes [the roll-out](rollout.md)
    /// Default: `allow`
    pub unadopted_nodes: Option<Unadopted>,
    /// May set any Node's provider ID and addresses, and approve serving certificates
    pub trusted_users: Optional<Texts>,
    /// Denies a node's user that shows no certificate, as one that is impersonated does
    /// Default: `false`
    pub require_certificate: Option<bool>,
    /// Switches them on by being there, even empty
    #[serde(default, deserialize_with = "present_or_empty")]
    pub webhooks: Option<Webhooks>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Enforce,
    Audit,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum LedgerPlace {
    Embedded,
    Cluster,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Webhooks {
    /// Where they are served
    /// Default: `127.0.0.1:3990`; with `kops`, port 3980
    pub listen: Optional<Texts>,
    /// The IP and port that the API server dials. Never a Service's
    /// Default: that of `listen`
    pub address: Optional<Texts>,
    /// Addresses or networks that may call, beside loopback
    /// Default: the IPs of `api.servers`
    pub allow_from: Optional<Texts>,
    /// See [revocation](revocation.md)
    /// Default: `no_opinion`
    pub when_down: Option<WhenDown>,
    /// `false` says that the API servers cannot be given an authorization config, so `check` does
    /// not ask for one
    /// Default: `true`; with `kops`, `false`
    pub authorization: Option<bool>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum WhenDown {
    NoOpinion,
    Deny,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Callback {
    /// Must lie outside the nodePort range. One below 1024 keeps out a node's local users, but not
    /// a pod's `hostPort`
    /// Default: `3987`
    pub port: Optional<u16>,
    /// 100ms to 15s
    /// Default: `5s`
    pub timeout: Optional<String>,
    /// Allows 127.x and `::1`, for trying things out on one machine
    /// Default: `false`
    pub allow_loopback: Option<bool>,
    /// The API server's `--service-node-port-range`
    /// Default: `30000-32767`
    pub node_port_range: Optional<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Certificates {
    /// At most 366d, and never past the CA's end. Also that of the verifier's own
    /// Default: `7d`
    pub lifetime: Optional<String>,
    /// For clocks that are behind; at most 1d
    /// Default: `1h`
    pub backdate: Optional<String>,
    /// Who signs
    /// Default: `direct`
    pub issuer: Optional<Issuer>,
    /// [Who gets the serving certificate](issuing.md#serving-certificates)
    /// Default: `kubelet` with a `kubernetes` section, else `agent`
    pub serving: Optional<Serving>,
    /// Of the serving certificate
    /// Default: `30d`; with `serving: agent`, `365d`
    pub serving_lifetime: Optional<String>,
    /// With `issuer: token`; at most 1h
    /// Default: `10m`
    pub token_lifetime: Optional<String>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Issuer {
    Direct,
    Csr,
    Token,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Serving {
    Kubelet,
    Agent,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Log {
    /// `serve --json` sets it too
    /// Default: `text`
    pub format: Option<LogFormat>,
    /// The least that is logged
    /// Default: `info`
    pub level: Option<LogLevel>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Monitoring {
    /// Serves them in plain HTTP; port 3989 unless given, or 3981 with `kops`
    pub listen: Optional<Texts>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// Also the value of a trusted label
    pub name: Spanned<GroupName>,
    /// Makes it a group of EC2 instances. All its conditions must hold
    #[serde(default, deserialize_with = "present")]
    pub aws: Option<AwsGroup>,
    /// Makes it a group of this entry of `clouds`. An instance must be in that account, and in one
    /// of its networks
    #[serde(default, deserialize_with = "present")]
    pub cloud: Optional<String>,
    /// With `cloud`: facts that must all hold. They are those on the cloud's page, `network`,
    /// `zone` and `instance_type`
    #[serde(default, deserialize_with = "present")]
    pub r#match: Optional<Entries<Wanted>>,
    /// With `cloud`: required unless `match` has a fact from the cloud's page
    /// Default: `false`
    pub every_instance_in_network: Optional<bool>,
    /// With `cloud`: what its controller manager expects, or `instance_id`, or `address`. [For the
    /// inventory](inventory.md#names): also `short_hostname` or `fqdn`
    /// Default: `name`
    pub node_name: Optional<String>,
    /// Takes [the inventory's machines that name no group](inventory.md#groups)
    pub default: Optional<bool>,
    /// Its machines are [kOps's `Host` objects](kops.md)
    /// Default: `false`
    pub kops_hosts: Optional<bool>,
    /// How long after its launch, or after it is listed, a machine may first join
    /// Default: `1h`; for the inventory, `24h`
    pub join_window: Optional<String>,
    /// The node's IPs, in order. Only the first is called back
    /// Default: IPv4 if the machine has it, else IPv6
    pub ip_families: Optional<Vec<Family>>,
    /// [Trusted labels](kubernetes.md#labels-and-taints) for its Nodes
    pub labels: Optional<BTreeMap<LabelKey, LabelValue>>,
    /// Patterns for each `KEY=VALUE` that a node may ask for
    pub allowed_labels: Optional<Texts>,
    /// `KEY=VALUE:EFFECT`. They need `kubernetes.webhooks`
    pub taints: Optional<Texts>,
    /// The same, for a Node as it registers. Something else takes them off
    pub startup_taints: Optional<Texts>,
    /// `false` leaves out the trusted label `zone`, for cluster-autoscaler's balancing
    /// Default: `true`
    pub zone_label: Option<bool>,
    /// Has its kubelets leave their Nodes to a cloud controller manager
    pub cloud_provider: Option<CloudProvider>,
    /// See [TPMs](tpm.md)
    /// Default: `off`
    #[serde(default, deserialize_with = "present")]
    pub tpm: Option<TpmNeed>,
    /// [Whose TPM is believed](tpm.md#whose-tpm)
    pub endorsement: Optional<Endorsement>,
    /// [What may have booted](tpm.md#what-booted)
    #[serde(default, deserialize_with = "present")]
    pub boot: Optional<Boot>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum CloudProvider {
    External,
}

impl Group {
    pub fn is_of_inventory(&self) -> bool {
        self.aws.is_none() && self.cloud.is_none() && !self.is_of_hosts()
    }

    pub fn is_of_hosts(&self) -> bool {
        self.kops_hosts.as_ref().is_some_and(|is| is.value)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Endorsement {
    /// The ways that count
    /// Default: `[cloud]` on AWS and GCE, else none
    pub trust: Option<Vec<Trust>>,
    /// PEM, or one certificate in DER. Each is an anchor, so add the intermediates that a TPM does
    /// not keep itself. No URL is ever fetched
    pub roots: Option<PathBuf>,
    /// Ignores dates: some makers' certificates last ten years and cannot be renewed
    /// Default: `false`
    pub allow_expired: Option<bool>,
    /// Requires `join --tpm-identity`
    /// Default: `false`
    pub holds_identity_key: Option<bool>,
}

/// A policy with no value is an error: a template's blank must not switch it off.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Boot {
    /// A file. It is enforced
    #[serde(default, deserialize_with = "present")]
    pub policy: Option<PathBuf>,
    /// Judged at each join, and refuses nobody. A failure is a finding in the audit log, and in
    /// `nodes show`
    pub trial_policy: Option<PathBuf>,
    /// When the node itself offers no TPM, or its quote or boot fails, its live certificates leave
    /// [the allow-list](revocation.md) until it passes again. It needs the gate
    /// Default: `false`
    pub drop_certificates: Option<bool>,
}

/// A condition with no value is an error, not absent: a template's blank must not widen a group.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AwsGroup {
    /// Twelve digits
    pub account: AwsAccount,
    /// Such as `eu-west-1`
    pub region: AwsRegion,
    /// Its ID
    pub vpc: Spanned<Texts>,
    /// A name, a path or an ARN
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub instance_profile: Optional<Texts>,
    /// The role in the instance's profile: a name, a path or an ARN
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub role: Optional<Texts>,
    /// Its name
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub auto_scaling_group: Optional<Texts>,
    /// An AMI ID
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub image: Optional<Texts>,
    /// `KEY: VALUE`; all must match
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub tags: Optional<BTreeMap<String, String>>,
    /// Required if none of the five above is given
    /// Default: `false`
    pub every_instance_in_vpc: Option<bool>,
    /// Also takes evidence signed by `role`; see [what that trusts](aws.md#evidence)
    /// Default: `false`
    pub accept_role_credentials: Optional<bool>,
    /// `ip_name` is the form `ip-A-B-C-D`, made from its address
    /// Default: `instance_id`
    pub node_name: Option<AwsNodeName>,
}

#[derive(Deserialize, Clone, Copy)]
#[serde(rename_all = "snake_case")]
pub enum AwsNodeName {
    InstanceId,
    PrivateDnsName,
    IpName,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AwsScope {
    /// Twelve digits
    pub account: Spanned<AwsAccount>,
    /// Such as `eu-west-1`
    pub region: AwsRegion,
    /// For one that this release does not know
    /// Default: by the region
    pub partition: Option<String>,
    /// The region's "RSA-2048" certificate from AWS's documentation, in PEM. With it, identity
    /// documents are required, and checked before any call
    pub identity_certificate: Optional<PathBuf>,
    /// `https://HOST[:PORT]`
    /// Default: AWS's
    pub sts_endpoint: Optional<String>,
    /// For an endpoint that wants another
    /// Default: the region
    pub sts_signing_region: Option<AwsRegion>,
    /// `https://HOST[:PORT]`
    /// Default: AWS's
    pub ec2_endpoint: Optional<String>,
    /// `https://HOST[:PORT]`
    /// Default: AWS's
    pub iam_endpoint: Optional<String>,
    /// Allows `http://` endpoints, for tests
    /// Default: `false`
    pub insecure_http: Option<bool>,
    /// The ARN of a role in that account for the verifier to use
    pub assume_role: Optional<String>,
    /// The external ID that this role's trust policy asks for
    pub external_id: Optional<String>,
    /// The ceiling on calls to STS, for all replicas together. A join makes one
    /// Default: `500`
    pub sts_calls_per_second: Optional<u32>,
    /// The ceiling on DescribeInstances. A call serves up to 200 joins
    /// Default: `5`
    pub ec2_calls_per_second: Optional<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kops {
    /// kOps has taken 3986 to 4006
    /// Default: `"[::]:3979"`
    pub listen: Optional<Texts>,
    /// kops-controller's folder: its TLS pair, the CAs and `keypair-ids.yaml`. Read at start
    pub pki: PathBuf,
    /// The only groups served, in one account and region of each cloud. For `Host` objects, give a
    /// group `kops_hosts: true`
    pub groups: Spanned<Texts>,
    /// The names of the nodes' IAM roles
    /// Default: required on AWS
    pub roles: Optional<Texts>,
    /// Those that nodes may ask for
    pub certificates: Vec<nodeproof_kops::Kind>,
    /// kOps's `configBase`: a folder, or `s3://`, `do://`, `hos://`, `linode://` or `scw://`
    pub state: Optional<String>,
    /// kOps's secret store, in the same forms
    pub secrets: Optional<String>,
    /// Keys are `S3_ACCESS_KEY_ID` and `S3_SECRET_ACCESS_KEY`, else the AWS SDK's
    /// Default: `S3_ENDPOINT`, else AWS's
    pub s3_endpoint: Optional<String>,
    /// Allows `http://` for that
    /// Default: `false`
    pub insecure_http: Option<bool>,
    /// The stock controller's address. After nodeproof's checks, it is asked for the config of a
    /// `Host`, of a Cluster API machine, or with no `state` of every node. Only the config is taken
    /// from its reply
    pub controller: Optional<Texts>,
    /// How long a refusal is held back. At most 12s: nodeup waits for 15
    /// Default: `11s`
    pub hold: Optional<String>,
    /// For tokens that have a time
    /// Default: `5m`
    pub max_skew: Optional<String>,
}
