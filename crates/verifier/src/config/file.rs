//! `nodeproof.yaml` as it is typed. `docs/configuration.md` explains each key.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nodeproof_decision::{Family, TpmNeed, Trust, Unadopted};
use nodeproof_protocol::{
    AwsAccount, AwsRegion, ClusterName, DnsName, GroupName, LabelKey, LabelValue,
};
use serde::Deserialize;

use super::{LogFormat, LogLevel};
use crate::yaml::{Entries, PathOr, Spanned, Texts, Wanted, or_empty, present, present_or_empty};

type Optional<T> = Option<Spanned<T>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub version: Optional<u32>,
    pub cluster: ClusterName,
    pub listen: Optional<Texts>,
    pub advertise: Optional<Texts>,
    pub api: Api,
    #[serde(default, deserialize_with = "or_empty")]
    pub join_ca: JoinCa,
    #[serde(default, deserialize_with = "or_empty")]
    pub cluster_ca: ClusterCa,
    pub inventory: Optional<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub ledger: Optional<PathBuf>,
    pub audit: Optional<PathOr<Audit>>,
    #[serde(default, deserialize_with = "or_empty")]
    pub callback: Callback,
    #[serde(default, deserialize_with = "or_empty")]
    pub certificates: Certificates,
    #[serde(default, deserialize_with = "or_empty")]
    pub log: Log,
    #[serde(default, deserialize_with = "or_empty")]
    pub monitoring: Monitoring,
    #[serde(default, deserialize_with = "or_empty")]
    pub collection: Collection,
    /// Present with no keys, it means the pod's service account and every default.
    #[serde(default, deserialize_with = "present_or_empty")]
    pub kubernetes: Option<Kubernetes>,
    #[serde(default, deserialize_with = "present")]
    pub kops: Optional<Kops>,
    pub groups: Spanned<Vec<Group>>,
    #[serde(default, deserialize_with = "or_empty")]
    pub aws: Vec<AwsScope>,
    /// By name. Each cloud has keys of its own.
    #[serde(default, deserialize_with = "or_empty")]
    pub clouds: Entries<Entries<Spanned<Texts>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Api {
    pub servers: Spanned<Texts>,
    pub name: Optional<DnsName>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct JoinCa {
    pub cert: Optional<PathBuf>,
    pub key: Optional<PathBuf>,
    pub secret: Optional<DnsName>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct ClusterCa {
    pub cert: Optional<PathBuf>,
    pub key: Optional<PathBuf>,
    pub pkcs11: Optional<Pkcs11>,
    pub aws_kms: Optional<AwsKms>,
}

#[derive(Deserialize, Clone)]
#[serde(deny_unknown_fields)]
pub struct Pkcs11 {
    pub module: PathBuf,
    pub token: String,
    pub key: String,
    pub pin_file: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AwsKms {
    pub key: String,
    pub region: AwsRegion,
    pub endpoint: Optional<String>,
    pub insecure_http: Option<bool>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Audit {
    pub dir: Optional<PathBuf>,
    pub key: Optional<PathBuf>,
    pub replica: Option<DnsName>,
    pub segment_size: Optional<String>,
    pub segment_age: Optional<String>,
    pub retention: Optional<String>,
    pub stdout: Option<bool>,
    #[serde(default, deserialize_with = "present")]
    pub webhook: Optional<AuditWebhook>,
    #[serde(default, deserialize_with = "present")]
    pub archive: Option<Archive>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AuditWebhook {
    pub url: Optional<String>,
    pub url_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub insecure_http: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Archive {
    pub url: Spanned<String>,
    pub region: Option<String>,
    pub endpoint: Optional<String>,
    pub insecure_http: Option<bool>,
    pub lock: Option<LockMode>,
    pub keep_for: Optional<String>,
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
    pub interval: Optional<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Kubernetes {
    pub kubeconfig: Option<PathBuf>,
    pub namespace: Option<DnsName>,
    pub mode: Option<Mode>,
    pub ledger: Option<LedgerPlace>,
    pub control_plane_nodes: Optional<Texts>,
    pub unadopted_nodes: Option<Unadopted>,
    pub trusted_users: Optional<Texts>,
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
    pub listen: Optional<Texts>,
    pub address: Optional<Texts>,
    pub allow_from: Optional<Texts>,
    pub when_down: Option<WhenDown>,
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
    pub port: Optional<u16>,
    pub timeout: Optional<String>,
    pub allow_loopback: Option<bool>,
    pub node_port_range: Optional<String>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Certificates {
    pub lifetime: Optional<String>,
    pub backdate: Optional<String>,
    pub issuer: Optional<Issuer>,
    pub serving: Optional<Serving>,
    pub serving_lifetime: Optional<String>,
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
    pub format: Option<LogFormat>,
    pub level: Option<LogLevel>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub struct Monitoring {
    pub listen: Optional<Texts>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub name: Spanned<GroupName>,
    #[serde(default, deserialize_with = "present")]
    pub aws: Option<AwsGroup>,
    #[serde(default, deserialize_with = "present")]
    pub cloud: Optional<String>,
    #[serde(default, deserialize_with = "present")]
    pub r#match: Optional<Entries<Wanted>>,
    pub every_instance_in_network: Optional<bool>,
    pub node_name: Optional<String>,
    pub default: Optional<bool>,
    pub kops_hosts: Optional<bool>,
    pub join_window: Optional<String>,
    pub ip_families: Optional<Vec<Family>>,
    pub labels: Optional<BTreeMap<LabelKey, LabelValue>>,
    pub allowed_labels: Optional<Texts>,
    pub taints: Optional<Texts>,
    #[serde(default, deserialize_with = "present")]
    pub tpm: Option<TpmNeed>,
    pub endorsement: Optional<Endorsement>,
    #[serde(default, deserialize_with = "present")]
    pub boot: Optional<Boot>,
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
    pub trust: Option<Vec<Trust>>,
    pub roots: Option<PathBuf>,
    pub allow_expired: Option<bool>,
    pub holds_identity_key: Option<bool>,
}

/// A policy with no value is an error: a template's blank must not switch it off.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Boot {
    #[serde(default, deserialize_with = "present")]
    pub policy: Option<PathBuf>,
    pub trial_policy: Option<PathBuf>,
    pub drop_certificates: Option<bool>,
}

/// A condition with no value is an error, not absent: a template's blank must not widen a group.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AwsGroup {
    pub account: AwsAccount,
    pub region: AwsRegion,
    pub vpc: Spanned<Texts>,
    #[serde(default, deserialize_with = "present")]
    pub instance_profile: Optional<Texts>,
    #[serde(default, deserialize_with = "present")]
    pub role: Optional<Texts>,
    #[serde(default, deserialize_with = "present")]
    pub auto_scaling_group: Optional<Texts>,
    #[serde(default, deserialize_with = "present")]
    pub image: Optional<Texts>,
    #[serde(default, deserialize_with = "present")]
    pub tags: Optional<BTreeMap<String, String>>,
    pub every_instance_in_vpc: Option<bool>,
    pub accept_role_credentials: Optional<bool>,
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
    pub account: Spanned<AwsAccount>,
    pub region: AwsRegion,
    pub partition: Option<String>,
    pub identity_certificate: Optional<PathBuf>,
    pub sts_endpoint: Optional<String>,
    pub sts_signing_region: Option<AwsRegion>,
    pub ec2_endpoint: Optional<String>,
    pub iam_endpoint: Optional<String>,
    pub insecure_http: Option<bool>,
    pub assume_role: Optional<String>,
    pub ec2_calls_per_second: Optional<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kops {
    pub listen: Optional<Texts>,
    pub pki: PathBuf,
    pub groups: Spanned<Texts>,
    pub roles: Optional<Texts>,
    pub certificates: Vec<nodeproof_kops::Kind>,
    pub state: Optional<String>,
    pub secrets: Optional<String>,
    pub s3_endpoint: Optional<String>,
    pub insecure_http: Option<bool>,
    pub controller: Optional<Texts>,
    pub hold: Optional<String>,
    pub max_skew: Optional<String>,
}
