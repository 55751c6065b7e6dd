//! What a node may ask of Kubernetes after it has joined.

pub(crate) mod deny_list;
pub(crate) mod requests;
pub(crate) mod signing;
pub(crate) mod status;
