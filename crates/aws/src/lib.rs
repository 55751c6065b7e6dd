//! Makes the verifier's calls to AWS, with the verifier's own credentials. This is the only crate
//! that uses the SDK, and it only converts types: every rule about instances is in
//! `nodeproof-clouds`.
#![cfg(feature = "sdk")]

mod kms;

use std::time::Duration;

use async_trait::async_trait;
use aws_config::retry::RetryConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::timeout::TimeoutConfig;
use aws_config::{Region, SdkConfig};
use aws_sdk_ec2::config::{SharedCredentialsProvider, SharedHttpClient};
use aws_sdk_ec2::error::ProvideErrorMetadata;
use aws_sdk_ec2::types::{EkPubKeyFormat, Filter, Instance, InstanceNetworkInterface};
use aws_sdk_sts::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::{Connector, tls};
use jiff::Timestamp;
use nodeproof_protocol::Bytes;
use nodeproof_providers::aws::{Access, Ec2, Ec2Instance, Ec2Page, Interface, Scope};
use nodeproof_providers::{CallError, error_chain};
use url::Url;

pub use self::kms::Kms;

pub struct Sdk {
    ec2: aws_sdk_ec2::Client,
    iam: aws_sdk_iam::Client,
    sts: aws_sdk_sts::Client,
}

impl Sdk {
    /// Creates the clients. Credentials come from the SDK's default chain when they are first
    /// needed. If the SDK is set to use FIPS or dual-stack endpoints and the config gives no STS
    /// endpoint, this also points `scope` at the matching STS endpoint.
    pub async fn new(scope: &mut Scope) -> Self {
        let mut base = base_config(scope.region.as_str()).await;
        if !scope.access.has_sts_endpoint
            && let Some(url) = special_sts_endpoint(&base, scope.region.as_str()).await
        {
            scope.sts.url = url;
        }
        let Access { ec2_endpoint, iam_endpoint, assume_role, external_id, .. } = &scope.access;
        let for_sts = |base: &SdkConfig| {
            let region = Region::new(scope.sts.signing_region.to_string());
            at(base, Some(&scope.sts.url)).into_builder().region(region).build()
        };
        if let Some(role) = assume_role {
            let assumed = AssumeRoleProvider::builder(role).session_name("nodeproof");
            let assumed = external_id.iter().fold(assumed, |assumed, id| assumed.external_id(id));
            let assumed = assumed.configure(&for_sts(&base)).build().await;
            base = base
                .into_builder()
                .credentials_provider(SharedCredentialsProvider::new(assumed))
                .build();
        }
        Self {
            ec2: aws_sdk_ec2::Client::new(&at(&base, ec2_endpoint.as_ref())),
            iam: aws_sdk_iam::Client::new(&at(&base, iam_endpoint.as_ref())),
            sts: aws_sdk_sts::Client::new(&for_sts(&base)),
        }
    }
}

/// Returns the SDK's default credentials provider chain.
pub async fn credentials(region: &str) -> Option<SharedCredentialsProvider> {
    base_config(region).await.credentials_provider()
}

async fn base_config(region: &str) -> SdkConfig {
    let for_credentials = aws_config::from_env()
        .region(Region::new(region.to_owned()))
        .http_client(http_client(proxy_for_tls_only()))
        // The coalescer limits the call rate and the agent retries. Retries in the SDK would exceed
        // that rate limit.
        .retry_config(RetryConfig::disabled())
        .timeout_config(TimeoutConfig::builder().operation_timeout(Duration::from_secs(8)).build())
        .load()
        .await;
    for_credentials.into_builder().http_client(http_client(ProxyConfig::from_env())).build()
}

/// Returns the proxy settings for fetching credentials. Instance and container credentials come
/// over plain HTTP, so a proxy would see them, or would answer with its own machine's credentials.
fn proxy_for_tls_only() -> ProxyConfig {
    let read = |name: &str| std::env::var(name).or_else(|_| std::env::var(name.to_lowercase()));
    // Like other programs, this treats a proxy address with no scheme as HTTP.
    let with_scheme = |url: String| if url.contains("://") { url } else { format!("http://{url}") };
    match read("HTTPS_PROXY")
        .or_else(|_| read("ALL_PROXY"))
        .map(with_scheme)
        .map(ProxyConfig::https)
    {
        Ok(Ok(proxy)) => proxy.no_proxy(read("NO_PROXY").unwrap_or_default()),
        _ => ProxyConfig::disabled(),
    }
}

async fn special_sts_endpoint(base: &SdkConfig, region: &str) -> Option<Url> {
    let (fips, dual_stack) = (base.use_fips() == Some(true), base.use_dual_stack() == Some(true));
    let wanted = Params::builder().region(region).use_fips(fips).use_dual_stack(dual_stack).build();
    let wanted = wanted.ok().filter(|_| fips || dual_stack)?;
    DefaultResolver::new().resolve_endpoint(&wanted).await.ok()?.url().parse().ok()
}

fn at(base: &SdkConfig, endpoint: Option<&impl AsRef<str>>) -> SdkConfig {
    match endpoint {
        // The SDK refuses the FIPS and dual-stack flags together with a custom URL.
        Some(url) => base
            .to_builder()
            .endpoint_url(url.as_ref())
            .use_fips(false)
            .use_dual_stack(false)
            .build(),
        None => base.clone(),
    }
}

