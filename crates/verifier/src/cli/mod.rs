//! The command line.

pub mod audit;
pub mod cluster;
pub mod tpm;
pub mod userdata;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand};
use nodeproof_config::API_PORT;
use nodeproof_protocol::{ClusterName, DnsName, Fingerprint, GroupName, JOIN_PORT, parse_endpoint};

const EXIT_CODES: &str = "Exit codes: 0 done; 1 refused, or a check failed; 2 the command line, the \
                          config or a file that it names must change, also if `check` finds that; \
                          3 gave up on something temporary.";

fn example(command: &str) -> String {
    format!("Example:\n  nodeproof {command}")
}

/// Issues kubelet credentials to machines that prove where they are.
#[derive(Parser)]
#[command(version, after_help = format!("{}\n\n{EXIT_CODES}", example("demo")))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON. With `serve`, write the log as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a demo on loopback, in which a node joins and an impostor is refused
    #[command(after_help = example("demo --dir demo"))]
    Demo {
        /// Keep the demo's files in this new directory
        #[arg(long)]
        dir: Option<PathBuf>,
    },
    /// Set nodeproof up on this kubeadm control-plane host. On a further host, it makes a replica
    #[command(after_help = example("install --dry-run"))]
    Install(cluster::Install),
    /// Bring the nodes that joined before nodeproof under its checks, with no login to them
    #[command(after_help = example("adopt --dry-run"))]
    Adopt(cluster::Adopt),
    /// Move the cluster from `mode: audit` to `mode: enforce`, unless that would shut out a node
    #[command(after_help = example("enforce"))]
    Enforce(cluster::Enforce),
    /// Show whether the cluster is protected, and its API servers, verifiers and nodes. Exits with 1 if it is not
    #[command(after_help = example("status"))]
    Status(ConfigSource),
    /// Manage the join CA
    #[command(subcommand, after_help = example("ca rotate"))]
    Ca(cluster::Ca),
    /// Remove nodeproof from this control-plane host and, on the last one, from the cluster
    #[command(after_help = example("uninstall --dry-run"))]
    Uninstall(cluster::Uninstall),
    /// Check a config, its inventory and custom resources for mistakes. It needs no network, key or secret
    #[command(after_help = example("lint -f groups/ --config nodeproof.yaml"))]
    Lint {
        /// The verifier's nodeproof.yaml [default: one like that of `install`]
        #[arg(
            long,
            value_name = "FILE",
            env = "NODEPROOF_CONFIG",
            required_unless_present = "filenames"
        )]
        config: Option<PathBuf>,
        #[command(flatten)]
        resources: ResourceFiles,
    },
    /// Create a directory with a config, an inventory and keys, and print the join command
    #[command(after_help = example(
        "init --cluster prod --dir /etc/nodeproof \\\n    --cluster-ca-cert \
         /etc/kubernetes/pki/ca.crt --cluster-ca-key /etc/kubernetes/pki/ca.key"
    ))]
    Init(Init),
    /// Check the config, the inventory, the keys, the cloud permissions and the cluster
    #[command(after_help = example("check --config nodeproof.yaml"))]
    Check {
        #[command(flatten)]
        config: ConfigFile,
        /// An admin's kubeconfig, for checks that the verifier has no permission for: dry runs, the
        /// nodePort range and listing tokens
        #[arg(long, value_name = "FILE")]
        admin_kubeconfig: Option<PathBuf>,
    },
    /// Print the RBAC, CRDs, admission policies and webhooks that this config needs
    #[command(after_help = example("manifests --config nodeproof.yaml | kubectl apply -f -"))]
    Manifests {
        #[command(flatten)]
        config: ConfigSource,
        #[command(flatten)]
        offline: Offline,
        /// Print only the RBAC and the CRDs, which enforce nothing
        #[arg(long)]
        rbac_only: bool,
        /// Write the API server's authorization config into this directory, instead of printing the
        /// manifests
        #[arg(long, value_name = "DIR", conflicts_with = "rbac_only")]
        authorization_dir: Option<PathBuf>,
        /// A copy of the ConfigMap kube-system/kubeadm-config, to print with the API server set to
        /// use --authorization-dir
        #[arg(long, value_name = "FILE", requires = "authorization_dir")]
        kubeadm_config: Option<PathBuf>,
    },
    /// Delete the webhooks and the approval policy, so that nodes work without a verifier.
    /// Revocations stay in place
    #[command(after_help = example("break-glass --admin-kubeconfig /etc/kubernetes/admin.conf"))]
    BreakGlass {
        /// An admin's kubeconfig, because the verifier has no permission to do this [default: the
        /// pod's service account]
        #[arg(long, value_name = "FILE")]
        admin_kubeconfig: Option<PathBuf>,
    },
    /// Print user-data that makes a machine join as a member of a group. It contains no secret
    #[command(after_help = example(
        "userdata --config nodeproof.yaml --group workers \\\n    --agent ./nodeproof-agent \
         --agent-url http://198.18.0.1/nodeproof-agent"
    ))]
    Userdata(userdata::Userdata),
    /// Serve joins until SIGTERM
    #[command(after_help = example("serve --config nodeproof.yaml"))]
    Serve {
        #[command(flatten)]
        config: ConfigFile,
        /// Listen on this address instead of the config's `listen`
        #[arg(long, value_name = "IP[:PORT]", value_parser = endpoint(JOIN_PORT))]
        listen: Option<SocketAddr>,
        /// Only log changes to Nodes' labels and annotations, without making them
        #[arg(long)]
        no_publish: bool,
        /// Do not reload the config when its files change. SIGHUP still reloads it
        #[arg(long)]
        no_watch: bool,
    },
    /// Copy the deny list to nodeproof-revoker on this control-plane host, until SIGTERM
    #[command(after_help = example("follow --config nodeproof.yaml"))]
    Follow {
        #[command(flatten)]
        config: ConfigFile,
        /// The address of this host's API server
        #[arg(long, value_name = "IP[:PORT]", default_value = "127.0.0.1", value_parser = endpoint(API_PORT))]
        api_server: SocketAddr,
    },
    /// Show and change the machines in the ledger, even while `serve` is running
    #[command(subcommand, after_help = example("nodes list --config nodeproof.yaml"))]
    Nodes(Nodes),
    /// Create, back up or restore the ledger, or move it into the cluster
    #[command(subcommand, after_help = example("ledger create --config nodeproof.yaml"))]
    Ledger(Ledger),
    /// Verify and query the audit log
    #[command(subcommand, after_help = example("audit verify --config nodeproof.yaml"))]
    Audit(audit::Audit),
    /// Work with event logs, quotes and boot policies, offline
    #[command(subcommand, after_help = example("tpm eventlog binary_bios_measurements"))]
    Tpm(tpm::Tpm),
    /// Write the man pages and the shell completions of each program
    #[command(after_help = example("manuals --dir /usr/local/share"))]
    Manuals {
        /// The directory in which to write man, bash-completion, zsh and fish
        #[arg(long)]
        dir: PathBuf,
    },
}

