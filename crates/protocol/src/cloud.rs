//! The claim and the evidence of every cloud but AWS. Their shape is the same for all, so that a
//! new cloud changes no message.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Bytes;
use crate::text::{checked_string, is_word};

checked_string!(
    /// `CLOUD/ID`, or `CLOUD/ACCOUNT/.../ID` with whatever locates the instance in between. Each part
    /// is safe in a URL's path.
    CloudInstance,
    "instance",
    "write inventory/NAME, aws/ACCOUNT/REGION/INSTANCE-ID, or the form on its cloud's page, with \
     only letters, digits, '-', '_', '.' and ':' in each part",
    |text| {
        let text = text.to_ascii_lowercase();
        let parts: Vec<_> = text.splitn(8, '/').collect();
        // 90 is the longest name of an Azure resource group.
        let is_part = |part: &&str| is_word(part, 1..=90, "-_.:") && !part.starts_with(['-', '.']);
        // Or one machine would have two claims.
        let has_own_claim = matches!(parts[0], "inventory" | "aws");
        ((2..8).contains(&parts.len()) && parts.iter().all(is_part) && !has_own_claim).then_some(text)
    }
);

impl CloudInstance {
    /// Unlike text that is joined and parsed, no part can stand for two.
    pub fn of(parts: &[&str]) -> Option<Self> {
        parts.join("/").parse().ok().filter(|_| !parts.iter().any(|part| part.contains('/')))
    }

    pub fn parts(&self) -> Vec<&str> {
        self.0.split('/').collect()
    }

    pub fn cloud(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    /// The cloud, and the account if the claim has one.
    pub fn scope(&self) -> &str {
        self.0.match_indices('/').nth(1).map_or(self.cloud(), |(end, _)| &self.0[..end])
    }

    pub fn id(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }
}

/// What the metadata service gave, as it came. A cloud that signs nothing gives neither part.
#[derive(Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct CloudEvidence {
    /// A JWT or a PKCS#7 that carries the binding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed: Option<Bytes>,
    /// What a detached signature is of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub document: Option<Bytes>,
}

impl fmt::Debug for CloudEvidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CloudEvidence").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scope_is_the_cloud_and_any_account() {
        for (text, scope, id) in [
            ("hetzner/7", "hetzner", "7"),
            ("openstack/p/7", "openstack/p", "7"),
            ("Azure/S/My.Group/vm/7", "azure/s", "7"),
        ] {
            let instance: CloudInstance = text.parse().unwrap();
            assert_eq!((instance.scope(), instance.id()), (scope, id));
        }
    }

    #[test]
    fn no_part_can_leave_its_place_in_a_url_or_pose_as_another_provider() {
        for bad in [
            "gce",
            "gce/",
            "gce/../7",
            "gce/p?x/7",
            "gce/p%2f/7",
            "gce/p#/7",
            "aws/7",
            "Inventory/w",
            "a/b/c/d/e/f/g/h",
        ] {
            assert!(bad.parse::<CloudInstance>().is_err(), "{bad}");
        }
        assert_eq!(CloudInstance::of(&["hetzner", "1/2"]), None);
        assert_eq!(
            CloudInstance::of(&["hetzner", "1", "2"]).unwrap().parts(),
            ["hetzner", "1", "2"]
        );
    }

    #[test]
    fn evidence_is_never_printed() {
        let evidence = CloudEvidence { signed: Some(Bytes(b"token".into())), document: None };
        assert_eq!(format!("{evidence:?}"), "CloudEvidence { .. }");
    }
}
