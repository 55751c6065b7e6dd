//! Asks STS who signed a request that carries this join's binding.
//!
//! The URL, the body, the header names and the binding are all the verifier's own. A caller that
//! signed anything else gets `SignatureDoesNotMatch`.

use std::time::Duration;

use jiff::Timestamp;
use nodeproof_decision::{EvidenceKind, Refusal};
use nodeproof_evidence::aws::request;
use nodeproof_protocol::{AwsEvidence, AwsRegion, Binding, Fingerprint, StsTarget, printable};
use quick_xml::events::Event;
use reqwest::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::{Position, Url};

use super::{Arn, Scope};
use crate::error_chain;
use crate::kops::StsSignature;
use crate::verified::Verified;

const SIGNED_HEADERS: &str =
    "content-type;host;x-amz-date;x-amz-security-token;x-nodeproof-binding";
/// IAM allows no colon in a role's name, so nobody can create a role with this name.
const INSTANCE_ROLE: &str = "aws:ec2-instance";
/// A reply is about 500 bytes.
const MAX_REPLY_BYTES: usize = 16 * 1024;
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct StsEndpoint {
    pub url: Url,
    pub signing_region: AwsRegion,
}

impl StsEndpoint {
    pub fn target(&self) -> StsTarget {
        let host = self.url[Position::BeforeHost..Position::AfterPort].to_owned();
        StsTarget { host, signing_region: self.signing_region.clone() }
    }
}

pub struct Sts(reqwest::Client);

impl Sts {
    pub fn new() -> Result<Self, String> {
        let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        client.timeout(TIMEOUT).build().map(Self).map_err(|error| error_chain(&error))
    }

    pub async fn who_signed(
        &self,
        scope: &Scope,
        evidence: &AwsEvidence,
        binding: Binding,
        date: Timestamp,
    ) -> Result<Verified, Refusal> {
        let target = scope.sts.target();
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={}/{}/{}/sts/aws4_request, \
             SignedHeaders={SIGNED_HEADERS}, Signature={}",
            evidence.access_key_id,
            date.strftime("%Y%m%d"),
            target.signing_region,
            evidence.signature,
        );
        let mut request = self.0.post(scope.sts.url.clone()).body(request::BODY);
        for (name, value) in request::headers(&target, binding).into_iter().chain([
            ("x-amz-date", date.strftime("%Y%m%dT%H%M%SZ").to_string()),
            ("x-amz-security-token", evidence.session_token.clone()),
            ("authorization", authorization),
        ]) {
            request = request.header(name, value);
        }
        let (status, body) = send(request).await.map_err(unavailable)?;
        read_reply(scope, status, &body)
    }

    pub async fn who_signed_for_kops(
        &self,
        scope: &Scope,
        signature: &StsSignature,
        body: Fingerprint,
    ) -> Result<Verified, Refusal> {
        let (status, reply) =
            send(signature.request(&self.0, &scope.sts.url, body)).await.map_err(unavailable)?;
        read_reply(scope, status, &reply)
    }

    /// Checks that the endpoint is reachable and has a valid certificate. Any reply shows that.
    pub async fn reach(&self, endpoint: &StsEndpoint) -> Result<(), String> {
        send(self.0.post(endpoint.url.clone()).body(request::BODY)).await.map(drop)
    }
}

async fn send(request: reqwest::RequestBuilder) -> Result<(StatusCode, String), String> {
    // The URL is removed from the error, because a presigned URL contains a token.
    let cause = |error: reqwest::Error| error_chain(&error.without_url());
    let mut response = request.send().await.map_err(cause)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(cause)? {
        body.extend(chunk);
        if body.len() > MAX_REPLY_BYTES {
            return Err(format!("the reply is over {MAX_REPLY_BYTES} bytes"));
        }
    }
    Ok((response.status(), String::from_utf8_lossy(&body).into_owned()))
}

