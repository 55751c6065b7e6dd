//! Amazon resource names, and the partition that a region is in.

use nodeproof_protocol::AwsRegion;

/// An ARN of the form `arn:PARTITION:SERVICE::ACCOUNT:RESOURCE`. IAM and STS leave the region
/// empty.
#[derive(Debug, PartialEq, Eq)]
pub struct Arn<'a> {
    pub partition: &'a str,
    pub service: &'a str,
    pub account: &'a str,
    /// The resource may contain colons, as the name of the instance identity role does.
    pub resource: &'a str,
}

impl<'a> Arn<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        match text.splitn(6, ':').collect::<Vec<_>>()[..] {
            ["arn", partition, service, "", account, resource] => {
                Some(Self { partition, service, account, resource })
            }
            _ => None,
        }
    }

    /// Returns `NAME` from a resource `KIND/PATH/NAME`. Names are unique in an account whatever
    /// their path, and STS leaves the path out.
    pub fn name_of(&self, kind: &str) -> Option<&'a str> {
        self.resource.strip_prefix(kind)?.strip_prefix('/')?.rsplit('/').next()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Partition {
    pub name: &'static str,
    pub domain: &'static str,
}

impl Partition {
    /// Returns the region's default partition. The config can override the partition and every
    /// endpoint.
    pub fn of(region: &AwsRegion) -> Self {
        const OTHERS: [(&str, &str, &str); 7] = [
            ("cn-", "aws-cn", "amazonaws.com.cn"),
            ("us-gov-", "aws-us-gov", "amazonaws.com"),
            ("eusc-", "aws-eusc", "amazonaws.eu"),
            ("us-iso-", "aws-iso", "c2s.ic.gov"),
            ("us-isob-", "aws-iso-b", "sc2s.sgov.gov"),
            ("eu-isoe-", "aws-iso-e", "cloud.adc-e.uk"),
            ("us-isof-", "aws-iso-f", "csp.hci.ic.gov"),
        ];
        let found = OTHERS.into_iter().find(|(prefix, ..)| region.as_str().starts_with(prefix));
        let (_, name, domain) = found.unwrap_or(("", "aws", "amazonaws.com"));
        Self { name, domain }
    }
}
