//! Signs with a CA key in AWS KMS. The only permission needed is `kms:Sign`.

use aws_sdk_kms::primitives::Blob;
use aws_sdk_kms::types::MessageType;

use crate::{at, base_config, failure};

pub struct Kms {
    client: aws_sdk_kms::Client,
    key: String,
}

impl Kms {
    /// `key` is an ID, an alias or an ARN.
    pub async fn new(key: &str, region: &str, endpoint: Option<&impl AsRef<str>>) -> Self {
        let client = aws_sdk_kms::Client::new(&at(&base_config(region).await, endpoint));
        Self { client, key: key.into() }
    }

    /// Signs `message` with `algorithm`, which is a KMS algorithm name. KMS hashes the message,
    /// which may have up to 4,096 bytes.
    pub async fn sign(&self, algorithm: &str, message: &[u8]) -> Result<Vec<u8>, String> {
        let call = self.client.sign().key_id(&self.key).signing_algorithm(algorithm.into());
        let reply = call.message_type(MessageType::Raw).message(Blob::new(message)).send().await;
        let reply = reply.map_err(|error| failure("kms:Sign", &error).to_string())?;
        Ok(reply.signature.ok_or("kms:Sign gave no signature")?.into_inner())
    }
}
