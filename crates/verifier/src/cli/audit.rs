//! This module defines the subcommands and flags of `audit`.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use ipnet::IpNet;
use nodeproof_audit::query::{Filter, Outcome, Serial, When};
use nodeproof_audit::{Event, Head};

use super::{ConfigFile, ConfigSource, ResourceFiles, example, note};

#[derive(Subcommand)]
pub enum Audit {
    /// Find the first record that was edited, forged, removed or moved
    #[command(after_help = example("audit verify --log copy-of-audit/ --key audit.pub"))]
    Verify {
        #[command(flatten)]
        log: Log,
        /// A head that an earlier run printed and that you saved elsewhere. Detects a truncated or
        /// rewritten log
        #[arg(long, value_name = "CHAIN:SEQ:HEX")]
        head: Vec<Head>,
        /// Fail unless the latest records of every replica are available
        #[arg(long)]
        complete: bool,
    },
    /// List the records that match, oldest first
    #[command(after_help = example("audit query --outcome refused --since 2h --config nodeproof.yaml"))]
    Query {
        #[command(flatten)]
        log: Log,
        #[command(flatten)]
        wanted: Box<FilterArgs>,
        /// [default: table]
        #[arg(long, value_enum, ignore_case = true)]
        format: Option<Format>,
        /// Short for --format csv
        #[arg(long, conflicts_with_all = ["format", "json"])]
        csv: bool,
        /// Show only the latest N records
        #[arg(long, value_name = "N", visible_alias = "limit")]
        last: Option<usize>,
        /// Keep printing new records until interrupted. JSON output has one record per line
        #[arg(long, short, conflicts_with = "until")]
        follow: bool,
    },
    /// Explain one decision or one node's history, and how to fix a refusal
    #[command(after_help = example("audit explain worker-1 --config nodeproof.yaml"))]
    Explain {
        /// An audit ID or its first 8 digits, a node's name, or an instance
        #[arg(value_name = "ID|NODE")]
        subject: String,
        #[command(flatten)]
        log: Log,
    },
    /// Compare the log with the cluster, the cloud and the API server's own audit log
    #[command(after_help = example("audit reconcile --api-audit-log audit.log --config nodeproof.yaml"))]
    Reconcile {
        #[command(flatten)]
        log: Log,
        /// kube-apiserver's audit log, in JSON; - for standard input
        #[arg(long, value_name = "FILE", num_args = 1..)]
        api_audit_log: Vec<PathBuf>,
    },
    /// Evaluate past joins again, offline, and list those whose outcome would change
    #[command(after_help = example("audit replay --policy proposed.yaml --since 30d --config nodeproof.yaml"))]
    Replay {
        #[command(flatten)]
        log: Log,
        /// A proposed nodeproof.yaml [default: the policy in force at each join]
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
        #[command(flatten)]
        resources: ResourceFiles,
        #[command(flatten)]
        wanted: Box<FilterArgs>,
    },
    /// Write a report as one self-contained HTML file
    #[command(after_help = example("audit report --since 7d --out report.html --config nodeproof.yaml"))]
    Report {
        #[command(flatten)]
        log: Log,
        /// The file to write; - for standard output
        #[arg(
            long,
            short,
            value_name = "FILE",
            visible_alias = "output",
            default_value = "nodeproof-report.html"
        )]
        out: PathBuf,
        #[command(flatten)]
        wanted: Box<FilterArgs>,
    },
    /// Print records as OCSF events, one per line
    #[command(after_help = example("audit export --since yesterday --config nodeproof.yaml > events.jsonl"))]
    Export {
        #[command(flatten)]
        log: Log,
        #[command(flatten)]
        wanted: Box<FilterArgs>,
        /// The output format
        #[arg(long, value_parser = ["ocsf"], default_value = "ocsf", ignore_case = true)]
        format: String,
        /// Keep printing new records until interrupted
        #[arg(long, short, conflicts_with = "until")]
        follow: bool,
    },
    /// Print the public key of every replica, for --key
    #[command(after_help = example("audit keys --config nodeproof.yaml > audit-keys.pem"))]
    Keys(ConfigSource),
    /// Retire a damaged or lost chain that is no longer written, so that it stops failing `verify`
    #[command(after_help = example("audit retire verifier.3fa9c2d107be --config nodeproof.yaml"))]
    Retire {
        /// The chain's name, as `audit verify` prints it
        chain: String,
        #[command(flatten)]
        config: ConfigFile,
        /// The reason, which is recorded in the audit log
        #[arg(long, value_name = "TEXT", value_parser = note)]
        note: Option<String>,
    },
}

