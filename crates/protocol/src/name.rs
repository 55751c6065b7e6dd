//! Defines validated names. An invalid name is refused, never repaired, except that DNS names are
//! lower-cased as the kubelet does.

use crate::key::{Fingerprint, random};
use crate::text::{checked_string, is_lower_hex, is_word};

checked_string!(
    /// The name of a Kubernetes Node: a DNS name in lower case.
    NodeName,
    "node name",
    "use at most 253 letters, digits, '-' and '.', with a letter or digit at each end of each \
     dotted part",
    dns_name
);

checked_string!(
    /// A host name in lower case, with no wildcard.
    DnsName,
    "DNS name",
    "use at most 253 letters, digits, '-' and '.', with a letter or digit at each end of each \
     dotted part",
    dns_name
);

checked_string!(
    /// The name of a cluster. It is compared exactly, and never resolved.
    ClusterName,
    "cluster name",
    "use 1 to 253 letters, digits, '-', '_' and '.', starting with a letter or digit",
    |text| (is_word(text, 1..=253, "-_.") && starts_alphanumeric(text)).then(|| text.to_owned())
);

checked_string!(
    /// The name of a group in the verifier's config.
    GroupName,
    "group name",
    "use 1 to 63 letters, digits, '-', '_' and '.', starting with a letter or digit",
    |text| (is_word(text, 1..=63, "-_.") && starts_alphanumeric(text)).then(|| text.to_owned())
);

checked_string!(
    /// A Node's `spec.providerID`. It holds nothing that a shell or systemd would expand.
    ProviderId,
    "provider ID",
    "use 1 to 512 letters, digits and '-', '_', '.', ':', '/'",
    |text| is_word(text, 1..=512, "-_.:/").then(|| text.to_owned())
);

checked_string!(
    /// The version that an agent says it has.
    AgentVersion,
    "agent version",
    "use 1 to 64 letters, digits and '-', '+', '.'",
    |text| is_word(text, 1..=64, "-+.").then(|| text.to_owned())
);

checked_string!(
    /// The ID of one audit record: 24 hex digits.
    AuditId,
    "audit ID",
    "it has 24 lower-case hex digits",
    |text| (text.len() == 24 && is_lower_hex(text)).then(|| text.to_owned())
);

impl ClusterName {
    /// Returns the only name in a verifier's certificate. The name uses a hash because a cluster's
    /// name need not be a DNS name, and it is under `.invalid` so that nobody else can own it.
    pub fn verifier_name(&self) -> String {
        let hash = Fingerprint::of(self.0.as_bytes()).hex();
        format!("{}.verifier.nodeproof.invalid", &hash[..32])
    }
}

impl From<NodeName> for DnsName {
    fn from(name: NodeName) -> Self {
        Self(name.0)
    }
}

impl AuditId {
    pub fn fresh() -> Self {
        Self(hex::encode(random::<12>()))
    }
}

/// Applies Kubernetes' "DNS subdomain" rule, and returns the name in lower case.
fn dns_name(text: &str) -> Option<String> {
    let is_label = |label: &str| {
        is_word(label, 1..=253, "-") && starts_alphanumeric(label) && !label.ends_with('-')
    };
    (text.len() <= 253 && text.split('.').all(is_label)).then(|| text.to_ascii_lowercase())
}

/// A leading '-' would make the name a flag in the commands that we print.
fn starts_alphanumeric(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_node_name_is_lower_cased_and_otherwise_never_repaired() {
        assert_eq!("Worker-1.LAN".parse::<NodeName>().unwrap().as_str(), "worker-1.lan");
        let long = "a".repeat(254);
        // U+212A is the Kelvin sign, which Unicode lower-cases to 'k'.
        for bad in ["", " a", "a.", "-a", "a-", "a..b", "a_b", "*.a", "a:b", "\u{212a}", &long] {
            assert!(bad.parse::<NodeName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn each_cluster_has_its_own_verifier_name() {
        let name = |cluster: &str| cluster.parse::<ClusterName>().unwrap().verifier_name();
        assert_eq!(name("abc"), "ba7816bf8f01cfea414140de5dae2223.verifier.nodeproof.invalid");
        assert_ne!(name("prod.k8s.local"), name("Prod.k8s.local"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_accepted_name_needs_quoting(text in "[a-zA-Z0-9]{0,3}[ -~\n\u{e9}]{0,2}[a-z]{0,2}") {
            let accepted = text.parse::<NodeName>().is_ok()
                || text.parse::<ClusterName>().is_ok()
                || text.parse::<GroupName>().is_ok()
                || text.parse::<ProviderId>().is_ok();
            let is_special = |c| " \n\"'`$\\%;&|<>(){}*#\u{e9}".contains(c);
            prop_assert!(!accepted || !text.contains(is_special));
        }
    }
}
