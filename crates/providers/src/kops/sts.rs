//! The GetCallerIdentity request that nodeup signs. As with the agent's request, only the parts of
//! the signature come from the caller. The verifier supplies the host, the action, the header names
//! and the hash of the body.

use nodeproof_evidence::aws::request::BODY;
use nodeproof_protocol::{Bytes, Fingerprint};
use reqwest::{Client, RequestBuilder};
use url::Url;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const HASH_HEADER: &str = "x-kops-request-sha";

/// The parts of nodeup's signature. Each is validated, so that it cannot change the meaning of the
/// header or query that it goes into.
pub struct StsSignature {
    is_presigned: bool,
    credential: String,
    date: String,
    token: String,
    signature: String,
    expires: Option<String>,
}

impl StsSignature {
    /// Reads version 1 of nodeup's token, which has the headers of a POST.
    pub fn from_headers(header: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let authorization = header("Authorization")?;
        let part = |name| {
            authorization
                .split([' ', ','])
                .find_map(|part| part.strip_prefix(name))
                .map(String::from)
        };
        let (date, token) = (header("X-Amz-Date")?, header("X-Amz-Security-Token")?);
        Self {
            is_presigned: false,
            credential: part("Credential=")?,
            signature: part("Signature=")?,
            date,
            token,
            expires: None,
        }
        .checked()
    }

    /// Reads version 2 of nodeup's token, which has the URL of a presigned GET.
    pub fn from_url(url: &str) -> Option<Self> {
        let url = Url::parse(url).ok()?;
        let part = |name: &str| {
            url.query_pairs()
                .find(|(key, _)| key.strip_prefix("X-Amz-") == Some(name))
                .map(|(_, value)| value.into_owned())
        };
        let (credential, date, token, signature) =
            (part("Credential")?, part("Date")?, part("Security-Token")?, part("Signature")?);
        Self { is_presigned: true, credential, date, token, signature, expires: part("Expires") }
            .checked()
    }

    fn checked(self) -> Option<Self> {
        let is_plain = |text: &String| {
            !text.is_empty()
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "/+=-_".contains(c))
        };
        let are_plain = [&self.credential, &self.date, &self.token, &self.signature]
            .into_iter()
            .chain(&self.expires)
            .all(is_plain);
        are_plain.then_some(self)
    }

    pub(crate) fn request(&self, http: &Client, sts: &Url, body: Fingerprint) -> RequestBuilder {
        let Self { credential, date, token, signature, .. } = self;
        let hash = String::from(Bytes(body.as_bytes().into())).replace('=', "");
        if !self.is_presigned {
            let signed = format!(
                "content-length;content-type;host;x-amz-date;x-amz-security-token;{HASH_HEADER}"
            );
            return http.post(sts.clone())
                .header("authorization", format!("{ALGORITHM} Credential={credential}, SignedHeaders={signed}, Signature={signature}"))
                .header("content-type", "application/x-www-form-urlencoded; charset=utf-8")
                .header("x-amz-date", date)
                .header("x-amz-security-token", token)
                .header(HASH_HEADER, hash)
                .body(BODY);
        }
        let (mut url, signed) = (sts.clone(), format!("host;{HASH_HEADER}"));
        url.set_query(Some(BODY));
        url.query_pairs_mut()
            .extend_pairs([
                ("X-Amz-Algorithm", ALGORITHM),
                ("X-Amz-Credential", credential),
                ("X-Amz-Date", date),
            ])
            .extend_pairs(self.expires.iter().map(|seconds| ("X-Amz-Expires", seconds)))
            .extend_pairs([
                ("X-Amz-Security-Token", token),
                ("X-Amz-SignedHeaders", &signed),
                ("X-Amz-Signature", signature),
            ]);
        http.get(url).header(HASH_HEADER, hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(deprecated, reason = "the verifier installs this one")]
    fn a_caller_chooses_no_host_action_or_header() {
        let _ = rustls::crypto::ring::default_provider().install_default();
        let parts =
            "X-Amz-Credential=A%2Fb&X-Amz-Date=1&X-Amz-Security-Token=t%2B&X-Amz-Signature=ab";
        let signature = StsSignature::from_url(&format!(
            "https://evil.example/x?Action=Other&action=More&X-Amz-SignedHeaders=host&{parts}"
        ));
        let request = signature
            .unwrap()
            .request(&Client::new(), &"https://sts.invalid/".parse().unwrap(), Fingerprint::of(b""))
            .build()
            .unwrap();
        assert_eq!(
            request.url().as_str(),
            "https://sts.invalid/?Action=GetCallerIdentity&Version=2011-06-15&X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=A%2Fb\
             &X-Amz-Date=1&X-Amz-Security-Token=t%2B&X-Amz-SignedHeaders=host%3Bx-kops-request-sha&X-Amz-Signature=ab"
        );
        assert!(
            StsSignature::from_url(&format!("https://a/?{}", parts.replace("=ab", "=a%0Ab")))
                .is_none()
        );
        assert!(
            StsSignature::from_headers(|_| Some("Credential=a;b, Signature=c".into())).is_none()
        );
    }
}