#[derive(Args, Default)]
pub struct Log {
    #[command(flatten)]
    pub config: ConfigSource,
    /// A directory, a file or s3://BUCKET/PATH to read instead of the config's log. Give one for
    /// each replica
    #[arg(long = "log", value_name = "PATH")]
    pub places: Vec<PathBuf>,
    /// Public keys to verify the log with, instead of the config's keys
    #[arg(long = "key", value_name = "FILE")]
    pub keys: Vec<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Which records")]
pub struct FilterArgs {
    /// From this time, such as 2h, yesterday, 14:30 or "24 Dec 14:30". In UTC, unless it has an
    /// offset
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<When>,
    /// Up to this time, or to the end of this day
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<When>,
    /// Records about this node, or about callers that claimed to be it
    #[arg(long, value_name = "NAME", value_parser = one_name)]
    node: Option<String>,
    /// An instance's ID, or its full form
    #[arg(long, value_name = "ID", value_parser = one_name)]
    instance: Option<String>,
    /// The address of the caller or of the machine
    #[arg(long, value_name = "IP|CIDR", value_parser = network)]
    address: Option<IpNet>,
    /// A certificate's serial or SHA-256 fingerprint
    #[arg(long, value_name = "HEX")]
    serial: Option<Serial>,
    /// A reason code, such as callback_mismatch; or a kind of finding, such as impersonation
    #[arg(long, value_name = "CODE")]
    reason: Option<String>,
    /// joined, refused or abandoned
    #[arg(long)]
    outcome: Option<Outcome>,
    /// Kinds of record, such as operator,started
    #[arg(long, value_name = "EVENT", value_delimiter = ',', value_parser = Event::NAMES, hide_possible_values = true)]
    event: Vec<String>,
    /// Records of operators or Kubernetes users whose name contains this text
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Records about this group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Records that this replica wrote, or that are in this chain
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    /// Only security findings, such as impersonation attempts, identity conflicts and boot changes
    #[arg(long)]
    findings: bool,
}

#[derive(ValueEnum, Clone, Copy)]
pub enum Format {
    Table,
    Json,
    Jsonl,
    Csv,
}

impl FilterArgs {
    pub fn filter(self) -> Result<Filter, nodeproof_system::Error> {
        let (since, until) = (self.since.map(|when| when.start), self.until.map(|when| when.end));
        if let Some((since, until)) = since.zip(until).filter(|(since, until)| since >= until) {
            return Err(nodeproof_system::Error::Usage(format!(
                "--since is {since:.0} and --until is {until:.0}; swap them"
            )));
        }
        let code = |text: String| text.trim().to_lowercase().replace('-', "_");
        Ok(Filter {
            id: None,
            node: self.node,
            instance: self.instance,
            address: self.address,
            serial: self.serial,
            reason: self.reason.map(code),
            outcome: self.outcome,
            events: self.event,
            user: self.user,
            group: self.group,
            replica: self.replica,
            only_findings: self.findings,
            since,
            until,
        })
    }
}

fn network(text: &str) -> Result<IpNet, nodeproof_protocol::Invalid> {
    let one = || {
        nodeproof_protocol::parse_endpoint(text.trim(), 0)
            .map(|at| IpAddr::to_canonical(&at.ip()).into())
    };
    text.trim().parse().or_else(|_| one())
}

fn one_name(text: &str) -> Result<String, &'static str> {
    (!text.contains([',', '*', '?']))
        .then(|| Filter::name(text))
        .ok_or("give one name, with no wildcard")
}
