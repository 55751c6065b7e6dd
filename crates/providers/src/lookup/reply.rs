//! Reads a cloud's reply, with a limit on its size.

use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use nodeproof_protocol::printable;
use reqwest::header::HeaderMap;
use reqwest::{RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::{CallError, error_chain};

/// A page of 500 of GCE's instances is about 4 MiB.
const MAX_BYTES: usize = 32 << 20;
/// The clouds put an error's name and text in these fields. Alibaba's `Message` is left out,
/// because it repeats the signed request, including its token.
const ERROR_FIELDS: [&str; 7] =
    ["Code", "code", "type", "error", "reason", "message", "error_description"];

pub(crate) struct Reply {
    pub status: StatusCode,
    headers: HeaderMap,
    pub body: Vec<u8>,
    /// This is the request's URL without its query.
    url: String,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Result<Self, CallError> {
        let failed = |error: reqwest::Error| CallError::Failed(error_chain(&error));
        let mut response = request.send().await.map_err(failed)?;
        let url = response.url()[..url::Position::AfterPath].to_owned();
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            body.extend(chunk);
            if body.len() > MAX_BYTES {
                return Err(CallError::Failed(format!(
                    "the reply of {url} is over {MAX_BYTES} bytes"
                )));
            }
        }
        Ok(Self { status: response.status(), headers: response.headers().clone(), body, url })
    }

    #[cfg(test)]
    pub fn of(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let status = status.try_into().unwrap();
        Self { status, headers: HeaderMap::new(), body: body.into(), url: "u".into() }
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T, CallError> {
        if self.status == StatusCode::FORBIDDEN {
            return Err(CallError::Forbidden(self.failure()));
        }
        if !self.status.is_success() {
            return Err(CallError::Failed(self.failure()));
        }
        // serde's message is not used, because it quotes the value, which may be a secret.
        serde_json::from_slice(&self.body).map_err(|error| {
            let (url, line, column) = (&self.url, error.line(), error.column());
            CallError::Failed(format!(
                "the reply of {url} is not what this cloud sends (at {line}:{column})"
            ))
        })
    }

    /// Returns `None` for the cloud's own 404. A 404 page from a proxy is an error.
    pub fn json_if_found<T: DeserializeOwned>(&self) -> Result<Option<T>, CallError> {
        if self.status == StatusCode::NOT_FOUND && !self.error_strings().is_empty() {
            return Ok(None);
        }
        self.json().map(Some)
    }

    /// Checks that the reply shows `what`, a resource that the config names and that only its own
    /// account can see.
    pub fn shows(&self, what: &str) -> Result<(), CallError> {
        let missing = || {
            CallError::Failed(format!(
                "{what} is not at {}: it does not exist, or the credentials are for another account",
                self.url
            ))
        };
        self.json_if_found::<serde_json::Map<String, Value>>()?.map(drop).ok_or_else(missing)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn has_error(&self, is_it: impl Fn(&str) -> bool) -> bool {
        !self.status.is_success() && self.error_strings().iter().any(|word| is_it(word))
    }

    /// Reads the `Retry-After` header, which has either seconds or a date.
    pub fn retry_after(&self) -> Option<Duration> {
        let text = self.header("retry-after")?.trim();
        let as_date = || jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok();
        let until = |date: Timestamp| date.duration_since(Timestamp::now()).try_into().ok();
        text.parse().map(Duration::from_secs).ok().or_else(|| until(as_date()?))
    }

    pub fn failure(&self) -> String {
        let words = self.error_strings().join(": ");
        let hint = match self.status {
            StatusCode::UNAUTHORIZED => "; check the verifier's credentials",
            _ => "",
        };
        printable(&format!("{} answered {} ({words}){hint}", self.url, self.status))
    }

    fn error_strings(&self) -> Vec<String> {
        fn collect(key: &str, value: &Value, words: &mut Vec<String>) {
            match value {
                Value::String(word) if ERROR_FIELDS.contains(&key) && !words.contains(word) => {
                    words.push(word.clone())
                }
                Value::Array(items) => {
                    items.iter().take(3).for_each(|item| collect(key, item, words))
                }
                Value::Object(fields) => {
                    fields.iter().take(20).for_each(|(key, field)| collect(key, field, words))
                }
                _ => {}
            }
        }
        let mut words = Vec::new();
        collect("", &serde_json::from_slice(&self.body).unwrap_or_default(), &mut words);
        words
    }
}

/// A list of instances. An item that cannot be parsed is left out, so that it does not fail the
/// joins of other instances.
pub(crate) struct Items<T>(pub Vec<T>);

impl<T> Default for Items<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Items<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items = Vec::<Value>::deserialize(deserializer)?;
        let read: Vec<_> = items.iter().filter_map(|item| T::deserialize(item).ok()).collect();
        if read.is_empty() && items.len() > 1 {
            return Err(serde::de::Error::custom("no item can be read"));
        }
        Ok(Self(read))
    }
}

/// Returns the last segment of a URL or of a resource's path.
pub(crate) fn last_part(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// Parses a UTC time that may lack its time zone and its seconds.
pub(crate) fn parse_utc_time(text: &str) -> Option<Timestamp> {
    let civil = || text.parse::<jiff::civil::DateTime>().ok()?.to_zoned(TimeZone::UTC).ok();
    text.parse().ok().or_else(|| Some(civil()?.timestamp()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(status: u16, header: &str, body: &str) -> Reply {
        let headers =
            HeaderMap::from_iter([(reqwest::header::RETRY_AFTER, header.parse().unwrap())]);
        Reply { headers, ..Reply::of(status, body) }
    }

    #[test]
    fn only_the_cloud_s_own_404_means_absent() {
        assert_eq!(
            reply(404, "", r#"{"errors":[{"reason":"Not found"}]}"#).json_if_found::<Value>(),
            Ok(None)
        );
        for (status, body) in [(404, "<html>"), (404, "{}"), (403, r#"{"code":"no"}"#), (200, "")] {
            assert!(reply(status, "", body).json_if_found::<Value>().is_err(), "{status} {body}");
        }
    }

    #[test]
    fn no_error_repeats_a_value_that_may_be_a_secret() {
        let echo = reply(400, "", r#"{"Code":"SignatureDoesNotMatch","Message":"token:s3cret"}"#);
        assert_eq!(echo.failure(), "u answered 400 Bad Request (SignatureDoesNotMatch)");
        assert!(
            !reply(200, "", r#""s3cret""#).json::<u8>().unwrap_err().to_string().contains("s3cret")
        );
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(reply(429, "7", "").retry_after(), Some(Duration::from_secs(7)));
        assert!(
            reply(429, "Fri, 01 Jan 2100 00:00:00 GMT", "").retry_after().unwrap().as_secs()
                > 1 << 30
        );
        assert_eq!(reply(429, "soon", "").retry_after(), None);
    }

    #[test]
    fn one_odd_item_is_left_out_but_a_list_of_only_those_is_an_error() {
        let read = |text| serde_json::from_str::<Items<u8>>(text).ok().map(|items| items.0);
        assert_eq!(
            (read("[1, {}, 2]"), read("[{}, {}]"), read("[]")),
            (Some(vec![1, 2]), None, Some(vec![]))
        );
    }

    #[test]
    fn each_cloud_s_time_is_read_as_utc() {
        for text in [
            "2026-01-02T03:04Z",
            "2026-01-02T03:04:00",
            "2026-01-02T03:04:00.000000",
            "2026-01-01T20:04:00-07:00",
        ] {
            assert_eq!(parse_utc_time(text).unwrap().to_string(), "2026-01-02T03:04:00Z");
        }
    }
}