#[derive(Deserialize)]
struct Reply {
    #[serde(rename = "GetCallerIdentityResult")]
    caller: Caller,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Caller {
    arn: String,
    account: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorReply {
    error: Option<ErrorDetail>,
    /// moto puts the error one level down.
    errors: Option<Box<ErrorReply>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorDetail {
    code: String,
    #[serde(default)]
    message: String,
}

pub fn read_reply(scope: &Scope, status: StatusCode, body: &str) -> Result<Verified, Refusal> {
    if status != StatusCode::OK {
        return Err(read_error(status, body));
    }
    let Reply { caller } = parse_xml(body, "GetCallerIdentityResponse")
        .ok_or_else(|| unavailable("the reply is not a GetCallerIdentityResponse".into()))?;
    // STS answers 200 to any AWS customer, so the identity in the reply must be checked.
    attestation(scope, &caller).ok_or_else(|| {
        let (arn, account) = (printable(&caller.arn), &scope.account);
        Refusal::BadEvidence(format!(
            "signed by {arn}, which is not an instance in account {account}"
        ))
    })
}

fn attestation(scope: &Scope, caller: &Caller) -> Option<Verified> {
    let arn = Arn::parse(&caller.arn)?;
    let ours = arn.partition == scope.partition
        && matches!(arn.service, "sts" | "iam")
        && arn.account == scope.account.as_str()
        && caller.account == arn.account;
    let (role, session) = arn.resource.strip_prefix("assumed-role/")?.split_once('/')?;
    let instance = scope.instance(session)?;
    let evidence_kind = match role {
        INSTANCE_ROLE => EvidenceKind::Instance,
        role => EvidenceKind::Role(role.to_owned()),
    };
    ours.then_some(Verified { instance, evidence_kind })
}

/// Converts an STS error into a refusal. Only the error's code is passed on, because STS's message
/// can quote the request, including its token.
pub fn read_error(status: StatusCode, body: &str) -> Refusal {
    let reply = parse_xml::<ErrorReply>(body, "ErrorResponse");
    let Some(error) = reply.and_then(|reply| reply.error.or_else(|| reply.errors?.error)) else {
        return unavailable(format!("status {status}"));
    };
    let is_skew = ["Signature expired", "Signature not yet current"]
        .iter()
        .any(|start| error.message.starts_with(start));
    match error.code.as_str() {
        // The agent signs the verifier's date, while nodeup signs the date of its own clock.
        "SignatureDoesNotMatch" if is_skew => {
            unavailable("the verifier's or the kOps node's clock is wrong".into())
        }
        code @ "InvalidClientTokenId" => {
            Refusal::UnknownCredentials(format!("STS refused the signature: {code}"))
        }
        code @ ("SignatureDoesNotMatch" | "IncompleteSignature") => {
            Refusal::BadEvidence(format!("STS refused the signature: {code}"))
        }
        "Throttling" | "ThrottlingException" => {
            Refusal::RateLimited("STS throttled the verifier".into())
        }
        // Other errors are retryable, including `ExpiredToken`: the agent reads fresh credentials
        // for each attempt.
        code => unavailable(format!("status {status}, {}", printable(code))),
    }
}

/// Parses `xml` only if its root element is `root`. serde ignores the root's name, but the reply to
/// another action must never be accepted.
pub(super) fn parse_xml<T: DeserializeOwned>(xml: &str, root: &str) -> Option<T> {
    let mut reader = quick_xml::Reader::from_str(xml);
    loop {
        match reader.read_event().ok()? {
            Event::Decl(_) => {}
            Event::Text(text) if text.trim().is_empty() => {}
            Event::Start(start) if start.name().as_ref() == root => {
                return quick_xml::de::from_str(xml).ok();
            }
            _ => return None,
        }
    }
}

fn unavailable(cause: String) -> Refusal {
    Refusal::CloudUnavailable(format!("STS: {cause}"))
}

#[cfg(test)]
mod tests {
    use nodeproof_protocol::ReasonCode;

    use super::*;
    use crate::aws::lookup::tests::scope;
    use crate::recorded::Recorded;

    const INSTANCE: &str = "arn:aws:sts::123456789012:assumed-role/aws:ec2-instance/i-0000000a";

    fn reply(arn: &str) -> String {
        format!(
            "<?xml version=\"1.0\"?>\n<GetCallerIdentityResponse xmlns=\"https://sts.amazonaws.com/doc/2011-06-15/\">\
             <GetCallerIdentityResult><Arn>{arn}</Arn><UserId>x</UserId><Account>123456789012</Account>\
             </GetCallerIdentityResult></GetCallerIdentityResponse>"
        )
    }

    fn read(status: u16, body: &str) -> Result<Verified, Refusal> {
        read_reply(&scope(), StatusCode::from_u16(status).unwrap(), body)
    }

    #[test]
    fn an_instance_or_a_role_session_is_recognised() {
        for (arn, evidence_kind) in [
            (INSTANCE.to_owned(), EvidenceKind::Instance),
            (INSTANCE.replace(":sts:", ":iam:"), EvidenceKind::Instance),
            (INSTANCE.replace("aws:ec2-instance", "worker"), EvidenceKind::Role("worker".into())),
        ] {
            let instance = "aws/123456789012/eu-west-1/i-0000000a".parse().unwrap();
            assert_eq!(read(200, &reply(&arn)), Ok(Verified { instance, evidence_kind }));
        }
    }

    #[test]
    fn every_other_caller_is_refused() {
        let other_account = reply(INSTANCE).replace(">123456789012<", ">999999999999<");
        for body in [
            other_account.replace("123456789012", "999999999999"),
            other_account,
            reply(&INSTANCE.replace("arn:aws:", "arn:aws-cn:")),
            reply(&INSTANCE.replace(":sts:", ":s3:")),
            reply(&INSTANCE.replace("assumed-role", "user")),
            reply(&INSTANCE.replace("i-0000000a", "alice")),
            reply(&INSTANCE.replace("assumed-role/", "assumed-role/evil/")),
        ] {
            assert_eq!(read(200, &body).unwrap_err().code(), ReasonCode::EvidenceInvalid, "{body}");
        }
    }

    #[test]
    fn only_a_200_with_exactly_this_reply_is_an_identity() {
        let good = reply(INSTANCE);
        for (status, body) in [
            (302, good.clone()),
            (200, good.replace("GetCallerIdentityResponse", "AssumeRoleResponse")),
            (200, good.replace("<UserId>x</UserId>", &format!("<Arn>{INSTANCE}</Arn>"))),
            (200, format!("{{\"echo\":\"{good}\"}}")),
            (200, String::new()),
        ] {
            let refused = read(status, &body).unwrap_err();
            assert_eq!(refused.code(), ReasonCode::CloudUnavailable, "{body}");
        }
    }

    #[test]
    fn an_error_is_final_only_when_the_caller_is_at_fault_and_its_text_is_never_kept() {
        for (code, message, expected) in [
            ("SignatureDoesNotMatch", "token:SECRET", ReasonCode::EvidenceInvalid),
            ("InvalidClientTokenId", "SECRET", ReasonCode::EvidenceInvalid),
            ("SignatureDoesNotMatch", "Signature expired: SECRET", ReasonCode::CloudUnavailable),
            ("ExpiredToken", "SECRET", ReasonCode::CloudUnavailable),
            ("Throttling", "SECRET", ReasonCode::RateLimited),
        ] {
            let body = format!(
                "<ErrorResponse><Error><Code>{code}</Code><Message>{message}</Message></Error></ErrorResponse>"
            );
            let refused = read(403, &body).unwrap_err();
            assert_eq!(refused.code(), expected);
            assert!(!refused.to_string().contains("SECRET"));
        }
    }

    #[test]
    fn a_recorded_error_gives_its_code_and_not_its_message() {
        let Some(aws) = Recorded::of("aws") else { return };
        let body = String::from_utf8(aws.bytes("sts-error.xml")).unwrap();
        assert_eq!(
            read_error(StatusCode::BAD_REQUEST, &body),
            unavailable("status 400 Bad Request, InvalidIdentityToken".into())
        );
    }
}
