//! Reads tokens from a file, the environment or an OAuth 2 endpoint.

use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use reqwest::{Client, RequestBuilder};
use serde::Deserialize;

use super::{Access, Problem, Settings};
use crate::CallError;

/// A secret string. It implements neither `Debug` nor `Display`, so that it is not logged by
/// accident.
#[derive(Clone, Deserialize)]
pub(crate) struct Secret(pub String);

/// A token that an operator made. It is read again every few seconds, so it can be replaced.
pub(crate) struct StaticToken {
    file: Option<PathBuf>,
    variables: &'static [&'static str],
    /// This header carries the token. With `None`, the token is sent as a bearer token.
    pub header: Option<&'static str>,
    /// This function reads the token from the config of the cloud's own command-line tool.
    pub fallback: fn() -> Option<String>,
}

impl StaticToken {
    pub fn new(settings: &Settings, variables: &'static [&'static str]) -> Result<Self, Problem> {
        Ok(Self { file: settings.path("token_file")?, variables, header: None, fallback: || None })
    }
}

#[async_trait]
impl Access for StaticToken {
    type Grant = Secret;

    async fn sign_in(&self, _: &Client) -> Result<(Secret, Duration), CallError> {
        let missing =
            || CallError::Failed(format!("no token: set token_file, or {}", self.variables[0]));
        let token = match &self.file {
            Some(file) => read_secret(file)?,
            None => self
                .variables
                .iter()
                .find_map(|name| variable(name))
                .or_else(self.fallback)
                .ok_or_else(missing)?,
        };
        Ok((Secret(token), Duration::from_secs(10)))
    }

    fn authorize(&self, Secret(token): &Secret, request: RequestBuilder) -> RequestBuilder {
        match self.header {
            Some(header) => request.header(header, token),
            None => request.bearer_auth(token),
        }
    }
}

pub(crate) fn form(request: RequestBuilder, fields: &[(&str, &str)]) -> RequestBuilder {
    let body = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
    request.header("content-type", "application/x-www-form-urlencoded").body(body)
}

pub(crate) fn read_secret(path: &Path) -> Result<String, CallError> {
    let failed = |cause: &str| CallError::Failed(format!("{}: {cause}", path.display()));
    let text = nodeproof_system::text::read(path).map_err(|cause| failed(&cause.to_string()))?;
    let text = text.trim();
    if text.is_empty() { Err(failed("the file is empty")) } else { Ok(text.into()) }
}

/// Reads an environment variable. An empty value counts as not set.
pub(crate) fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns the path of a file in the user's home directory, if the file exists.
pub(crate) fn home(path: &str) -> Option<PathBuf> {
    Some(Path::new(&variable("HOME")?).join(path)).filter(|path| path.exists())
}

pub(crate) fn time_until(expiry: jiff::Timestamp) -> Duration {
    expiry.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default()
}
