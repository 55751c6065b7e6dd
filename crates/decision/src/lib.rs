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

mod check;
mod cluster;
mod csr;
mod denial;
mod instance;
mod join;
pub mod kops;
mod policy;
mod record;
mod refusal;
pub mod replay;
mod taint;
mod target;
mod window;

pub use check::{Check, Observer};
pub use cluster::deny_list::{DenyList, Exclusion, Order};
pub use cluster::requests::{NodeChange, Requester};
pub use cluster::signing::{
    Approval, Entitled, Judged, SHORTEST_LIFETIME, SigningRequest, Verdict,
};
pub use denial::Denial;
pub use instance::{Attestation, Instance, Presence, State, Voucher};
pub use join::admitted::Admitted;
pub use join::answered::{Answered, Circumstances};
pub use join::claimed::Claimed;
pub use join::located::Located;
pub use join::tpm::{TpmCircumstances, Vouched};
pub use policy::exemptions::{NamePattern, Rollout, Unadopted};
pub use policy::labels::LabelRules;
pub use policy::tpm::{TpmNeed, TpmRules};
pub use policy::{Condition, Family, Group, Membership, Policy};
pub use record::absence::{Absences, Gone};
pub use record::admin_action::{Action, Command};
pub use record::departure::{Departure, Sighting, departures};
pub use record::identifiers::Identifiers;
pub use record::kops::StockPin;
pub use record::prior::{Prior, PriorTpm};
pub use record::tpm::{TpmPin, Trust};
pub use record::{
    Certificate, Holder, Pin, Profile, Record, Removal, RemovalCause, Renewal, Revocation, Tainted,
    Token, Usage, history,
};
pub use refusal::{Refusal, TpmFault};
pub use taint::{Effect, Taint};
pub use target::{CallbackTarget, Diversion, Loopback, check_dialable};
pub use window::Outage;
