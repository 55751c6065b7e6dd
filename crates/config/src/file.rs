//! The structure of `nodeproof.yaml`, before validation. `tests/reference.rs` generates
//! `docs/config-reference.md` and `proto/config.schema.json` from this file and its comments.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeproof_decision::{Consequence, Family, TpmNeed, Trust, Unadopted};
use nodeproof_protocol::{
    ApiEndpoint, AwsAccount, AwsRegion, ClusterName, DnsName, GroupName, LabelKey, LabelValue,
    NodeName,
};
use serde::Deserialize;

use crate::yaml::{Entries, PathOr, Spanned, Texts, Wanted, or_empty, present, present_or_empty};
use crate::{LogFormat, LogLevel};

type Optional<T> = Option<Spanned<T>>;

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct File {
    /// The version of this file's format
    /// Default: `1`
    pub version: Optional<u32>,
    /// The cluster's name, which agents must give too. Any name works: it is never looked up in DNS
    pub cluster: ClusterName,
    /// The address on which to listen for joins. `[::]` accepts IPv4 too
    /// Default: `"[::]:3988"`
    pub listen: Optional<Texts>,
    /// The addresses at which nodes reach the verifiers. Agents save these and try them first. The
    /// port defaults to that of `listen`
    pub advertise: Optional<Texts>,
    /// How kubelets reach the API server. It is required, unless `kubernetes.agentless` is set
    #[serde(default)]
    pub api: Api,
    /// The CA that signs the verifier's own certificate. It must share no key with the cluster CA
    #[serde(default, deserialize_with = "or_empty")]
    pub join_ca: JoinCa,
    /// The CA that signs the kubelets' certificates
    #[serde(default, deserialize_with = "or_empty")]
    pub cluster_ca: ClusterCa,
    /// The path of the inventory, [in any supported format](inventory.md), or a program that prints it. It is read only if a
    /// group has no `aws` and no `cloud`
    /// Default: `inventory.yaml`; with `kubernetes.resources`, none
    pub inventory: Optional<PathOr<InventoryCommand>>,
    /// The directory for the ledger, the audit log, the audit key and [other
    /// state](operations.md#state). If you change it, move those files there or run
    /// `nodeproof ledger create`
    /// Default: this file's directory
    pub state_dir: Option<PathBuf>,
    /// The SQLite file of the embedded ledger. It must be on a local disk
    /// Default: `ledger.db` in `state_dir`
    pub ledger: Optional<PathBuf>,
    /// Settings for [the audit log](audit-keeping.md). A plain path is short for `dir: PATH`
    pub audit: Optional<PathOr<Audit>>,
    /// How the verifier calls a machine back
    #[serde(default, deserialize_with = "or_empty")]
    pub callback: Callback,
    /// [The credentials that a node gets](issuing.md)
    #[serde(default, deserialize_with = "or_empty")]
    pub certificates: Certificates,
    /// The verifier's own log, on stderr
    #[serde(default, deserialize_with = "or_empty")]
    pub log: Log,
    /// [Health and metrics](operations.md#monitoring)
    #[serde(default, deserialize_with = "or_empty")]
    pub monitoring: Monitoring,
    /// [Garbage collection](operations.md#machines) of the records of instances that no longer
    /// exist
    #[serde(default, deserialize_with = "or_empty")]
    pub collection: Collection,
    /// Turns on [enforcement in the cluster](kubernetes.md) if present, even when empty
    #[serde(default, deserialize_with = "present_or_empty")]
    pub kubernetes: Option<Kubernetes>,
    /// Turns on [a listener for unmodified kOps nodes](kops.md). It needs a `kubernetes` section
    /// and the default callback port
    #[serde(default, deserialize_with = "present")]
    pub kops: Optional<Kops>,
    /// The groups of machines that may join
    /// Default: required, unless `kubernetes.resources` is set
    #[serde(default, deserialize_with = "present")]
    pub groups: Optional<Vec<Group>>,
    /// Where [Cluster API](cluster-api.md) keeps this cluster's Machines
    #[serde(default, deserialize_with = "present")]
    pub cluster_api: Optional<ClusterApi>,
    /// How to reach AWS. Entries are optional. Each applies to the groups that have its account and
    /// region
    #[serde(default, deserialize_with = "or_empty")]
    pub aws: Vec<AwsScope>,
    /// [Accounts in other clouds](clouds.md), each under a name that you choose. Each cloud's page
    /// describes its keys
    #[serde(default, deserialize_with = "or_empty")]
    pub clouds: Entries<Entries<Spanned<Texts>>>,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Api {
    /// The addresses of the API servers. The port defaults to 6443
    pub servers: Optional<Texts>,
    /// A name in the API server's certificate. Agents [map it in
    /// `/etc/hosts`](agent.md#reaching-the-api-with-no-dns)
    pub name: Optional<DnsName>,
    /// `HOST:PORT`, like kubeadm's `controlPlaneEndpoint`. Kubelets use it instead of `servers`
    pub endpoint: Optional<ApiEndpoint>,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct JoinCa {
    /// The CA's certificate file, [in PEM](configuration.md#ca-files)
    /// Default: `join-ca.crt`
    pub cert: Optional<PathBuf>,
    /// The CA's private key file, in PEM
    /// Default: `join-ca.key`
    pub key: Optional<PathBuf>,
    /// A TLS Secret in `kubernetes.namespace` to use instead of `cert` and `key`. It is read at
    /// startup and at each reload
    pub secret: Optional<DnsName>,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ClusterCa {
    /// The CA's certificate file, [in PEM](configuration.md#ca-files)
    /// Default: `cluster-ca.crt`
    pub cert: Optional<PathBuf>,
    /// The CA's private key file, in PEM
    /// Default: `cluster-ca.key`
    pub key: Optional<PathBuf>,
    /// [A key in a PKCS#11 token](issuing.md#direct), instead of `key`
    pub pkcs11: Optional<Pkcs11>,
    /// [A key in AWS KMS](issuing.md#direct), instead of `key`
    pub aws_kms: Optional<AwsKms>,
}

#[derive(Deserialize, Clone, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Pkcs11 {
    /// The path of the vendor's PKCS#11 library
    pub module: PathBuf,
    /// The token's label
    pub token: String,
    /// The key's label
    pub key: String,
    /// A file that contains the user PIN
    pub pin_file: PathBuf,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct AwsKms {
    /// The key's ID, ARN or alias
    pub key: String,
    /// The key's region
    pub region: AwsRegion,
    /// The KMS endpoint, as `https://HOST[:PORT]`
    /// Default: AWS's
    pub endpoint: Optional<String>,
    /// Allows an `http://` endpoint, for tests
    /// Default: `false`
    pub insecure_http: Option<bool>,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Audit {
    /// The audit log's directory
    /// Default: `audit` in `state_dir`
    pub dir: Optional<PathBuf>,
    /// The file of the key that signs the audit log. It must not be inside `dir`
    /// Default: `audit.key` in `state_dir`
    pub key: Optional<PathBuf>,
    /// The name of this replica, which is written in each audit record
    /// Default: the host's name
    pub replica: Option<DnsName>,
    /// The size at which a log file is closed and a new one started
    /// Default: `16MiB`, which is the most
    pub segment_size: Optional<String>,
    /// A log file is also closed once its first record is this old
    /// Default: `1d`; with an archive, `10m`
    pub segment_age: Optional<String>,
    /// How long closed files are kept. With an archive, a file is removed only after it has been
    /// archived
    /// Default: for ever
    pub retention: Optional<String>,
    /// With the ledger in the cluster, how much of etcd [the replicas' newest records](audit-keeping.md#the-copy-in-the-cluster)
    /// may take, compressed. `0` turns the copy off
    /// Default: `32MiB`
    pub cluster_size: Optional<String>,
    /// Also prints [every record](audit-keeping.md#live-copies) to stdout
    /// Default: `false`
    pub stdout: Option<bool>,
    /// A webhook that receives [the findings](audit-keeping.md#live-copies)
    #[serde(default, deserialize_with = "present")]
    pub webhook: Optional<AuditWebhook>,
    /// [A copy of the audit log in S3](audit-keeping.md#the-archive)
    #[serde(default, deserialize_with = "present")]
    pub archive: Option<Archive>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct AuditWebhook {
    /// The webhook's URL. Set either this or `url_file`
    pub url: Optional<String>,
    /// A file that contains the URL, for a URL that is a secret
    pub url_file: Option<PathBuf>,
    /// A file that contains a bearer token
    pub token_file: Option<PathBuf>,
    /// A file of the CAs to trust
    /// Default: the system's CAs
    pub ca_file: Option<PathBuf>,
    /// Allows an `http://` URL
    /// Default: `false`
    pub insecure_http: Option<bool>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Archive {
    /// The archive's location, as `s3://BUCKET/PATH`. All replicas use the same location
    pub url: Spanned<String>,
    /// The bucket's region
    /// Default: `AWS_REGION`
    pub region: Option<String>,
    /// The S3 endpoint, as `https://HOST[:PORT]`
    /// Default: `AWS_ENDPOINT_URL_S3`, else AWS's
    pub endpoint: Optional<String>,
    /// Allows an `http://` endpoint
    /// Default: `false`
    pub insecure_http: Option<bool>,
    /// The S3 Object Lock mode
    /// Default: [by the bucket](audit-keeping.md#the-archive)
    pub lock: Option<LockMode>,
    /// How long each archived file is locked, and is expected to stay in the bucket
    /// Default: `365d`
    pub keep_for: Optional<String>,
    /// Also archives TPM event logs. They contain kernel command lines, and `audit replay` needs
    /// them
    /// Default: `true`
    pub event_logs: Option<bool>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum LockMode {
    Governance,
    Compliance,
    None,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Collection {
    /// How often garbage collection runs; at most 1d. EC2 reports a terminated instance for about
    /// an hour
    /// Default: `10m`
    pub interval: Optional<String>,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Kubernetes {
    /// A kubeconfig file, whose current context is used. `KUBECONFIG` is never read
    /// Default: the pod's service account
    pub kubeconfig: Option<PathBuf>,
    /// The namespace of the verifier's service account and of `join_ca.secret`. It must exist
    /// Default: `kube-system`
    pub namespace: Option<DnsName>,
    /// `audit` records what `enforce` would deny, and denies only what an admin action such as
    /// `nodes revoke` requires
    /// Default: `enforce`
    pub mode: Option<Mode>,
    /// Where the ledger is stored. [Replicas](kubernetes.md#replicas) need `cluster`
    /// Default: `embedded`
    pub ledger: Option<LedgerPlace>,
    /// Also takes groups, machines and the mode from [custom resources](resources.md). It needs `ledger: cluster`
    /// Default: `false`
    pub resources: Optional<bool>,
    /// The names of the control-plane Nodes, or prefixes followed by `*`. These Nodes are exempt
    /// from enforcement
    pub control_plane_nodes: Optional<Texts>,
    /// Whether a node whose name is not in the ledger may use the API. Set `deny` as the last step
    /// of [the rollout](rollout.md)
    /// Default: `allow`
    pub unadopted_nodes: Option<Unadopted>,
    /// Users who may set any Node's provider ID and addresses, and approve serving certificates
    pub trusted_users: Optional<Texts>,
    /// Denies requests that are made as a node's user without a certificate, such as impersonated
    /// requests
    /// Default: `false`
    pub require_certificate: Option<bool>,
    /// [Only approves kubelets' serving certificates](agentless.md), and serves no joins
    /// Default: `false`
    pub agentless: Option<bool>,
    /// Turns on the webhooks if present, even when empty
    #[serde(default, deserialize_with = "present_or_empty")]
    pub webhooks: Option<Webhooks>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Enforce,
    Audit,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum LedgerPlace {
    Embedded,
    Cluster,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Webhooks {
    /// The address on which the webhooks are served
    /// Default: `127.0.0.1:3990`; with `kops`, port 3980
    pub listen: Optional<Texts>,
    /// The IP and port that the API server connects to. It must not be a Service's address
    /// Default: that of `listen`
    pub address: Optional<Texts>,
    /// A TLS Secret in `kubernetes.namespace` with a CA for the webhooks alone. API servers then need no
    /// change when the join CA is rotated
    /// Default: the join CA signs for the webhooks
    pub ca_secret: Option<DnsName>,
    /// The addresses or networks that may call the webhooks, in addition to loopback
    /// Default: the IPs of `api.servers`
    pub allow_from: Optional<Texts>,
    /// What the API server does with nodes' requests while the authorization webhook is down. See
    /// [revocation](revocation.md)
    /// Default: `no_opinion`
    pub when_down: Option<WhenDown>,
    /// Set `false` if the API servers cannot be given an authorization config, so that `check` does
    /// not ask for one
    /// Default: `true`; with `kops`, `false`
    pub authorization: Option<bool>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum WhenDown {
    NoOpinion,
    Deny,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Callback {
    /// The port on which agents are called back. It must be outside the nodePort range. A port
    /// below 1024 cannot be taken by a node's local users, but can by a pod's `hostPort`
    /// Default: `3987`
    pub port: Optional<u16>,
    /// How long a callback may take, from 100ms to 15s
    /// Default: `5s`
    pub timeout: Optional<String>,
    /// Allows callbacks to 127.x and `::1`, for trying nodeproof on one machine
    /// Default: `false`
    pub allow_loopback: Option<bool>,
    /// The API server's `--service-node-port-range`
    /// Default: `30000-32767`
    pub node_port_range: Optional<String>,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Certificates {
    /// The lifetime of kubelets' client certificates and of the verifier's own certificate. It is
    /// at most 366d, and never extends past the CA's expiry
    /// Default: `7d`
    pub lifetime: Optional<String>,
    /// How far in the past a certificate's validity starts, to allow for clocks that are behind; at
    /// most 1d
    /// Default: `1h`
    pub backdate: Optional<String>,
    /// How kubelets' certificates are issued
    /// Default: `direct`
    pub issuer: Optional<Issuer>,
    /// [Who requests the serving certificate](issuing.md#serving-certificates)
    /// Default: `kubelet` with a `kubernetes` section, else `agent`
    pub serving: Optional<Serving>,
    /// The lifetime of the serving certificate
    /// Default: `30d`; with `serving: agent`, `365d`
    pub serving_lifetime: Optional<String>,
    /// The lifetime of a bootstrap token, with `issuer: token`; at most 1h
    /// Default: `10m`
    pub token_lifetime: Optional<String>,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Issuer {
    Direct,
    Csr,
    Token,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Serving {
    Kubelet,
    Agent,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Log {
    /// The log format. `serve --json` also selects JSON
    /// Default: `text`
    pub format: Option<LogFormat>,
    /// The lowest level that is logged
    /// Default: `info`
    pub level: Option<LogLevel>,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Monitoring {
    /// The address on which health checks and metrics are served, in plain HTTP. The port defaults
    /// to 3989, or to 3981 with `kops`
    pub listen: Optional<Texts>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// The group's name, which is also the value of a trusted label on its Nodes
    pub name: Spanned<GroupName>,
    /// Makes this a group of EC2 instances. An instance must meet all the conditions in this
    /// section
    #[serde(default, deserialize_with = "present")]
    pub aws: Option<AwsGroup>,
    /// The name of an entry in `clouds`. An instance must be in that entry's account and in one of
    /// its networks
    #[serde(default, deserialize_with = "present")]
    pub cloud: Optional<String>,
    /// With `cloud`: facts about an instance that must all match. The facts are `network`, `zone`,
    /// `instance_type` and those on the cloud's page
    #[serde(default, deserialize_with = "present")]
    pub r#match: Optional<Entries<Wanted>>,
    /// With `cloud`: confirms that any instance in the network may join. It is required unless
    /// `match` has a fact from the cloud's page
    /// Default: `false`
    pub every_instance_in_network: Optional<bool>,
    /// How Nodes are named. With `cloud`: `name` (the name that the cloud controller manager
    /// expects), `instance_id` or `address`. [With the inventory](inventory.md#names): `name`,
    /// `short_hostname` or `fqdn`
    /// Default: `name`
    pub node_name: Optional<String>,
    /// Puts [the inventory's machines that have no group](inventory.md#groups) in this group
    pub default: Optional<bool>,
    /// Takes the group's machines from [kOps's `Host` objects](kops.md)
    /// Default: `false`
    pub kops_hosts: Optional<bool>,
    /// Takes the group's machines from [Cluster API](cluster-api.md): the Machines that have all of these labels. `{}` takes every worker
    #[serde(default, deserialize_with = "present")]
    pub machine_labels: Optional<BTreeMap<String, String>>,
    /// [Admits the group's machines with no callback](dhcp-and-nat.md#with-no-callback). It needs `tpm: required`
    /// Default: `false`
    pub waive_callback: Optional<bool>,
    /// How long after it is launched, or added to the inventory, a machine may join for the first
    /// time
    /// Default: `1h`; for the inventory, `24h`
    pub join_window: Optional<String>,
    /// The families of the node's IPs, in order. Only the first address is called back
    /// Default: IPv4 if the machine has it, else IPv6
    pub ip_families: Optional<Vec<Family>>,
    /// [Trusted labels](kubernetes.md#labels-and-taints) for the group's Nodes
    pub labels: Optional<BTreeMap<LabelKey, LabelValue>>,
    /// Regular expressions for the labels, as `KEY=VALUE`, that a node may ask for
    pub allowed_labels: Optional<Texts>,
    /// Taints for the group's Nodes, as `KEY=VALUE:EFFECT`. They need `kubernetes.webhooks`
    pub taints: Optional<Texts>,
    /// Like `taints`, but set only when the kubelet creates its Node. Another component must remove
    /// them
    pub startup_taints: Optional<Texts>,
    /// `false` omits the trusted label `zone`, so that cluster-autoscaler can balance node groups
    /// across zones
    /// Default: `true`
    pub zone_label: Option<bool>,
    /// Set this if a cloud controller manager initializes the group's Nodes
    pub cloud_provider: Option<CloudProvider>,
    /// Whether machines must attest with a TPM. See [TPMs](tpm.md)
    /// Default: `off`
    #[serde(default, deserialize_with = "present")]
    pub tpm: Option<TpmNeed>,
    /// [Which TPMs are trusted](tpm.md#whose-tpm)
    pub endorsement: Optional<Endorsement>,
    /// [What a machine may have booted](tpm.md#what-booted)
    #[serde(default, deserialize_with = "present")]
    pub boot: Optional<Boot>,
    /// [How machines keep attesting between their joins](attestation.md)
    #[serde(default, deserialize_with = "present")]
    pub continuous: Optional<Continuous>,
    /// [What a machine may run after its boot](ima.md)
    #[serde(default, deserialize_with = "present")]
    pub ima: Optional<Ima>,
    #[serde(skip)]
    pub object: Option<GroupObject>,
}

/// What only a group from a NodeGroup object has.
#[derive(Default)]
pub struct GroupObject {
    pub priority: i32,
    pub is_deleting: bool,
    pub policy: Option<nodeproof_tpm::Policy>,
    pub trial_policy: Option<nodeproof_tpm::Policy>,
    pub ima_policy: Option<nodeproof_tpm::ima::Policy>,
    pub ima_trial_policy: Option<nodeproof_tpm::ima::Policy>,
}

impl File {
    pub fn is_agentless(&self) -> bool {
        self.kubernetes.as_ref().is_some_and(|section| section.agentless == Some(true))
    }

    pub fn groups(&self) -> &[Group] {
        self.groups.as_ref().map_or(&[], |groups| &groups.value)
    }

    pub fn has_resources(&self) -> bool {
        self.kubernetes
            .as_ref()
            .and_then(|section| section.resources.as_ref())
            .is_some_and(|is| is.value)
    }
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum CloudProvider {
    External,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct InventoryCommand {
    /// [A program that prints the inventory](inventory-programs.md), and its arguments. No shell is used
    pub command: Spanned<Vec<String>>,
    /// How often it runs, from 10s to 1d
    /// Default: `1m`
    pub interval: Optional<String>,
    /// How long it may take, from 1s to 10m
    /// Default: `1m`
    pub timeout: Optional<String>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct ClusterApi {
    /// The name of the Cluster object
    pub cluster: NodeName,
    /// The namespace of the Cluster object
    pub namespace: NodeName,
    /// A kubeconfig for the management cluster
    /// Default: the cluster of the `kubernetes` section
    pub kubeconfig: Option<PathBuf>,
}

impl Group {
    pub fn uses_inventory(&self) -> bool {
        self.aws.is_none()
            && self.cloud.is_none()
            && !self.uses_kops_hosts()
            && self.machine_labels.is_none()
    }

    pub fn uses_kops_hosts(&self) -> bool {
        self.kops_hosts.as_ref().is_some_and(|is| is.value)
    }
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Endorsement {
    /// The accepted ways to verify a TPM's endorsement key
    /// Default: `[cloud]` on AWS and GCE, else none
    pub trust: Option<Vec<Trust>>,
    /// A file of TPM manufacturers' certificates: PEM, or one certificate in DER. Each is a trust
    /// anchor, so add any intermediates that the TPM does not store. No URL is ever fetched
    pub roots: Option<PathBuf>,
    /// Ignores the certificates' dates, because some manufacturers' certificates last ten years and
    /// cannot be renewed
    /// Default: `false`
    pub allow_expired: Option<bool>,
    /// Requires the identity key to be in the TPM, as with `join --tpm-identity`
    /// Default: `false`
    pub holds_identity_key: Option<bool>,
}

/// A `policy` key with no value is an error, so that a template variable that was left empty cannot
/// turn the policy off.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Boot {
    /// The file of the boot policy to enforce
    #[serde(default, deserialize_with = "present")]
    pub policy: Option<PathBuf>,
    /// The file of a boot policy that is checked at each join but not enforced. A failure appears
    /// as a finding in the audit log, and in `nodes show`
    pub trial_policy: Option<PathBuf>,
    /// If the node itself offers no TPM, or fails the quote or boot check, removes its unexpired
    /// certificates from [the allow list](revocation.md) until it passes again. It needs a
    /// `kubernetes` section
    /// Default: `false`
    pub drop_certificates: Option<bool>,
}

#[derive(Deserialize, Default)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Continuous {
    /// `false` has machines attest only when they join
    /// Default: `true`
    pub enabled: Option<bool>,
    /// The time between two quotes, from 1 second to 1 hour
    /// Default: `30s`
    pub interval: Optional<String>,
    /// A machine is stale once it has been silent for this long. It is at least three intervals
    /// Default: `2m`, or three intervals if that is longer
    pub stale_after: Optional<String>,
    /// What follows for a bad machine
    /// Default: `taint`
    pub on_bad: Option<Consequence>,
    /// What follows for a stale machine
    /// Default: `taint`
    pub on_stale: Option<Consequence>,
    /// The percentage of the group that may be tainted or denied for being bad, and likewise for being
    /// stale. One machine always may
    /// Default: `10`
    pub max_affected_percent: Optional<u8>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Ima {
    /// The file of the IMA policy to enforce
    #[serde(default, deserialize_with = "present")]
    pub policy: Option<PathBuf>,
    /// The file of an IMA policy that is checked but not enforced. A failure appears in the audit log,
    /// and in `nodes show`
    pub trial_policy: Option<PathBuf>,
}

/// A condition with no value is an error, so that a template variable that was left empty cannot
/// let more instances into the group.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct AwsGroup {
    /// The 12-digit account ID
    pub account: AwsAccount,
    /// The region, such as `eu-west-1`
    pub region: AwsRegion,
    /// The VPC's ID
    pub vpc: Spanned<Texts>,
    /// The instance profile: a name, a path or an ARN
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub instance_profile: Optional<Texts>,
    /// The role in the instance's profile: a name, a path or an ARN
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub role: Optional<Texts>,
    /// The Auto Scaling group's name
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub auto_scaling_group: Optional<Texts>,
    /// An AMI ID
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub image: Optional<Texts>,
    /// Instance tags, as `KEY: VALUE`. All must match
    /// Default: any
    #[serde(default, deserialize_with = "present")]
    pub tags: Optional<BTreeMap<String, String>>,
    /// Confirms that any instance in the VPC may join. It is required if none of the five
    /// conditions above is set
    /// Default: `false`
    pub every_instance_in_vpc: Option<bool>,
    /// Also accepts evidence that is signed with the credentials of `role`. See [what this means
    /// you trust](aws.md#evidence)
    /// Default: `false`
    pub accept_role_credentials: Optional<bool>,
    /// How Nodes are named. `ip_name` has the form `ip-A-B-C-D`, made from the instance's address
    /// Default: `instance_id`
    pub node_name: Option<AwsNodeName>,
}

#[derive(Deserialize, Clone, Copy)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum AwsNodeName {
    InstanceId,
    PrivateDnsName,
    IpName,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct AwsScope {
    /// The 12-digit account ID
    pub account: Spanned<AwsAccount>,
    /// The region, such as `eu-west-1`
    pub region: AwsRegion,
    /// The AWS partition. Set it only for a partition that this release does not know
    /// Default: by the region
    pub partition: Option<String>,
    /// A PEM file with the region's "RSA-2048" certificate from AWS's documentation. If set,
    /// instance identity documents are required, and are checked before any call to AWS
    pub identity_certificate: Optional<PathBuf>,
    /// The STS endpoint, as `https://HOST[:PORT]`
    /// Default: AWS's
    pub sts_endpoint: Optional<String>,
    /// The region that STS requests are signed for, if `sts_endpoint` expects a different one
    /// Default: the region
    pub sts_signing_region: Option<AwsRegion>,
    /// The EC2 endpoint, as `https://HOST[:PORT]`
    /// Default: AWS's
    pub ec2_endpoint: Optional<String>,
    /// The IAM endpoint, as `https://HOST[:PORT]`
    /// Default: AWS's
    pub iam_endpoint: Optional<String>,
    /// Allows `http://` endpoints, for tests
    /// Default: `false`
    pub insecure_http: Option<bool>,
    /// The ARN of a role in this account for the verifier to assume
    pub assume_role: Optional<String>,
    /// The external ID that the trust policy of `assume_role` requires
    pub external_id: Optional<String>,
    /// The rate limit on calls to STS, for all replicas together. Each join makes one call
    /// Default: `500`
    pub sts_calls_per_second: Optional<u32>,
    /// The rate limit on DescribeInstances calls. One call serves up to 200 joins
    /// Default: `5`
    pub ec2_calls_per_second: Optional<u32>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Kops {
    /// The address on which to listen for nodeup. kOps itself uses ports 3986 to 4006
    /// Default: `"[::]:3979"`
    pub listen: Optional<Texts>,
    /// kops-controller's PKI directory, with its TLS certificate and key, the CAs and
    /// `keypair-ids.yaml`. It is read at startup and at each reload
    pub pki: PathBuf,
    /// The groups that this listener serves. In each cloud, they must share one account and region.
    /// For `Host` objects, give a group `kops_hosts: true`
    pub groups: Spanned<Texts>,
    /// The names of the nodes' IAM roles
    /// Default: required on AWS
    pub roles: Optional<Texts>,
    /// The certificates that nodes may ask for
    pub certificates: Vec<nodeproof_kops::Kind>,
    /// kOps's `configBase`: a directory, or an `s3://`, `do://`, `hos://`, `linode://` or `scw://`
    /// URL
    pub state: Optional<String>,
    /// kOps's secret store, in the same forms as `state`
    pub secrets: Optional<String>,
    /// The S3 endpoint of those stores. Credentials come from `S3_ACCESS_KEY_ID` and
    /// `S3_SECRET_ACCESS_KEY`, or else from the AWS SDK's usual sources
    /// Default: `S3_ENDPOINT`, else AWS's
    pub s3_endpoint: Optional<String>,
    /// Allows an `http://` URL in `s3_endpoint`
    /// Default: `false`
    pub insecure_http: Option<bool>,
    /// The address of the unmodified kops-controller. Once a node has passed nodeproof's checks,
    /// the controller is asked for the node's config if the node is a `Host` or a Cluster API
    /// machine, or if `state` is not set. Only the config is taken from its reply
    pub controller: Optional<Texts>,
    /// How long a refusal may be delayed, because nodeup retries without a pause. It is at most
    /// 12s, because nodeup times out after 15s
    /// Default: `11s`
    pub hold: Optional<String>,
    /// How far a token's timestamp, if it has one, may be from the verifier's clock
    /// Default: `5m`
    pub max_skew: Optional<String>,
}
