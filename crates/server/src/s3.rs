//! The S3 client, for kOps's state store and for the audit log's archive.

use nodeproof_providers::aws::S3;
use nodeproof_system::Error;

/// Settings that the config omits come from the environment: first from the variables that kOps
/// gives kops-controller, then from the standard AWS variables.
pub async fn connect(endpoint: Option<String>, region: Option<String>) -> Result<S3, Error> {
    let first = |names: &[&str]| {
        names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    };
    let region = region.or(first(&["S3_REGION", "AWS_REGION"])).unwrap_or("us-east-1".into());
    let with_scheme =
        |host: String| if host.contains("://") { host } else { format!("https://{host}") };
    let endpoint = endpoint
        .or(first(&["S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]).map(with_scheme));
    let keys = S3::keys_in_environment("S3").or(S3::keys_in_environment("AWS"));
    #[cfg(feature = "aws")]
    let keys = match keys {
        None => nodeproof_aws::credentials(&region).await,
        given => given,
    };
    let missing = "for S3, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or use a build with `--features aws`";
    S3::new(endpoint, region, keys.ok_or_else(|| Error::Usage(missing.into()))?)
        .map_err(Error::Usage)
}
