//! Who may join, and what a node may do afterwards. This crate does no I/O and reads no clock.
//!
//! A join passes through these stages, and the only way to build each is to pass its checks:
//!
//! | Stage | Made by | Shows that |
//! |---|---|---|
//! | [`Claimed`] | [`Claimed::check`] | the caller has its identity key, in this TLS session |
//! | [`Located`] | [`Claimed::locate`] | the evidence fits, and the machine runs and is in a group |
//! | [`Answered`] | [`Located::check_answer`] | the caller answers at the machine's primary address |
//! | [`Challenged`] | [`Answered::challenge_tpm`] | the keys of any TPM are fit for attesting |
//! | [`Requested`] | [`Challenged::check_requests`] | the caller has the keys to certify |
//! | [`Admitted`] | [`Requested::admit`] | any TPM attests, and the ledger agrees |
//!
//! [`replay`] puts a past join through the same checks, and ends in no stage. A kOps node passes
//! through the weaker stages of [`kops`] instead.
//!
//! The rest of the verifier asks this crate what to do, and performs the answer:
//!
//! | Question | Answered by |
//! |---|---|
//! | May a node make this request? | [`Policy::authorize`] |
//! | May a Node object be created or changed so? | [`Policy::check_node`] |
//! | What becomes of a kubelet's signing request? | [`Approver`], which alone leads to an [`Approval`] |
//! | Which labels, taints and cordon does a Node need? | [`NodePlan`], [`ClusterRules::cordon_action`] |
//! | Is a machine with a TPM still good? | [`continuous`] |
//! | Is a node name managed? | [`Owner::manages_name`] |
//! | May a name or a TPM be taken over? | [`Policy::rival`], [`AbsenceTracker`] |
//! | May a record or a lock be dropped? | [`gc`] |
//! | Who is denied while no verifier runs? | [`DenyList`] |

mod check;
mod cluster;
pub mod continuous;
mod csr;
mod denial;
pub mod gc;
mod instance;
mod join;
pub mod kops;
mod policy;
mod record;
mod refusal;
pub mod replay;
mod taint;
mod takeover;
mod target;
mod window;

pub use check::{Check, Observer};
pub use cluster::approver::{Approver, CsrAction, CsrFact, CsrFacts};
pub use cluster::deny_list::{AdminAction, DenyList, Exclusion};
pub use cluster::node::{ANNOTATION_PREFIX, CORDONED, Edits, NodeMetadata, REVIEWED, TaintEdits};
pub use cluster::node_plan::{CordonAction, NodeEdits, NodePlan, RecordEdit};
pub use cluster::replicas::newest_policy;
pub use cluster::requests::{NodeChange, Requester};
pub use cluster::rules::ClusterRules;
pub use cluster::signing::{
    Approval, Entitled, SHORTEST_LIFETIME, SigningContext, SigningRequest, Verdict,
};
pub use cluster::status::JoinCaPins;
pub use denial::Denial;
pub use instance::{Attestation, EvidenceKind, Instance, LookupResult, State};
pub use join::admitted::Admitted;
pub use join::answered::{Answered, Challenged};
pub use join::claimed::Claimed;
pub use join::context::{JoinContext, LeaseContext, TpmContext};
pub use join::located::Located;
pub use join::requested::{Admission, Requested};
pub use join::tpm::VerifiedQuote;
pub use policy::exemptions::{Exemptions, NamePattern, Unadopted};
pub use policy::labels::LabelRules;
pub use policy::tpm::{ContinuousRules, TpmNeed, TpmRules};
pub use policy::{Condition, Family, Group, Membership, Policy};
pub use record::absence::{Absence, AbsenceTracker, Gone, Suspected};
pub use record::admin_action::{Action, Command};
pub use record::departure::{Departure, Sighting, departures};
pub use record::health::{Consequence, Health, HealthState, RefusedBoot};
pub use record::identifiers::Identifiers;
pub use record::kops::KopsRegistration;
pub use record::ownership::Lock;
pub use record::prior::{Prior, PriorTpm};
pub use record::tpm::{TpmRegistration, Trust};
pub use record::{
    Certificate, Owner, Profile, Record, Registration, Removal, RemovalCause, Renewal, Revocation,
    Tainted, Token, Usage, history,
};
pub use refusal::{Refusal, TpmFault};
pub use taint::{Effect, Taint};
pub use takeover::Rival;
pub use target::{CallbackTarget, Loopback, PortConflict, check_dialable};
pub use window::Outage;
