//! The `tpm` commands.

use std::path::PathBuf;

use clap::ArgGroup;
use clap::{Args, Subcommand};

use super::{ConfigSource, example};

#[derive(Subcommand)]
pub enum Tpm {
    /// Replay an event log, and list its events
    #[command(after_help = example("tpm eventlog /sys/kernel/security/tpm0/binary_bios_measurements"))]
    Eventlog { file: PathBuf },
    /// Verify a quote, and optionally an event log and a boot policy
    #[command(after_help = example("tpm verify --key ak.pub --message q.msg --signature q.sig --nonce 9009 --pcrs q.pcrs"))]
    Verify(Verify),
    /// Print an endorsement key's hash for the inventory or `nodes enroll`, and check its
    /// certificate
    #[command(after_help = example("tpm endorsement ek.der --roots manufacturers.pem"))]
    Endorsement {
        /// A certificate followed by any intermediates, or a key in a format that `tpm verify`
        /// accepts
        file: PathBuf,
        /// TPM manufacturers' certificates to trust
        #[arg(long, value_name = "FILE")]
        roots: Option<PathBuf>,
        /// Ignore the certificates' validity dates
        #[arg(long, requires = "roots")]
        allow_expired: bool,
    },
    /// Generate or test a boot policy
    #[command(subcommand, after_help = example("tpm policy learn worker-1 --config nodeproof.yaml"))]
    Policy(Policy),
    /// Generate an IMA policy, which says what machines may run
    #[command(subcommand, after_help = example("tpm ima learn --root /mnt/image"))]
    Ima(Ima),
}

#[derive(Args)]
pub struct Verify {
    /// The attestation key: PEM, DER or a TPM2B_PUBLIC
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    /// The TPMS_ATTEST, as from `tpm2_quote -m`
    #[arg(long, value_name = "FILE")]
    pub message: PathBuf,
    /// The TPMT_SIGNATURE, as from `tpm2_quote -s`
    #[arg(long, value_name = "FILE")]
    pub signature: PathBuf,
    /// The qualifying data that the quote must have [default: none]
    #[arg(long, value_name = "HEX")]
    pub nonce: Option<String>,
    /// The PCRs' values: from `tpm2_quote -o`, or JSON as from `tpm eventlog` [default: the log's]
    #[arg(long, value_name = "FILE", required_unless_present = "eventlog")]
    pub pcrs: Option<PathBuf>,
    /// An event log, which must replay to the quoted value of each PCR that it has events for
    #[arg(long, value_name = "FILE")]
    pub eventlog: Option<PathBuf>,
    /// A boot policy to check. The policy then decides which PCRs the event log must match
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// The tpm2-pcr-signature.json of a unified kernel image, for a policy with `signed_by`
    #[arg(long, value_name = "FILE", requires_all = ["policy", "eventlog"])]
    pub pcr_signature: Option<PathBuf>,
}

/// Selects machines that are known to be good.
#[derive(Args)]
pub struct Good {
    /// Node names or instance IDs
    #[arg(value_name = "NODE", group = "source")]
    pub nodes: Vec<String>,
    /// Learn from every machine of this group
    #[arg(long, value_name = "NAME", group = "source")]
    pub group: Option<String>,
    #[command(flatten)]
    pub config: ConfigSource,
    /// Learn from a machine even if a policy has refused it
    #[arg(long)]
    pub refused: bool,
}

#[derive(Subcommand)]
pub enum Ima {
    /// Print a policy that allows what good nodes have run, or the programs in an image
    #[command(after_help = example("tpm ima learn --root /mnt/image > ima.yaml"))]
    #[command(group(ArgGroup::new("source").required(true).multiple(true)))]
    Learn {
        #[command(flatten)]
        good: Good,
        /// Allow every program, library and kernel module under this directory
        #[arg(long, value_name = "DIR", group = "source")]
        root: Vec<PathBuf>,
        /// Allow what is in this copy of binary_runtime_measurements. No quote verifies it
        #[arg(long, value_name = "FILE", group = "source")]
        list: Vec<PathBuf>,
        /// Also keep all that this policy says
        #[arg(long, value_name = "FILE")]
        add_to: Option<PathBuf>,
    },
    /// Print a policy with the digests and keys of a Keylime runtime policy or allowlist
    #[command(after_help = example("tpm ima import runtime-policy.json > ima.yaml"))]
    Import { file: PathBuf },
}

#[derive(Subcommand)]
pub enum Policy {
    /// Print one policy that allows what good nodes had booted at their latest joins
    #[command(after_help = example("tpm policy learn worker-1 --config nodeproof.yaml > boot.yaml"))]
    #[command(group(ArgGroup::new("source").required(true).multiple(true)))]
    Learn {
        #[command(flatten)]
        good: Good,
        /// Learn from these event logs. No quote verifies them
        #[arg(long, num_args = 1.., value_name = "FILE", group = "source")]
        eventlog: Vec<PathBuf>,
        /// Allow any unified kernel image that this public key has signed, instead of listing images
        #[arg(long, value_name = "FILE")]
        signed_by: Vec<PathBuf>,
        /// Also require the exact values of these PCRs
        #[arg(long, value_name = "INDEX", value_delimiter = ',')]
        pcrs: Vec<u8>,
    },
    /// Show which nodes' latest joins a policy would refuse. Exits with 1 if any
    #[command(after_help = example("tpm policy try boot.yaml --config nodeproof.yaml"))]
    Try {
        file: PathBuf,
        #[command(flatten)]
        config: ConfigSource,
        /// Check only this group's nodes
        #[arg(long, value_name = "NAME")]
        group: Option<String>,
    },
}
