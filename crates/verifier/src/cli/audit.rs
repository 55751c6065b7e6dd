//! The flags of `audit`.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use ipnet::IpNet;
use nodeproof_audit::answers::{Filter, Outcome, Serial, When};
use nodeproof_audit::{Event, Head};

use super::{ConfigFile, example, note};

#[derive(Subcommand)]
pub enum Audit {
    /// Find the first record that was edited, forged, removed or moved
    #[command(after_help = example("audit verify --log copy-of-audit/ --key audit.pub"))]
    Verify {
        #[command(flatten)]
        log: Log,
        /// A head from an earlier run, kept elsewhere. Finds a log that was cut or written anew
        #[arg(long, value_name = "CHAIN:SEQ:HEX")]
        head: Vec<Head>,
        /// Fail unless the latest records of every replica are at hand
        #[arg(long)]
        complete: bool,
    },
    /// List the records that match, oldest first
    #[command(after_help = example("audit query --outcome refused --since 2h --config nodeproof.yaml"))]
    Query {
        #[command(flatten)]
        log: Log,
        #[command(flatten)]
        wanted: Box<Wanted>,
        /// [default: table]
        #[arg(long, value_enum, ignore_case = true)]
        format: Option<Format>,
        /// Short for --format csv
        #[arg(long, conflicts_with_all = ["format", "json"])]
        csv: bool,
        /// Only the latest so many
        #[arg(long, value_name = "N", visible_alias = "limit")]
        last: Option<usize>,
        /// Then wait for more, until interrupted. JSON comes one record to a line
        #[arg(long, short, conflicts_with = "until")]
        follow: bool,
    },
    /// Tell the story of one decision or one node, with the fix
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
        /// kube-apiserver's, in JSON; - for standard input
        #[arg(long, value_name = "FILE", num_args = 1..)]
        api_audit_log: Vec<PathBuf>,
    },
    /// Judge past joins again, offline, and list those that would end otherwise
    #[command(after_help = example("audit replay --policy proposed.yaml --since 30d --config nodeproof.yaml"))]
    Replay {
        #[command(flatten)]
        log: Log,
        /// A proposed nodeproof.yaml [default: the policy of each join's day]
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
        #[command(flatten)]
        wanted: Box<Wanted>,
    },
    /// Write one HTML file that needs no network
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
        wanted: Box<Wanted>,
    },
    /// Print records as OCSF events, one to a line
    #[command(after_help = example("audit export --since yesterday --config nodeproof.yaml > events.jsonl"))]
    Export {
        #[command(flatten)]
        log: Log,
        #[command(flatten)]
        wanted: Box<Wanted>,
        /// There is only one
        #[arg(long, value_parser = ["ocsf"], default_value = "ocsf", ignore_case = true)]
        format: String,
        /// Then wait for more, until interrupted
        #[arg(long, short, conflicts_with = "until")]
        follow: bool,
    },
    /// Print the public key of every replica, for --key
    #[command(after_help = example("audit keys --config nodeproof.yaml > audit-keys.pem"))]
    Keys(ConfigFile),
    /// Give up a chain that has ended and is damaged or gone, so that it no longer fails `verify`
    #[command(after_help = example("audit retire verifier.3fa9c2d107be --config nodeproof.yaml"))]
    Retire {
        /// As `audit verify` names it
        chain: String,
        #[command(flatten)]
        config: ConfigFile,
        /// Why, for the audit log
        #[arg(long, value_name = "TEXT", value_parser = note)]
        note: Option<String>,
    },
}

#[derive(Args, Default)]
pub struct Log {
    /// The verifier's nodeproof.yaml, for its log, its archive and its keys
    #[arg(long, value_name = "FILE", env = "NODEPROOF_CONFIG", required_unless_present = "places")]
    pub config: Option<PathBuf>,
    /// A folder, a file or s3://BUCKET/PATH, in place of the config's. Give one for each replica
    #[arg(long = "log", value_name = "PATH")]
    pub places: Vec<PathBuf>,
    /// Public keys to verify the log with, in place of the config's
    #[arg(long = "key", value_name = "FILE")]
    pub keys: Vec<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Which records")]
pub struct Wanted {
    /// From this time, such as 2h, yesterday, 14:30 or "24 Dec 14:30". In UTC, unless it has an offset
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    since: Option<When>,
    /// Up to this time, or to the end of this day
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    until: Option<When>,
    /// Of this node, and of those who claimed to be it
    #[arg(long, value_name = "NAME", value_parser = one_name)]
    node: Option<String>,
    /// An instance's ID, or its full form
    #[arg(long, value_name = "ID", value_parser = one_name)]
    instance: Option<String>,
    /// The caller's or the machine's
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
    /// Of operators or Kubernetes users with this in their names
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Of this group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Written by this replica, or in this chain
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    /// Only impersonation attempts, identity conflicts, boot changes and their like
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

impl Wanted {
    pub fn filter(self) -> Result<Filter, crate::Error> {
        let (since, until) = (self.since.map(|when| when.start), self.until.map(|when| when.end));
        if let Some((since, until)) = since.zip(until).filter(|(since, until)| since >= until) {
            return Err(crate::Error::Usage(format!(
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
