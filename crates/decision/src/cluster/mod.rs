//! What a node may ask of Kubernetes after it has joined.

mod agentless;
pub(crate) mod approver;
pub(crate) mod deny_list;
pub(crate) mod node;
pub(crate) mod node_plan;
mod readiness;
pub(crate) mod replicas;
pub(crate) mod requests;
pub(crate) mod rules;
pub(crate) mod signing;
pub(crate) mod status;
