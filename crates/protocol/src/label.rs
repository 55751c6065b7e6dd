//! Validates labels by Kubernetes' own rules, so that a label from nodeproof can never make the API
//! server refuse a Node.

use std::collections::BTreeMap;

use crate::DnsName;
use crate::text::{checked_string, is_word};

pub type Labels = BTreeMap<LabelKey, LabelValue>;

checked_string!(
    /// The key of a label or a taint.
    LabelKey,
    "label key",
    "write NAME or DOMAIN/NAME, where NAME is 1 to 63 letters, digits, '-', '_' and '.', with a \
     letter or digit at each end",
    |text| {
        let is_domain = |domain: &str| domain.parse::<DnsName>().is_ok_and(|d| d.as_str() == domain);
        let is_key = match text.split_once('/') {
            Some((domain, name)) => is_domain(domain) && is_name(name),
            None => is_name(text),
        };
        is_key.then(|| text.to_owned())
    }
);

checked_string!(
    /// The value of a label or a taint. It may be empty.
    LabelValue,
    "label value",
    "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end",
    |text| (text.is_empty() || is_name(text)).then(|| text.to_owned())
);

impl LabelKey {
    /// NodeRestriction keeps kubelets from setting labels in this domain and its subdomains.
    pub const TRUSTED_DOMAIN: &str = "node-restriction.kubernetes.io";

    pub fn trusted(name: &str) -> Result<Self, crate::Invalid> {
        format!("{}/{name}", Self::TRUSTED_DOMAIN).parse()
    }

    pub fn is_trusted(&self) -> bool {
        let domain = self.0.split_once('/').map_or("", |(domain, _)| domain);
        let above = domain.strip_suffix(Self::TRUSTED_DOMAIN);
        above.is_some_and(|above| above.is_empty() || above.ends_with('.'))
    }
}

fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    is_word(text, 1..=63, "-_.") && text.starts_with(is_plain) && text.ends_with(is_plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_values_follow_kubernetes() {
        for good in ["a", "A_b.c-d", "example.com/a", &"a".repeat(63)] {
            assert!(good.parse::<LabelKey>().is_ok(), "{good}");
        }
        for bad in ["", "-a", "a-", "a/", "/a", "a/b/c", "Example.com/a", "a b", &"a".repeat(64)] {
            assert!(bad.parse::<LabelKey>().is_err(), "{bad}");
        }
        assert!("".parse::<LabelValue>().is_ok());
        assert!("a/b".parse::<LabelValue>().is_err());
    }

    #[test]
    fn the_trusted_domain_includes_those_below_it() {
        let is_trusted = |key: &str| key.parse::<LabelKey>().unwrap().is_trusted();
        assert!(is_trusted("node-restriction.kubernetes.io/a"));
        assert!(is_trusted("team.node-restriction.kubernetes.io/a"));
        assert!(!is_trusted("xnode-restriction.kubernetes.io/a"));
        assert!(!is_trusted("node-restriction.kubernetes.io"));
    }
}
