//! Names that several modules share.

/// The user in a verifier's kubeconfig belongs to this group.
pub const VERIFIER_GROUP: &str = "nodeproof:verifiers";
pub(crate) const NAME: &str = "nodeproof";
pub(crate) const LEASE_NAMESPACE: &str = "kube-system";
pub(crate) const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub(crate) const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";
