//! Amazon EC2. `docs/aws.md` says what each kind of evidence proves.

mod arn;
mod document;

mod fair_queue;
mod instance;
mod lookup;

mod s3;
pub(crate) mod sts;

pub use self::{
    arn::{Arn, Partition},
    document::RegionKeys,
    instance::{Ec2Instance, Interface, fact},
    lookup::{Access, Ec2, Ec2Page, Scope},
    s3::{Object, ObjectLock, Retention, S3, Version},
    sts::StsEndpoint,
};
