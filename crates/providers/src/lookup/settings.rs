//! One entry of the config's `clouds`, for its cloud's module to read.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use nodeproof_evidence::metadata::Metadata;
use nodeproof_protocol::parse_endpoint;
use rustls_pki_types::CertificateDer;
use url::Url;

#[derive(Default)]
pub struct Settings {
    /// Each key has one value or more, and none is empty.
    pub values: BTreeMap<String, Vec<String>>,
    /// Relative paths start from this directory.
    pub directory: PathBuf,
    /// The files are on another host. The account is then only described, and never called.
    pub lacks_files: bool,
    /// These are the values that the entry's groups match on, by fact. Some facts cost an extra
    /// call, which is made only for these values.
    pub wanted: BTreeMap<String, Vec<String>>,
}

/// A config error. `text` gives the cause and the fix, and is reported at the line of `key`.
#[derive(Debug)]
pub struct Problem {
    pub key: &'static str,
    pub text: String,
}

/// A function that checks a value's format, and a description of that format for error messages.
pub(crate) type Form = (fn(&str) -> bool, &'static str);

impl Settings {
    /// Every cloud accepts these keys.
    pub const KEYS: [&str; 5] =
        ["provider", "endpoint", "ca_file", "insecure_http", "calls_per_minute"];

    pub(crate) fn optional(&self, key: &'static str) -> Result<Option<&str>, Problem> {
        match self.values.get(key).map(Vec::as_slice) {
            None => Ok(None),
            Some([value]) => Ok(Some(value)),
            Some(_) => Err(Problem { key, text: format!("{key} takes one value") }),
        }
    }

    /// Returns the only value of a required key, in lower case as in claims.
    pub(crate) fn one(&self, key: &'static str, form: Form) -> Result<String, Problem> {
        self.optional(key)?;
        Ok(self.several(key, form)?.remove(0))
    }

    /// Returns the values of a required key, in lower case. There is at least one.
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
        Ok(self.optional(key)?.map(|path| self.directory.join(path)))
    }

    /// Reads the certificates in the file that `key` names. The result is empty if the key is not
    /// set.
    pub(crate) fn certificates(
        &self,
        key: &'static str,
    ) -> Result<Vec<CertificateDer<'static>>, Problem> {
        let Some(path) = self.path(key)?.filter(|_| !self.lacks_files) else {
            return Ok(Vec::new());
        };
        let problem = |cause: String| Problem { key, text: format!("{}: {cause}", path.display()) };
        let file = std::fs::read(&path).map_err(|cause| problem(cause.to_string()))?;
        let read = nodeproof_protocol::pem::certificates(&file)
            .map_err(|cause| problem(cause.to_string()))?;
        Ok(read.into_iter().map(CertificateDer::from).collect())
    }

    /// Returns the URL that `key` gives, without a trailing slash.
    pub(crate) fn url(&self, key: &'static str) -> Result<Option<String>, Problem> {
        let allows_http = self.flag("insecure_http")?;
        let check = |text| check_url(text, allows_http).map_err(|text| Problem { key, text });
        self.optional(key)?.map(check).transpose()
    }

    pub(crate) fn url_or(&self, key: &'static str, default: &str) -> Result<String, Problem> {
        Ok(self.url(key)?.unwrap_or_else(|| default.into()))
    }

    /// Returns the metadata service of the verifier's own machine, which provides its credentials.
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
            cloud. Use https; or, for a test, set `insecure_http: true`"
                .into())
        }
        Some((url, "http" | "https")) => Ok(url.as_str().trim_end_matches('/').into()),
        _ => Err("write an endpoint as https://HOST[:PORT][/PATH]".into()),
    }
}

/// Accepts only the canonical spelling of a number, so that an instance has exactly one claim.
pub(crate) fn is_number(text: &str) -> bool {
    text.parse::<u64>().is_ok_and(|number| number.to_string() == text)
}

pub(crate) fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
}

/// Returns whether `text` is valid as a part of a claim, and therefore safe in a URL's path or
/// host.
pub(crate) fn is_name(text: &str) -> bool {
    nodeproof_protocol::CloudInstance::of(&["cloud", text]).is_some()
}
