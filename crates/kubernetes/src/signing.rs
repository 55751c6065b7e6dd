//! CertificateSigningRequests for the two kubelet signers. Approving one takes the audit log's
//! receipt for that decision.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{
    CertificateSigningRequest, CertificateSigningRequestSpec,
};
use kube::Api;
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::runtime::wait::await_condition;
use nodeproof_audit::{CsrApproval, JoinIntent, Receipt};
use nodeproof_decision::{Denial, Refusal, Requester, SigningRequest, Usage};
use nodeproof_protocol::Bytes;
use serde_json::json;

use crate::cluster::{call, chain, find};
use crate::names::{CLIENT_SIGNER, SERVING_SIGNER};
use crate::requester::requester;
use crate::{Cluster, Error, Requeue, WatchStatus, controller};

/// This label marks the requests that the verifier creates.
const OWN_LABEL: &str = "nodeproof.io/join";
const NOT_SIGNED: &str =
    "the request was approved, but not signed; give controller-manager --cluster-signing-key-file";
const SIGNER_TIMEOUT: Duration = Duration::from_secs(10);

/// Describes a CertificateSigningRequest, whether it came from a kubelet, a bootstrap token or
/// anyone else.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Csr {
    pub name: String,
    pub request: SigningRequest,
    pub stage: Stage,
    pub created_at: Timestamp,
    resource_version: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Stage {
    Pending,
    Approved,
    /// The request was signed, and this is the certificate in DER.
    Signed(Vec<u8>),
    /// The request was denied, or the signer failed.
    Closed(String),
}

impl Cluster {
    /// Calls `reconcile` for each request that the verifier did not make itself, and again whenever
    /// it changes. This never returns.
    pub async fn reconcile_requests<F>(&self, status: &WatchStatus, reconcile: impl Fn(Csr) -> F)
    where
        F: Future<Output = Result<(), Requeue>> + Send + 'static,
    {
        let reconcile = |object: Arc<CertificateSigningRequest>| {
            let has_label = object
                .metadata
                .labels
                .as_ref()
                .is_some_and(|labels| labels.contains_key(OWN_LABEL));
            let csr = read(Arc::unwrap_or_clone(object));
            let work = csr
                .filter(|csr| !(has_label && is_verifier(&csr.request.requester)))
                .map(&reconcile);
            async { OptionFuture::from(work).await.unwrap_or(Ok(())) }
        };
        controller::run("signing requests", self.requests(), status, reconcile).await;
    }

    pub async fn approve(&self, csr: &Csr, receipt: Receipt<CsrApproval<'_>>) -> Result<(), Error> {
        if *receipt.decision().approval.request() != csr.request {
            return Err(Error::Conflict);
        }
        self.decide(csr, "Approved", "NodeproofApproved", "approved by nodeproof").await
    }

    pub async fn deny(&self, csr: &Csr, denial: &Denial) -> Result<(), Error> {
        self.decide(csr, "Denied", "NodeproofDenied", &format!("{}: {denial}", denial.code())).await
    }

    /// Asks Kubernetes to sign a join's request, and returns the certificate in DER. Once the
    /// request is approved, anyone who may read CSRs can get the certificate, so the join must be
    /// recorded before this call.
    pub async fn sign(
        &self,
        receipt: &Receipt<JoinIntent<'_>>,
        usage: Usage,
        lifetime: Duration,
    ) -> Result<Vec<u8>, Refusal> {
        let admitted = receipt.decision().admitted;
        let object = CertificateSigningRequest {
            metadata: ObjectMeta {
                generate_name: Some("nodeproof-".into()),
                labels: Some([(OWN_LABEL.to_owned(), "true".to_owned())].into()),
                ..ObjectMeta::default()
            },
            spec: CertificateSigningRequestSpec {
                request: ByteString(to_pem(admitted.request(usage)?).into()),
                signer_name: if usage == Usage::Client { CLIENT_SIGNER } else { SERVING_SIGNER }
                    .into(),
                usages: Some(vec!["digital signature".into(), usage.purpose().into()]),
                expiration_seconds: lifetime.as_secs().try_into().ok(),
                ..CertificateSigningRequestSpec::default()
            },
            status: None,
        };
        let created = call(self.requests().create(&PostParams::default(), &object)).await?;
        let csr = read(created).ok_or(Error::Conflict)?;
        let signed = async {
            self.decide(&csr, "Approved", "NodeproofJoin", &format!("{} joined", admitted.claim()))
                .await?;
            let waited = tokio::time::timeout(SIGNER_TIMEOUT, self.wait_for_signer(&csr)).await;
            waited.map_err(|_| Error::Failed(NOT_SIGNED.into()))?
        };
        let signed = signed.await;
        // The request is always deleted, so that an abandoned request is not signed later without
        // being recorded.
        let _ = find(self.requests().delete(&csr.name, &DeleteParams::default())).await;
        Ok(signed?)
    }

