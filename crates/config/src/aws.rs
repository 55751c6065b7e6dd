//! Settings for reaching each AWS account and region that a group uses.

use nodeproof_protocol::{AwsAccount, AwsRegion};
use nodeproof_providers::aws::{Access, Arn, Partition, RegionKeys, Scope, StsEndpoint};
use nodeproof_system::Error;
use url::Url;

use crate::file::{AwsScope, File};
use crate::tpm::Files;
use crate::yaml::{Source, Spanned};

/// This is a quarter of the refill rate of EC2's rate limiter, which the whole account shares. Each
/// call serves up to 200 joins.
const EC2_CALLS_PER_SECOND: u32 = 5;

/// The low priority level and the burst each add a tenth to this rate. The total stays within STS's
/// quota of 600 calls per second for an account and region.
const STS_CALLS_PER_SECOND: u32 = 500;

pub fn scopes(source: &Source, file: &File, files: Files) -> Result<Vec<Scope>, Error> {
    let mut scopes: Vec<Scope> = Vec::new();
    let find = |scopes: &[Scope], account: &AwsAccount, region: &AwsRegion| {
        scopes.iter().position(|scope| (&scope.account, &scope.region) == (account, region))
    };
    for group in file.groups().iter().filter_map(|group| group.aws.as_ref()) {
        let index = find(&scopes, &group.account, &group.region).unwrap_or_else(|| {
            scopes.push(default_scope(&group.account, &group.region));
            scopes.len() - 1
        });
        scopes[index].needs_roles |= group.role.is_some();
    }

    // nodeup signs its request for the standard STS host, so the FIPS and dual-stack settings of
    // the verifier's SDK must not choose another.
    scopes.iter_mut().for_each(|scope| scope.access.has_sts_endpoint = file.kops.is_some());
    let mut adjusted = Vec::new();
    for typed in &file.aws {
        let (account, region) = (&typed.account.value, &typed.region);
        let error =
            |problem| source.error(&typed.account, format!("{account} in {region} {problem}"));
        // A NodeGroup may come later.
        if file.has_resources() && find(&scopes, account, region).is_none() {
            adjust(source, &mut default_scope(account, region), typed, files)?;
            continue;
        }
        let index = find(&scopes, account, region)
            .ok_or_else(|| error("is in no group. Check both values, or remove this entry"))?;
        if adjusted.contains(&index) {
            return Err(error("has two entries. Merge them"));
        }
        adjusted.push(index);
        adjust(source, &mut scopes[index], typed, files)?;
    }
    Ok(scopes)
}

fn default_scope(account: &AwsAccount, region: &AwsRegion) -> Scope {
    let Partition { name, domain } = Partition::of(region);
    let url = format!("https://sts.{region}.{domain}/").parse().expect("a region is a DNS label");
    Scope {
        account: account.clone(),
        region: region.clone(),
        partition: name.into(),
        sts: StsEndpoint { url, signing_region: region.clone() },
        document_keys: None,
        needs_roles: false,
        needs_endorsement_keys: false,
        ec2_calls_per_second: EC2_CALLS_PER_SECOND,
        sts_calls_per_second: STS_CALLS_PER_SECOND,
        access: Access::default(),
    }
}

fn adjust(source: &Source, scope: &mut Scope, typed: &AwsScope, files: Files) -> Result<(), Error> {
    let url = |text: &Option<Spanned<String>>| {
        let allow_http = typed.insecure_http == Some(true);
        let parse = |text: &Spanned<String>| {
            endpoint(&text.value, allow_http).map_err(|problem| source.error(text, problem))
        };
        text.as_ref().map(parse).transpose()
    };
    scope.access.ec2_endpoint = url(&typed.ec2_endpoint)?;
    scope.access.iam_endpoint = url(&typed.iam_endpoint)?;
    if let Some(url) = url(&typed.sts_endpoint)? {
        scope.sts.url = url;
        scope.access.has_sts_endpoint = true;
    }
    if let Some(region) = &typed.sts_signing_region {
        scope.sts.signing_region = region.clone();
    }
    if let Some(partition) = &typed.partition {
        scope.partition = partition.clone();
    }
    if let Some(role) = &typed.assume_role {
        let account = scope.account.as_str();
        if Arn::parse(&role.value).is_none_or(|arn| arn.account != account) {
            let problem = format!("assume_role must be the ARN of a role in account {account}");
            return Err(source.error(role, problem));
        }
        scope.access.assume_role = Some(role.value.clone());
    }
    if let Some(id) = &typed.external_id {
        if typed.assume_role.is_none() {
            return Err(source.error(id, "external_id has no effect without assume_role"));
        }
        scope.access.external_id = Some(id.value.clone());
    }
    if let Some(rate) = &typed.sts_calls_per_second {
        if !(1..=10_000).contains(&rate.value) {
            return Err(source.error(rate, "sts_calls_per_second must be 1 to 10000"));
        }
        scope.sts_calls_per_second = rate.value;
    }
    if let Some(rate) = &typed.ec2_calls_per_second {
        if !(1..=1000).contains(&rate.value) {
            return Err(source.error(rate, "ec2_calls_per_second must be 1 to 1000"));
        }
        scope.ec2_calls_per_second = rate.value;
    }
    if let Some(path) = typed.identity_certificate.as_ref().filter(|_| files != Files::Absent) {
        let keys = crate::certificates::read_certificates(&source.resolve(&path.value))
            .map_err(|error| error.to_string())
            .and_then(|ders| RegionKeys::from_certificates(ders.iter().map(AsRef::as_ref)));
        let region = &scope.region;
        scope.document_keys = Some(keys.map_err(|problem| {
            source.error(path, format!("the identity_certificate of {region}: {problem}"))
        })?);
    }
    Ok(())
}

/// Parses an endpoint URL. It may have no path, because the request signature covers the path and
/// the agent signs for `/`.
pub fn endpoint(text: &str, allow_http: bool) -> Result<Url, &'static str> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| url.as_str() == format!("{}/", url.origin().ascii_serialization()))
        .ok_or("write an endpoint as https://HOST or https://HOST:PORT")?;
    match url.scheme() {
        "https" => Ok(url),
        "http" if allow_http => Ok(url),
        _ => Err("without TLS, anyone on the path can answer for AWS. Use https; or, for a test, \
                  say `insecure_http: true`"),
    }
}
