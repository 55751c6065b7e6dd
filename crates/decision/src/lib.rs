//! Decides which machines may join. Every check is in this crate, which does no I/O and reads no
//! clock.
//!
//! A join passes through four stages, and the only way to build each is to pass its check:
//!
//! | Stage | Made by | Shows that |
//! |---|---|---|
//! | [`Claimed`] | [`Claimed::check`] | the caller holds its identity key, in this TLS session |
//! | [`Located`] | [`Claimed::locate`] | the evidence matches, and the machine runs and is in a group |
//! | [`Answered`] | [`Located::check_answer`] | the caller answers at the machine's primary address |
//! | [`Admitted`] | [`Answered::admit`] | the caller holds the keys to certify, any TPM is verified, and the ledger agrees |
//!
//! An issuer takes an [`Admitted`], so nothing is signed for a join that skipped a stage.
//!
//! [`replay`] runs a past join through the same checks, but builds no stage.
//!
//! A kOps node passes through the weaker stages of [`stock`] instead.
//!
//! After the join, a node's requests to Kubernetes are checked against the [`Holder`], which is the
//! machine that owns the node name in the ledger:
//!
//! | The node asks to | Checked by |
//! |---|---|
//! | make any request | [`Policy::authorize`] |
//! | create or change its Node | [`Policy::check_node`] |
//! | have a certificate signed | [`Policy::judge_signing`], which alone makes an [`Approval`] |
//!
//! API servers apply the [`DenyList`] by themselves, so a denied machine stays denied while no
//! verifier runs.

mod absence;
mod admitted;
mod adoption;
mod answered;
mod check;
mod claimed;
mod csr;
mod denial;
mod deny_list;
mod departure;
mod endorsement;
mod gate;
pub mod history;
mod instance;
mod labels;
mod located;
mod operator;
mod policy;
mod prior;
mod recognition;
mod record;
mod refusal;
pub mod replay;
mod signing;
mod status;
pub mod stock;
mod target;
mod tpm;
mod window;

pub use absence::{Absences, Gone};
pub use admitted::Admitted;
pub use answered::{Answered, Circumstances};
pub use check::{Check, Observer};
pub use claimed::Claimed;
pub use denial::Denial;
pub use deny_list::{DenyList, Exclusion, Order};
pub use departure::{Departure, Sighting, departures};
pub use gate::{NamePattern, NodeChange, Requester, Rollout, Unadopted};
pub use instance::{Attestation, Instance, Presence, State, Voucher};
pub use labels::{Effect, LabelRules, Taint};
pub use located::Located;
pub use operator::{Action, Command};
pub use policy::{Condition, Family, Group, Membership, Policy};
pub use prior::{Prior, PriorTpm};
pub use recognition::Identifiers;
pub use record::{
    Certificate, Holder, Pin, Profile, Record, Removal, RemovalCause, Renewal, Revocation, Tainted,
    Token, Usage,
};
pub use refusal::{Refusal, TpmFault};
pub use signing::{Approval, Entitled, Judged, SHORTEST_LIFETIME, SigningRequest, Verdict};
pub use target::{CallbackTarget, Diversion, Loopback, check_dialable};
pub use tpm::{TpmCircumstances, TpmNeed, TpmPin, TpmRules, Trust, Vouched};
pub use window::Outage;
