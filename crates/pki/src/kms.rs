//! A CA key in AWS KMS.

use nodeproof_protocol::AwsRegion;
use nodeproof_system::Error;
use url::Url;

use crate::key::{Device, Scheme};

pub struct Key {
    name: String,
    #[cfg(feature = "aws")]
    kms: nodeproof_aws::Kms,
}

#[cfg(feature = "aws")]
pub async fn open(key: &str, region: &AwsRegion, endpoint: Option<&Url>) -> Result<Key, Error> {
    Ok(Key { name: key.into(), kms: nodeproof_aws::Kms::new(key, region.as_str(), endpoint).await })
}

#[cfg(not(feature = "aws"))]
pub async fn open(_: &str, _: &AwsRegion, _: Option<&Url>) -> Result<Key, Error> {
    let problem = "the config has cluster_ca.aws_kms, but this build has no AWS support. Build \
                   nodeproof with `--features aws`";
    Err(Error::Usage(problem.into()))
}

impl Device for Key {
    fn name(&self) -> String {
        format!("the KMS key {:?}", self.name)
    }

    #[cfg(feature = "aws")]
    fn sign(&self, scheme: Scheme, message: &[u8]) -> Result<Vec<u8>, String> {
        let algorithm = match scheme {
            Scheme::P256 => "ECDSA_SHA_256",
            Scheme::P384 => "ECDSA_SHA_384",
            Scheme::Rsa => "RSASSA_PKCS1_V1_5_SHA_256",
        };
        tokio::runtime::Handle::current().block_on(self.kms.sign(algorithm, message))
    }

    #[cfg(not(feature = "aws"))]
    fn sign(&self, _: Scheme, _: &[u8]) -> Result<Vec<u8>, String> {
        Err("this build has no AWS support".into())
    }
}
