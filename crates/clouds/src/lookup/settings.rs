//! One entry of the config's `clouds`, for its cloud's module to read.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use nodeproof_protocol::parse_endpoint;
use rustls_pki_types::CertificateDer;

use url::Url;

use crate::metadata::Metadata;

#[derive(Default)]
pub struct Settings {
    /// Each key has one value or more, and none is empty.
    pub values: BTreeMap<String, Vec<String>>,
    /// What paths are relative to.
    pub folder: PathBuf,
    /// The values that the entry's groups want of each fact. Some facts cost a call.
    pub wanted: BTreeMap<String, Vec<String>>,
}

/// The cause and the fix, for the line of `key`.
#[derive(Debug)]
pub struct Problem {
    pub key: &'static str,
    pub text: String,
}

/// Whether a value has the right form, and that form in words.
pub(crate) type Form = (fn(&str) -> bool, &'static str);

impl Settings {
    /// Those of every cloud.
    pub const KEYS: [&str; 5] =
        ["provider", "endpoint", "ca_file", "insecure_http", "calls_per_minute"];

    pub(crate) fn optional(&self, key: &'static str) -> Result<Option<&str>, Problem> {
        match self.values.get(key).map(Vec::as_slice) {
            None => Ok(None),
            Some([value]) => Ok(Some(value)),
            Some(_) => Err(Problem { key, text: format!("{key} takes one value") }),
        }
    }

    /// In lower case, as claims are.
    pub(crate) fn one(&self, key: &'static str, form: Form) -> Result<String, Problem> {
        self.optional(key)?;
        Ok(self.several(key, form)?.remove(0))
    }

    /// One at least, in lower case.
    pub(crate) fn several(
        &self,
        key: &'static str,
        (fits, form): Form,
    ) -> Result<Vec<String>, Problem> {
        let values = self.values.get(key).filter(|values| !values.is_empty());
        let values = values
            .ok_or_else(|| Problem { key, text: format!("{key} is missing. Give {form}") })?;
        let check = |value: &String| {
            let wrong = || Problem { key, text: format!("{key} is {value:?}. Give {form}") };
            Some(value.to_ascii_lowercase()).filter(|value| fits(value)).ok_or_else(wrong)
        };
        values.iter().map(check).collect()
    }

    pub(crate) fn path(&self, key: &'static str) -> Result<Option<PathBuf>, Problem> {
        Ok(self.optional(key)?.map(|path| self.folder.join(path)))
    }

    /// None if the key is left out.
    pub(crate) fn certificates(
        &self,
        key: &'static str,
    ) -> Result<Vec<CertificateDer<'static>>, Problem> {
        let Some(path) = self.path(key)? else { return Ok(Vec::new()) };
        let problem = |cause: String| Problem { key, text: format!("{}: {cause}", path.display()) };
        let file = std::fs::read(&path).map_err(|cause| problem(cause.to_string()))?;
        let read = nodeproof_protocol::pem::certificates(&file)
            .map_err(|cause| problem(cause.to_string()))?;
        Ok(read.into_iter().map(CertificateDer::from).collect())
    }

    /// With no slash at its end.
    pub(crate) fn url(&self, key: &'static str) -> Result<Option<String>, Problem> {
        let allows_http = self.flag("insecure_http")?;
        let check = |text| check_url(text, allows_http).map_err(|text| Problem { key, text });
        self.optional(key)?.map(check).transpose()
    }

    pub(crate) fn url_or(&self, key: &'static str, default: &str) -> Result<String, Problem> {
        Ok(self.url(key)?.unwrap_or_else(|| default.into()))
    }

    /// The verifier's own metadata service, for its credentials.
    pub(crate) fn metadata(&self, default: SocketAddr) -> Result<Metadata, Problem> {
        let key = "metadata_endpoint";
        let parse = |text| {
            parse_endpoint(text, 80).map_err(|cause| Problem { key, text: cause.to_string() })
        };
        Ok(Metadata(vec![self.optional(key)?.map_or(Ok(default), parse)?]))
    }

    pub(crate) fn flag(&self, key: &'static str) -> Result<bool, Problem> {
        let parsed = self.optional(key)?.map_or(Ok(false), str::parse);
        parsed.map_err(|_| Problem { key, text: format!("{key} takes true or false") })
    }
}

fn check_url(text: &str, allows_http: bool) -> Result<String, String> {
    let is_bare = |url: &Url| url.query().or(url.fragment()).or(url.password()).is_none();
    let url = Url::parse(text).ok().filter(|url| is_bare(url) && url.has_host());
    match url.as_ref().map(|url| (url, url.scheme())) {
        Some((_, "http")) if !allows_http => {
            Err("without TLS, anyone on the path can answer for the \
            cloud. Use https; or, for a test, say `insecure_http: true`"
                .into())
        }
        Some((url, "http" | "https")) => Ok(url.as_str().trim_end_matches('/').into()),
        _ => Err("write an endpoint as https://HOST[:PORT][/PATH]".into()),
    }
}

/// In its one spelling, so that an instance has one claim.
pub(crate) fn is_number(text: &str) -> bool {
    text.parse::<u64>().is_ok_and(|number| number.to_string() == text)
}

pub(crate) fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
}

/// What can stand in a claim, and so in a URL's path or host.
pub(crate) fn is_name(text: &str) -> bool {
    nodeproof_protocol::CloudInstance::of(&["cloud", text]).is_some()
}
