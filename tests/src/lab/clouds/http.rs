//! These types hold an HTTP request and its reply as plain values.

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, Method};
use axum::response::{IntoResponse, Response};
use serde_json::Value;

pub struct Call {
    pub method: Method,
    pub path: String,
    pub raw_query: String,
    pub headers: HeaderMap,
    pub body: String,
}

pub struct Answer {
    status: u16,
    headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
}

impl Call {
    pub async fn read(request: Request) -> Self {
        let (head, body) = request.into_parts();
        Self {
            method: head.method,
            path: head.uri.path().into(),
            raw_query: head.uri.query().unwrap_or_default().into(),
            headers: head.headers,
            body: String::from_utf8(to_bytes(body, 1 << 20).await.unwrap().into()).unwrap(),
        }
    }

    pub fn parts(&self) -> Vec<&str> {
        self.path.trim_matches('/').split('/').collect()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn bearer(&self) -> &str {
        self.header("authorization").strip_prefix("Bearer ").unwrap_or_default()
    }

    pub fn all(&self, key: &str) -> Vec<String> {
        values(&self.raw_query, key)
    }

    pub fn query(&self, key: &str) -> String {
        self.all(key).pop().unwrap_or_default()
    }

    pub fn number(&self, key: &str, default: usize) -> usize {
        self.query(key).parse().unwrap_or(default)
    }

    pub fn form(&self, key: &str) -> String {
        // Google's token endpoint takes its fields as JSON too.
        if self.header("content-type") == "application/json" {
            let fields: serde_json::Value = serde_json::from_str(&self.body).unwrap_or_default();
            return fields[key].as_str().unwrap_or_default().into();
        }
        let is_form = self.method == Method::POST
            && self.header("content-type") == "application/x-www-form-urlencoded";
        values(&self.body, key).pop().filter(|_| is_form).unwrap_or_default()
    }
}

fn values(encoded: &str, key: &str) -> Vec<String> {
    url::form_urlencoded::parse(encoded.as_bytes())
        .filter(|(own, _)| own == key)
        .map(|(_, value)| value.into())
        .collect()
}

impl Answer {
    pub fn text(text: impl AsRef<[u8]>) -> Self {
        Self { status: 200, headers: Vec::new(), body: text.as_ref().into() }
    }

    pub fn json(value: Value) -> Self {
        Self::text(value.to_string()).with_header("content-type", "application/json")
    }

    pub fn with_status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    pub fn with_header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

impl IntoResponse for Answer {
    fn into_response(self) -> Response {
        let head = self
            .headers
            .into_iter()
            .fold(Response::builder(), |head, (name, value)| head.header(name, value));
        head.status(self.status).body(Body::from(self.body)).unwrap()
    }
}
