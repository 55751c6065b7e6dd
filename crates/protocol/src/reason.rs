//! Lists the reasons for refusing a join. The codes are stable. A caller that has not proved its
//! identity learns nothing beyond the code's advice.

macro_rules! reason_codes {
    ($($variant:ident $code:literal $status:literal $kind:ident $advice:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum ReasonCode { $($variant),* }

        impl ReasonCode {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $code),* }
            }

            pub fn http_status(self) -> u16 {
                match self { $(Self::$variant => $status),* }
            }

            /// Returns whether the same request may succeed later.
            pub fn is_retryable(self) -> bool {
                match self { $(Self::$variant => $kind),* }
            }

            /// Returns the cause and the fix, in words that reveal nothing about the cluster.
            pub fn advice(self) -> &'static str {
                match self { $(Self::$variant => $advice),* }
            }
        }
    };
}

const RETRY: bool = true;
const FINAL: bool = false;

reason_codes! {
    BadRequest "bad_request" 400 FINAL
        "The verifier could not use the request. Check that agent and verifier are compatible \
         releases.",
    RequestIncomplete "request_incomplete" 408 RETRY
        "The request did not arrive whole and in time. Check the path to the verifier for loss, \
         and its MTU.",
    WrongCluster "wrong_cluster" 403 FINAL
        "This verifier serves another cluster. Check --cluster and --server.",
    EvidenceInvalid "evidence_invalid" 403 FINAL
        "The evidence does not prove that this machine is the one it claims to be. The audit \
         record says what was wrong with it.",
    InstanceNotFound "instance_not_found" 403 RETRY
        "This machine was not found in the cloud or the inventory. A new instance appears within \
         seconds; otherwise add it to the inventory, or check --node-name and --provider.",
    InstanceNotRunning "instance_not_running" 403 RETRY
        "The cloud does not report this instance as running.",
    InstanceIncomplete "instance_incomplete" 403 RETRY
        "The cloud reports no usable name or primary address for this instance. That normally \
         resolves within seconds; if not, the audit record says what is missing.",
    NoGroup "no_group" 403 RETRY
        "No group in the verifier's config admits this machine. The audit record says which \
         condition failed.",
    WindowClosed "window_closed" 403 RETRY
        "This machine started, or was added to the inventory, too long ago for a first join. An \
         operator can let it in with `nodeproof nodes enroll`.",
    CallbackUnreachable "callback_unreachable" 403 RETRY
        "The verifier could not reach the agent at the address on record for the claimed machine. \
         Allow the callback port from the verifiers, and check that address. In an inventory it \
         must be fixed, as by a DHCP reservation.",
    CallbackMismatch "callback_mismatch" 403 RETRY
        "Something other than this agent answered at the address on record for the claimed \
         machine. Check that this is that machine, and that nothing else takes its callback port.",
    CallbackIntercepted "callback_intercepted" 403 RETRY
        "A Kubernetes Service claims this machine's address or the callback port, so no answer \
         from there can be trusted. The audit record names the Service; change or delete it.",
    AdoptionRequired "adoption_required" 409 RETRY
        "The cluster has a Node of this name that did not join through nodeproof. If it is this \
         machine, give the agent its kubelet's certificate and key (--kubelet-cert). If it is \
         left over, an operator must run `kubectl delete node`.",
    TpmRequired "tpm_required" 403 FINAL
        "This machine must attest with its TPM. Use the agent's TPM build, with --tpm.",
    TpmUntrusted "tpm_untrusted" 403 FINAL
        "The TPM did not prove that it is this machine's.",
    TpmPolicy "tpm_policy" 403 FINAL
        "What this machine booted does not meet its group's policy. Boot what is allowed, or have \
         an operator change the policy.",
    TpmTaken "tpm_taken" 409 RETRY
        "This TPM is registered to another instance. This machine can take it over once that \
         instance is gone, or an operator has run `nodeproof nodes forget` on it.",
    IdentityConflict "identity_conflict" 409 FINAL
        "This machine joined before with another identity key. If it was reinstalled, an operator \
         must forget the old key; `kubectl delete node` is not enough. If it has a registered TPM, \
         a reboot may be enough.",
    AddressTaken "address_taken" 409 RETRY
        "Another machine has this address. It is free once that one has moved, is stale or is removed. Otherwise fix the DHCP server.",
    NameTaken "name_taken" 409 RETRY
        "Another instance owns this node name. This machine can take the name over once the cloud \
         reports that the other instance is gone.",
    Revoked "revoked" 403 FINAL
        "An operator revoked this machine. Replace it, or have an operator run `nodeproof nodes \
         reinstate`.",
    Removed "removed" 403 RETRY
        "An operator removed this machine from the cluster. To let it join again, they can run \
         `nodeproof nodes enroll`.",
    RateLimited "rate_limited" 429 RETRY
        "The verifier or its cloud is too busy just now.",
    CloudUnavailable "cloud_unavailable" 503 RETRY
        "The verifier got no usable answer from the cloud. The audit record says why; if it lasts, \
         run `nodeproof check` on the verifier.",
    Unavailable "unavailable" 503 RETRY
        "The verifier cannot finish joins just now. If that lasts, read its log and /readyz.",
}

impl ReasonCode {
    /// Returns how many seconds to wait. Only a rate limit has a delay, because an immediate retry
    /// would make the overload worse.
    pub fn retry_after(self) -> Option<u8> {
        (self == Self::RateLimited).then_some(2)
    }
}

impl std::fmt::Display for ReasonCode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_not_retryable_is_final() {
        let last: Vec<_> =
            ReasonCode::ALL.iter().filter(|c| !c.is_retryable()).map(|c| c.as_str()).collect();
        let expected = [
            "bad_request",
            "wrong_cluster",
            "evidence_invalid",
            "tpm_required",
            "tpm_untrusted",
            "tpm_policy",
            "identity_conflict",
            "revoked",
        ];
        assert_eq!(last, expected);
    }

    #[test]
    fn only_a_rate_limit_names_a_pause() {
        let pauses = ReasonCode::ALL.iter().filter_map(|c| Some((c.as_str(), c.retry_after()?)));
        assert_eq!(Vec::from_iter(pauses), [("rate_limited", 2)]);
    }
}