fn http_client(proxy: ProxyConfig) -> SharedHttpClient {
    aws_smithy_http_client::Builder::new().build_with_connector_fn(move |settings, components| {
        let mut builder = Connector::builder().proxy_config(proxy.clone());
        builder.set_connector_settings(settings.cloned());
        builder.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        builder.tls_provider(tls::Provider::Rustls(CryptoMode::Ring)).build()
    })
}

#[async_trait]
impl Ec2 for Sdk {
    async fn describe(&self, ids: &[String], token: Option<String>) -> Result<Ec2Page, CallError> {
        // This uses a filter because, with a list of IDs, one unknown ID would fail the whole call.
        let filter = Filter::builder().name("instance-id").set_values(Some(ids.to_vec())).build();
        let call = self.ec2.describe_instances().filters(filter).max_results(1000);
        let reply = call.set_next_token(token).send().await;
        let reply = reply.map_err(|error| failure("ec2:DescribeInstances", &error))?;
        let instances = reply.reservations().iter().flat_map(|reservation| {
            reservation.instances().iter().map(|one| instance(one, reservation.owner_id()))
        });
        let next = reply.next_token().filter(|token| !token.is_empty()).map(String::from);
        Ok(Ec2Page { instances: instances.collect(), next })
    }

    async fn role_of(&self, profile: &str) -> Result<Option<String>, CallError> {
        match self.iam.get_instance_profile().instance_profile_name(profile).send().await {
            // A profile holds at most one role.
            Ok(reply) => Ok(reply
                .instance_profile()
                .and_then(|profile| profile.roles().first())
                .map(|role| role.role_name().to_owned())),
            Err(error) if error.code() == Some("NoSuchEntity") => Ok(None),
            Err(error) => Err(failure("iam:GetInstanceProfile", &error)),
        }
    }

    async fn endorsement_key(
        &self,
        id: &str,
        key_type: &str,
    ) -> Result<Option<Vec<u8>>, CallError> {
        let call = self.ec2.get_instance_tpm_ek_pub().instance_id(id).key_type(key_type.into());
        // No error is treated as "the instance has no TPM", because AWS documents no code for that.
        let reply = call.key_format(EkPubKeyFormat::Der).send().await;
        let reply = reply.map_err(|error| failure("ec2:GetInstanceTpmEkPub", &error))?;
        let decode = |text: &str| {
            Bytes::try_from(text.split_whitespace().collect::<String>()).map(|der| der.0)
        };
        let key = reply.key_value().filter(|text| !text.is_empty()).map(decode).transpose();
        key.map_err(|problem| CallError::Failed(format!("ec2:GetInstanceTpmEkPub: {problem}")))
    }

    async fn own_account(&self) -> Result<String, CallError> {
        let reply = self.sts.get_caller_identity().send().await;
        Ok(text(reply.map_err(|error| failure("sts:GetCallerIdentity", &error))?.account()))
    }
}

/// Keeps an error's code and not its message, which can quote the signed request.
fn failure(action: &str, error: &(impl ProvideErrorMetadata + std::error::Error)) -> CallError {
    match error.code() {
        Some(code @ ("RequestLimitExceeded" | "Throttling")) => {
            CallError::Throttled(format!("{action}: {code}"))
        }
        Some(code @ ("UnauthorizedOperation" | "AccessDenied" | "AccessDeniedException")) => {
            CallError::Failed(format!("{code}: allow {action} for the verifier"))
        }
        Some(code) => CallError::Failed(format!("{action}: {code}")),
        None => CallError::Failed(format!("{action}: {}", error_chain(error))),
    }
}

fn instance(found: &Instance, owner: Option<&str>) -> Ec2Instance {
    Ec2Instance {
        id: text(found.instance_id()),
        owner: text(owner),
        state: text(found.state().and_then(|state| state.name()).map(|name| name.as_str())),
        launch_time: found.launch_time().and_then(|time| Timestamp::from_second(time.secs()).ok()),
        zone: text(found.placement().and_then(|placement| placement.availability_zone())),
        instance_type: text(found.instance_type().map(|kind| kind.as_str())),
        vpc: text(found.vpc_id()),
        image: text(found.image_id()),
        profile_arn: text(found.iam_instance_profile().and_then(|profile| profile.arn())),
        private_dns_name: text(found.private_dns_name()),
        public_dns_name: text(found.public_dns_name()),
        public_address: found.public_ip_address().and_then(|address| address.parse().ok()),
        tags: found.tags().iter().map(|tag| (text(tag.key()), text(tag.value()))).collect(),
        interfaces: found.network_interfaces().iter().map(interface).collect(),
    }
}

fn interface(found: &InstanceNetworkInterface) -> Interface {
    let ipv6 = found.ipv6_addresses().iter().filter_map(|entry| {
        Some((entry.ipv6_address()?.parse().ok()?, entry.is_primary_ipv6() == Some(true)))
    });
    Interface {
        device_index: found.attachment().and_then(|attachment| attachment.device_index()),
        attached_at: found
            .attachment()
            .and_then(|attachment| Timestamp::from_second(attachment.attach_time()?.secs()).ok()),
        network_card_index: found
            .attachment()
            .and_then(|attachment| attachment.network_card_index()),
        primary_ipv4: found.private_ip_address().and_then(|address| address.parse().ok()),
        ipv6: ipv6.collect(),
    }
}

fn text(value: Option<&str>) -> String {
    value.unwrap_or_default().to_owned()
}
