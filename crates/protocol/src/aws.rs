//! The parts of an EC2 instance's ID.

use crate::text::{checked_string, is_lower_hex, is_word};

checked_string!(
    /// An AWS account ID.
    AwsAccount,
    "AWS account",
    "write all 12 digits",
    |text| (text.len() == 12 && text.bytes().all(|b| b.is_ascii_digit())).then(|| text.to_owned())
);

checked_string!(
    /// An AWS region. Only its shape is checked, so a new region needs no new release.
    AwsRegion,
    "AWS region",
    "write it like eu-west-1",
    |text| {
        let shaped = is_word(text, 4..=32, "-")
            && text.contains('-')
            && text.ends_with(|c: char| c.is_ascii_digit());
        (shaped && text == text.to_ascii_lowercase()).then(|| text.to_owned())
    }
);

checked_string!(
    /// An EC2 instance ID. It cannot contain a wildcard, which EC2's filters would expand.
    AwsInstanceId,
    "EC2 instance ID",
    "write i- and then 8 or 17 hex digits",
    |text| {
        let digits = text.strip_prefix("i-")?;
        (matches!(digits.len(), 8 | 17) && is_lower_hex(digits)).then(|| text.to_owned())
    }
);

pub(crate) fn aws_parts(text: &str) -> Option<(AwsAccount, AwsRegion, AwsInstanceId)> {
    let ["aws", account, region, id] = text.split('/').collect::<Vec<_>>()[..] else { return None };
    Some((account.parse().ok()?, region.parse().ok()?, id.parse().ok()?))
}
