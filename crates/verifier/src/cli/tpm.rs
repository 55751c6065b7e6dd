//! The `tpm` commands.

use std::path::PathBuf;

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
}

#[derive(Subcommand)]
pub enum Policy {
    /// Print a policy that allows what a known-good node had booted at its latest join
    #[command(after_help = example("tpm policy learn worker-1 --config nodeproof.yaml > boot.yaml"))]
    Learn {
        /// A node name or an instance ID
        #[arg(required_unless_present = "eventlog")]
        node: Option<String>,
        #[command(flatten)]
        config: ConfigSource,
        /// Learn from this event log instead of a join. No quote verifies the log
        #[arg(long, value_name = "FILE", conflicts_with = "node")]
        eventlog: Option<PathBuf>,
        /// Learn from the node's latest boot even if a policy refused it
        #[arg(long, conflicts_with = "eventlog")]
        refused: bool,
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
