//! Settings for how an admitted node gets its credentials.

use std::time::Duration;

use nodeproof_decision::SHORTEST_LIFETIME;
use nodeproof_protocol::AwsRegion;
use nodeproof_system::Error;
use url::Url;

use crate::file::{self, File, Pkcs11, Serving};
use crate::yaml::{Source, Spanned};
use crate::{DAY, HOUR, MINUTE, SECOND, Validity, YEAR, aws};

pub struct Issuing {
    pub method: Method,
    /// When this is false, the kubelet requests its serving certificate with a CSR instead.
    pub join_gives_serving: bool,
    pub serving_lifetime: Duration,
    pub takes_ca_from_kubeconfig: bool,
}

pub enum Method {
    Direct(KeyLocation),
    Csr,
    Token { lifetime: Duration },
}

pub enum KeyLocation {
    File,
    Pkcs11(Pkcs11),
    AwsKms { key: String, region: AwsRegion, endpoint: Option<Url> },
}

impl Issuing {
    pub(super) fn new(source: &Source, file: &File, validity: Validity) -> Result<Self, Error> {
        let method = method(source, file)?;
        let certificates = &file.certificates;
        let by_agent = match &certificates.serving {
            None => file.kubernetes.is_none(),
            Some(at @ Spanned { value: Serving::Kubelet, .. }) if file.kubernetes.is_none() => {
                return Err(source.error(
                    at,
                    "nothing would approve the kubelet's request. Add a `kubernetes` section",
                ));
            }
            Some(at @ Spanned { value: Serving::Agent, .. })
                if matches!(method, Method::Token { .. }) =>
            {
                return Err(source.error(
                    at,
                    "with a token, the kubelet asks for both certificates. Remove this key",
                ));
            }
            Some(serving) => serving.value == Serving::Agent,
        };

        let least = if matches!(method, Method::Csr) { SHORTEST_LIFETIME } else { SECOND * 2 };
        if let Some(at) = certificates.lifetime.as_ref().filter(|_| validity.lifetime < least) {
            return Err(
                source.error(at, "with `issuer: csr`, Kubernetes takes no lifetime under 10m")
            );
        }
        // The defaults are long for two reasons. A kubelet that is reached by IP keeps serving the
        // certificate file that it started with. A kubelet that renews by itself may wait until a
        // tenth of the lifetime is left, and that tenth must outlast a verifier outage.
        let serving = source.duration(
            "certificates.serving_lifetime",
            &certificates.serving_lifetime,
            least..=YEAR,
        )?;
        Ok(Self {
            join_gives_serving: by_agent,
            serving_lifetime: serving.unwrap_or(if by_agent { DAY * 365 } else { DAY * 30 }),
            takes_ca_from_kubeconfig: !matches!(method, Method::Direct(_))
                && file.cluster_ca.cert.is_none(),
            method,
        })
    }
}

fn method(source: &Source, file: &File) -> Result<Method, Error> {
    let (certificates, ca) = (&file.certificates, &file.cluster_ca);
    let kind = certificates.issuer.as_ref().map_or(file::Issuer::Direct, |issuer| issuer.value);
    if let Some(unused) =
        certificates.token_lifetime.as_ref().filter(|_| kind != file::Issuer::Token)
    {
        return Err(source.error(unused, "token_lifetime needs `issuer: token`"));
    }
    let Some(issuer) = certificates.issuer.as_ref().filter(|_| kind != file::Issuer::Direct) else {
        return key_place(source, ca).map(Method::Direct);
    };
    if file.kubernetes.is_none() {
        return Err(source
            .error(issuer, "this issuer works through the cluster. Add a `kubernetes` section"));
    }
    if ca.key.is_some() || ca.pkcs11.is_some() || ca.aws_kms.is_some() {
        return Err(
            source.error(issuer, "this issuer needs no CA key. Remove the key from cluster_ca")
        );
    }
    let lifetime = source.duration(
        "certificates.token_lifetime",
        &certificates.token_lifetime,
        SECOND * 2..=HOUR,
    )?;
    Ok(if kind == file::Issuer::Csr {
        Method::Csr
    } else {
        Method::Token { lifetime: lifetime.unwrap_or(MINUTE * 10) }
    })
}

fn key_place(source: &Source, ca: &file::ClusterCa) -> Result<KeyLocation, Error> {
    let several = "cluster_ca takes one of key, pkcs11 and aws_kms";
    match (&ca.key, &ca.pkcs11, &ca.aws_kms) {
        (_, None, None) => Ok(KeyLocation::File),
        (None, Some(Spanned { value: typed, .. }), None) => Ok(KeyLocation::Pkcs11(Pkcs11 {
            // The path is never a bare file name, which the dynamic loader would look for on its
            // own search path.
            module: std::path::Path::new(".").join(source.resolve(&typed.module)),
            pin_file: source.resolve(&typed.pin_file),
            ..typed.clone()
        })),
        (None, None, Some(Spanned { value: kms, .. })) => {
            let parse = |text: &Spanned<String>| {
                aws::endpoint(&text.value, kms.insecure_http == Some(true))
                    .map_err(|problem| source.error(text, problem))
            };
            let endpoint = kms.endpoint.as_ref().map(parse).transpose()?;
            Ok(KeyLocation::AwsKms { key: kms.key.clone(), region: kms.region.clone(), endpoint })
        }
        (_, _, Some(at)) => Err(source.error(at, several)),
        (_, Some(at), _) => Err(source.error(at, several)),
    }
}