#[derive(Args)]
pub struct ConfigFile {
    /// The verifier's nodeproof.yaml
    #[arg(long = "config", value_name = "FILE", env = "NODEPROOF_CONFIG", default_value = crate::CONFIG)]
    pub path: PathBuf,
}

/// Says where to find the config, for a command that also works away from the verifiers' hosts.
#[derive(Args, Default, Clone)]
pub struct ConfigSource {
    /// The verifier's nodeproof.yaml [default: this host's; or else the cluster is asked, through your kubeconfig]
    #[arg(long, value_name = "FILE", env = "NODEPROOF_CONFIG")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub kubeconfig: Kubeconfig,
}

#[derive(Args, Default, Clone)]
pub struct Kubeconfig {
    /// Ask this cluster for everything [default: KUBECONFIG, /etc/kubernetes/admin.conf or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The context to use in the kubeconfig
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

#[derive(Args, Default)]
pub struct ResourceFiles {
    /// A file or a directory with NodeGroup, InventoryMachine and Enforcement objects, in place of the cluster's
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    pub filenames: Vec<PathBuf>,
}

/// Stands in for what a command would otherwise read from the cluster.
#[derive(Args)]
pub struct Offline {
    #[command(flatten)]
    pub resources: ResourceFiles,
    /// The CA's certificates, if the config keeps that CA in a Secret: the join CA for `userdata`, and the webhooks' CA for `manifests`
    #[arg(long, value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
}

#[derive(Args, Default)]
pub struct Init {
    /// The cluster's name. Any name works: it is never looked up in DNS
    #[arg(long, value_name = "NAME", required_unless_present = "from_kops")]
    pub cluster: Option<ClusterName>,
    /// The directory to write to. Existing files are never overwritten
    #[arg(long)]
    pub dir: PathBuf,
    /// A directory for the ledger and the audit log, so that the verifier need not write to --dir
    #[arg(long, value_name = "DIR", conflicts_with = "from_kops")]
    pub state_dir: Option<PathBuf>,
    /// On a kubeadm control-plane host: set up enforcement for its cluster, and issue tokens for
    /// `kubeadm join`
    #[arg(long, conflicts_with_all = ["cluster_ca_cert", "from_kops"])]
    pub kubeadm: bool,
    /// An existing cluster's CA: a certificate, a chain or a bundle [default: a new CA]
    #[arg(long, value_name = "FILE", requires = "cluster_ca_key")]
    pub cluster_ca_cert: Option<PathBuf>,
    /// The private key of --cluster-ca-cert
    #[arg(long, value_name = "FILE", requires = "cluster_ca_cert")]
    pub cluster_ca_key: Option<PathBuf>,
    /// Allow 127.x addresses in the inventory, to try nodeproof on one machine
    #[arg(long)]
    pub allow_loopback: bool,
    /// Where nodes reach the verifiers [default: this host's address]
    #[arg(long, value_name = "IP[:PORT]", value_delimiter = ',', value_parser = endpoint(0))]
    pub advertise: Vec<SocketAddr>,
    /// Where kubelets reach the API server [default: port 6443 of each --advertise]
    #[arg(long, value_name = "IP[:PORT]", value_delimiter = ',', value_parser = endpoint(API_PORT))]
    pub api_server: Vec<SocketAddr>,
    /// A name in the API server's certificate, which nodes map to --api-server in /etc/hosts
    #[arg(long, value_name = "NAME")]
    pub api_name: Option<DnsName>,
    /// Where the verifier listens [default: port 3988 of every address]
    #[arg(long, value_name = "IP[:PORT]", value_parser = endpoint(JOIN_PORT))]
    pub listen: Option<SocketAddr>,
    /// The port on which agents are called back [default: 3987]
    #[arg(long, value_name = "PORT")]
    pub callback_port: Option<u16>,
    /// Generate the config from this kops-controller config, to serve a kOps cluster's unmodified
    /// nodes
    #[arg(long, value_name = "FILE", conflicts_with_all = ["cluster", "cluster_ca_cert", "callback_port"])]
    pub from_kops: Option<PathBuf>,
    /// kops-controller's PKI directory [default: the one in its config, or that directory's path on
    /// the host]
    #[arg(long, value_name = "DIR", requires = "from_kops")]
    pub kops_pki: Option<PathBuf>,
    /// Cloud settings that kops-controller's config lacks, such as account=111122223333 and
    /// vpc=vpc-0123
    #[arg(long, value_name = "KEY=VALUE", requires = "from_kops", value_parser = setting)]
    pub set: Vec<(String, String)>,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

#[derive(Subcommand)]
pub enum Nodes {
    /// List the machines in the ledger, those in the inventory that have not joined, and the other Nodes
    #[command(after_help = example("nodes list --config nodeproof.yaml --json"))]
    List(ConfigSource),
    /// Show one machine's key, state and certificates
    #[command(after_help = example("nodes show worker-1 --config nodeproof.yaml"))]
    Show(Target),
    /// List the TPMs of machines that have asked to join in the last day, and are not in the inventory
    #[command(after_help = example("nodes pending --config nodeproof.yaml"))]
    Pending(ConfigSource),
    /// Put a pending machine in the inventory, with its TPM
    #[command(after_help = example("nodes approve sha256:HEX --subnet 198.18.0.0/24 --config nodeproof.yaml"))]
    Approve(Approve),
    /// Reopen a machine's join window, undo its removal, or set its TPM's endorsement key
    #[command(after_help = example("nodes enroll i-0123456789abcdef0 --config nodeproof.yaml"))]
    Enroll {
        #[command(flatten)]
        admin_args: AdminArgs,
        /// The machine's endorsement key, as `nodeproof-agent tpm` prints it. The machine must then
        /// attest with that TPM
        #[arg(long, value_name = "sha256:HEX")]
        endorsement_key: Option<Fingerprint>,
    },
    /// Refuse all joins, renewals and API requests from these machines, and cordon their Nodes
    #[command(after_help = example("nodes revoke worker-1 --note stolen --config nodeproof.yaml"))]
    Revoke {
        #[command(flatten)]
        admin_args: AdminArgs,
        /// Also delete the Node and its pods, which invalidates the pods' service account tokens
        #[arg(long)]
        evict: bool,
    },
    /// Remove machines from the cluster and delete their Nodes. They cannot join until they are
    /// enrolled again
    #[command(after_help = example("nodes remove worker-1 worker-2 --config nodeproof.yaml"))]
    Remove(AdminArgs),
    /// Forget a machine's identity key, so that it can join again after a reinstall
    #[command(after_help = example("nodes forget worker-1 --config nodeproof.yaml"))]
    Forget {
        #[command(flatten)]
        admin_args: AdminArgs,
        /// Also forget the enrolled endorsement key, for example after replacing the mainboard
        #[arg(long)]
        enrolled_key: bool,
    },
    /// Allow one reinstall ahead of time. The machine keeps working until it joins with a new identity key
    #[command(after_help = example("nodes reimage worker-1 --within 2h"))]
    Reimage {
        #[command(flatten)]
        admin_args: AdminArgs,
        /// How long that is allowed, at most 7d. 0 withdraws it
        #[arg(long, value_name = "TIME", default_value = "1h", value_parser = at_most_a_week)]
        within: Duration,
    },
    /// Undo a revocation
    #[command(after_help = example("nodes reinstate worker-1 --config nodeproof.yaml"))]
    Reinstate(AdminArgs),
    /// Bring every Node's trusted labels, annotations and taints up to date, as `serve` does
    #[command(after_help = example("nodes publish --no-publish --config nodeproof.yaml"))]
    Publish {
        #[command(flatten)]
        config: ConfigSource,
        /// Only show what would change
        #[arg(long)]
        no_publish: bool,
    },
}

#[derive(Args)]
pub struct Target {
    /// A node name, an instance ID, inventory/NAME or aws/ACCOUNT/REGION/INSTANCE-ID
    pub node: String,
    #[command(flatten)]
    pub config: ConfigSource,
}

#[derive(Args)]
#[command(group = ArgGroup::new("machines").required(true).args(["nodes", "group", "held"]))]
pub struct AdminArgs {
    /// Node names, instance IDs, inventory/NAME or aws/ACCOUNT/REGION/INSTANCE-ID
    #[arg(value_name = "NODE")]
    pub nodes: Vec<String>,
    /// Every machine that has joined in this group, or that is in this group in the inventory
    #[arg(long, value_name = "NAME")]
    pub group: Option<GroupName>,
    /// Every machine whose automatic removal is on hold because many machines went missing at once
    #[arg(long)]
    pub held: bool,
    #[command(flatten)]
    pub config: ConfigSource,
    /// A reason to record in the audit log
    #[arg(long, value_name = "TEXT", value_parser = note)]
    pub note: Option<String>,
}

#[derive(Subcommand)]
pub enum Ledger {
    /// Create an empty ledger, with no registrations. An existing ledger is left unchanged
    #[command(after_help = example("ledger create --config nodeproof.yaml"))]
    Create(ConfigFile),
    /// Move the whole embedded ledger into the cluster. Stop the verifier first
    #[command(after_help = example("ledger migrate --config nodeproof.yaml"))]
    Migrate(ConfigFile),
    /// Write the whole ledger to a new file, even while `serve` is running
    #[command(after_help = example("ledger backup --out ledger-backup.db --config nodeproof.yaml"))]
    Backup {
        #[command(flatten)]
        config: ConfigFile,
        /// The file to create
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Restore a lost, damaged or outdated ledger from the audit log and an optional backup
    #[command(after_help = example("ledger restore --from ledger-backup.db --config nodeproof.yaml"))]
    Restore(Restore),
}

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    pub config: ConfigFile,
    /// A backup to start from [default: none, so the whole audit log is needed]
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// Another replica's audit log, in addition to the config's: a directory or s3://BUCKET/PATH
    #[arg(long = "log", value_name = "PATH")]
    pub logs: Vec<PathBuf>,
    /// That replica's audit.pub, if neither the backup nor the ledger has its key
    #[arg(long = "key", value_name = "FILE")]
    pub keys: Vec<PathBuf>,
    /// Continue even if the audit log lacks records that the backup does not cover
    #[arg(long)]
    pub incomplete: bool,
}

fn endpoint(
    default_port: u16,
) -> impl Fn(&str) -> Result<SocketAddr, nodeproof_protocol::Invalid> + Clone {
    move |text| parse_endpoint(text.trim(), default_port)
}

fn at_most_a_week(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| time.as_secs() <= 7 * 86_400);
    time.ok_or("write a time with its unit, from 0 to 7d")
}

fn note(text: &str) -> Result<String, &'static str> {
    (text.chars().count() <= 1000).then(|| text.into()).ok_or("use at most 1000 characters")
}

#[derive(Args)]
pub struct Approve {
    /// The endorsement key, as `nodes pending` shows it. Compare it with `nodeproof-agent tpm` on the machine
    #[arg(value_name = "sha256:HEX")]
    pub key: Fingerprint,
    /// The machine's group [default: the only inventory group]
    #[arg(long, value_name = "NAME")]
    pub group: Option<nodeproof_protocol::GroupName>,
    /// The machine's address [default: the one that it asked from]
    #[arg(long, value_name = "IP")]
    pub address: Option<std::net::IpAddr>,
    /// The subnet of its leases, in place of an address
    #[arg(long, value_name = "CIDR", conflicts_with = "address")]
    pub subnet: Option<ipnet::IpNet>,
    /// The name that the machine must have given. It is needed if the key was offered under several
    #[arg(long)]
    pub name: Option<nodeproof_protocol::NodeName>,
    #[command(flatten)]
    pub config: ConfigSource,
}
