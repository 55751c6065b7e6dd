//! Names that several modules share.

/// The user in a verifier's kubeconfig belongs to this group.
pub const VERIFIER_GROUP: &str = "nodeproof:verifiers";
pub const NAME: &str = "nodeproof";
/// Every object that nodeproof installs has this label, with [`NAME`] as its value.
pub const PART_OF: &str = "app.kubernetes.io/part-of";
/// The API group and version of the custom resources.
pub const API_VERSION: &str = "nodeproof.io/v1";
pub(crate) const LEASE_NAMESPACE: &str = "kube-system";
pub(crate) const NODE_LEASE_NAMESPACE: &str = "kube-node-lease";
pub(crate) const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub(crate) const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";
