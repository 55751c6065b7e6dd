//! How a cloud instance is named, and the evidence of every cloud but AWS. The shape is the same for
//! all clouds, so that a new one changes no message.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::aws::aws_parts;
use crate::text::{checked_string, is_word};
use crate::{AwsAccount, AwsInstanceId, AwsRegion, Bytes};

checked_string!(
    /// An instance, written `CLOUD/ID` or `CLOUD/ACCOUNT/.../ID`, where the middle parts locate the
    /// instance. Each part is safe to use in a URL's path.
    CloudInstance,
    "instance",
    "write inventory/NAME, aws/ACCOUNT/REGION/INSTANCE-ID, or the form on its cloud's page, with \
     only letters, digits, '-', '_', '.' and ':' in each part",
    |text| {
        if aws_parts(text).is_some() {
            return Some(text.to_owned());
        }
        let text = text.to_ascii_lowercase();
        let parts: Vec<_> = text.splitn(8, '/').collect();
        // The name of an Azure resource group can have up to 90 characters.
        let is_part = |part: &&str| is_word(part, 1..=90, "-_.:") && !part.starts_with(['-', '.']);
        // These have a stricter form, and one machine must not have two claims.
        let has_own_claim = matches!(parts[0], "inventory" | "aws");
        ((2..8).contains(&parts.len()) && parts.iter().all(is_part) && !has_own_claim).then_some(text)
    }
);

impl CloudInstance {
    pub fn aws(account: &AwsAccount, region: &AwsRegion, id: &AwsInstanceId) -> Self {
        Self(format!("aws/{account}/{region}/{id}"))
    }

    /// Joins the parts. Returns `None` if one is invalid or contains a `/`, which would make it two
    /// parts.
    pub fn of(parts: &[&str]) -> Option<Self> {
        parts.join("/").parse().ok().filter(|_| !parts.iter().any(|part| part.contains('/')))
    }

    pub fn parts(&self) -> Vec<&str> {
        self.0.split('/').collect()
    }

    pub fn cloud(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }

    /// Returns the cloud, and the account if the claim has one. AWS has an API for each region, so
    /// its scope includes that too.
    pub fn scope(&self) -> &str {
        let slashes = if self.cloud() == "aws" { 2 } else { 1 };
        self.0.match_indices('/').nth(slashes).map_or(self.cloud(), |(end, _)| &self.0[..end])
    }

    pub fn id(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }
}

/// The metadata service's evidence, unmodified. Both fields are absent for a cloud that signs
/// nothing.
#[derive(Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct CloudEvidence {
    /// A JWT or a PKCS#7 that carries the binding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed: Option<Bytes>,
    /// The signed document, if the signature in `signed` is detached.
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
