//! Amazon EC2. `docs/aws.md` says what each kind of evidence proves.

#[cfg(feature = "lookup")]
mod arn;
#[cfg(feature = "lookup")]
mod document;
#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "lookup")]
mod instance;
#[cfg(feature = "lookup")]
mod lanes;
#[cfg(feature = "lookup")]
mod lookup;
mod request;
#[cfg(feature = "lookup")]
mod s3;
#[cfg(feature = "lookup")]
mod stock;
#[cfg(feature = "lookup")]
pub(crate) mod sts;

#[cfg(feature = "lookup")]
pub use self::{
    arn::{Arn, Partition},
    document::RegionKeys,
    instance::{Ec2Instance, Interface, fact},
    lookup::{Access, Aws, Ec2, Ec2Page, Scope},
    s3::{Object, ObjectLock, Retention, S3, Version},
    stock::StsSignature,
    sts::StsEndpoint,
};

/// The fields of the instance identity document that make a claim.
#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase")]
struct IdentityDocument {
    account_id: nodeproof_protocol::AwsAccount,
    region: nodeproof_protocol::AwsRegion,
    instance_id: nodeproof_protocol::AwsInstanceId,
}

impl From<IdentityDocument> for nodeproof_protocol::Claim {
    fn from(IdentityDocument { account_id, region, instance_id }: IdentityDocument) -> Self {
        Self::Aws { account: account_id, region, instance_id }
    }
}