    /// Has Kubernetes sign a request for the verifier's own client certificate, which takes an
    /// administrator's permissions. Returns the certificate in PEM.
    pub async fn sign_for_verifier(&self, request: &[u8]) -> Result<Vec<u8>, Error> {
        let object = CertificateSigningRequest {
            metadata: ObjectMeta {
                generate_name: Some("nodeproof-".into()),
                ..ObjectMeta::default()
            },
            spec: CertificateSigningRequestSpec {
                request: ByteString(to_pem(request).into()),
                signer_name: "kubernetes.io/kube-apiserver-client".into(),
                usages: Some(vec!["digital signature".into(), Usage::Client.purpose().into()]),
                ..CertificateSigningRequestSpec::default()
            },
            status: None,
        };
        let ObjectMeta { name, uid, .. } =
            call(self.requests().create(&PostParams::default(), &object)).await?.metadata;
        let (name, approved) = (
            name.unwrap_or_default(),
            json!({ "type": "Approved", "status": "True", "reason": "NodeproofInstall" }),
        );
        let patch = Patch::Merge(
            json!({ "metadata": { "uid": uid }, "status": { "conditions": [approved] } }),
        );
        call(self.requests().patch_approval(&name, &PatchParams::default(), &patch)).await?;
        let certificate =
            |object: Option<&CertificateSigningRequest>| object?.status.clone()?.certificate;
        let signed = await_condition(self.requests(), &name, |object: Option<&_>| {
            certificate(object).is_some()
        });
        let signed =
            tokio::time::timeout(SIGNER_TIMEOUT * 6, signed).await.ok().and_then(Result::ok);
        let _ = find(self.requests().delete(&name, &DeleteParams::default())).await;
        Ok(certificate(signed.flatten().as_ref())
            .ok_or_else(|| Error::Failed(NOT_SIGNED.into()))?
            .0)
    }

    async fn wait_for_signer(&self, csr: &Csr) -> Result<Vec<u8>, Error> {
        let stage = |object: Option<&CertificateSigningRequest>| {
            Some(read(object?.clone()).filter(|now| now.request == csr.request)?.stage)
        };
        let is_settled =
            |object: Option<&_>| !matches!(stage(object), Some(Stage::Pending | Stage::Approved));
        let settled = await_condition(self.requests(), &csr.name, is_settled).await;
        match stage(settled.map_err(|error| Error::Failed(chain(&error)))?.as_ref()) {
            Some(Stage::Signed(der)) => Ok(der),
            Some(Stage::Closed(why)) => Err(Error::Failed(format!("the signer refused: {why}"))),
            _ => Err(Error::Conflict),
        }
    }

    /// Approves or denies the request, but only if it is still the version that was evaluated.
    async fn decide(
        &self,
        csr: &Csr,
        kind: &str,
        reason: &str,
        message: &str,
    ) -> Result<(), Error> {
        let patch = json!({
            "metadata": { "uid": csr.request.uid, "resourceVersion": csr.resource_version },
            "status": { "conditions": [{ "type": kind, "status": "True", "reason": reason, "message": message }] },
        });
        call(self.requests().patch_approval(
            &csr.name,
            &PatchParams::default(),
            &Patch::Merge(patch),
        ))
        .await
        .map(drop)
    }

    fn requests(&self) -> Api<CertificateSigningRequest> {
        Api::all(self.client.clone())
    }
}

fn is_verifier(Requester { user, groups, .. }: &Requester) -> bool {
    let is_account = user.starts_with("system:serviceaccount:") && user.ends_with(":nodeproof");
    is_account || groups.iter().any(|group| group == crate::names::VERIFIER_GROUP)
}

/// Returns `None` if the request is not for one of the kubelet signers.
fn read(
    CertificateSigningRequest { metadata, spec, status }: CertificateSigningRequest,
) -> Option<Csr> {
    let status = status.unwrap_or_default();
    let conditions = status.conditions.unwrap_or_default();
    let condition =
        |kind: &str| conditions.iter().find(|is| is.type_ == kind && is.status == "True");
    let certificate = status
        .certificate
        .and_then(|pem| nodeproof_protocol::pem::certificates(&pem.0).ok()?.into_iter().next());
    let stage =
        match (condition("Denied").or(condition("Failed")), condition("Approved"), certificate) {
            (Some(closed), ..) => Stage::Closed(closed.message.clone().unwrap_or_default()),
            (None, Some(_), Some(der)) => Stage::Signed(der),
            (None, Some(_), None) => Stage::Approved,
            (None, None, _) => Stage::Pending,
        };
    let request = signing_request(metadata.uid?, spec)?;
    let created_at = metadata.creation_timestamp?.0;
    Some(Csr {
        name: metadata.name?,
        request,
        stage,
        created_at,
        resource_version: metadata.resource_version?,
    })
}

pub(crate) fn signing_request(
    uid: String,
    spec: CertificateSigningRequestSpec,
) -> Option<SigningRequest> {
    let usage = match spec.signer_name.as_str() {
        CLIENT_SIGNER => Usage::Client,
        SERVING_SIGNER => Usage::Serving,
        _ => return None,
    };
    let (user, groups) = (spec.username.unwrap_or_default(), spec.groups.unwrap_or_default());
    Some(SigningRequest {
        uid,
        requester: requester(user, groups, &spec.extra.unwrap_or_default()),
        usage,
        // A request that cannot be parsed is treated as empty, and is therefore denied.
        der: only_request(&spec.request.0).unwrap_or_default(),
        purposes: spec.usages.unwrap_or_default(),
        lifetime: spec.expiration_seconds.and_then(|s| s.try_into().ok()).map(Duration::from_secs),
    })
}

/// Accepts exactly one PEM block with nothing around it. A lenient parser could pick a different
/// block than the signer does.
fn only_request(pem: &[u8]) -> Option<Vec<u8>> {
    let text = std::str::from_utf8(pem).ok()?.trim_ascii_end();
    let body = text.strip_prefix("-----BEGIN CERTIFICATE REQUEST-----")?;
    from_base64(body.strip_suffix("-----END CERTIFICATE REQUEST-----")?)
}

fn from_base64(lines: &str) -> Option<Vec<u8>> {
    Bytes::try_from(lines.replace(['\r', '\n'], "")).ok().map(|bytes| bytes.0)
}

fn to_pem(der: &[u8]) -> String {
    let body = String::from(Bytes(der.to_vec()));
    format!("-----BEGIN CERTIFICATE REQUEST-----\n{body}\n-----END CERTIFICATE REQUEST-----\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_one_block_and_nothing_else() {
        let (one, two) = (to_pem(b"one"), to_pem(b"two"));
        assert_eq!(only_request(one.replace('\n', "\r\n").as_bytes()).unwrap(), b"one");
        for text in
            [format!("{one}{two}"), format!("x{one}{two}"), one.replacen('\n', "\nA: b\n\n", 1)]
        {
            assert_eq!(only_request(text.as_bytes()), None, "{text}");
        }
    }
}
