//! Sends the requests of `azure_identity` through the verifier's own clients, which have the config's
//! CA and endpoints, and never send a metadata request to a proxy.

use std::fmt;

use async_trait::async_trait;
use azure_core::error::ErrorKind;
use azure_core::http::headers::Headers;
use azure_core::http::request::Body;
use azure_core::http::{AsyncRawResponse, HttpClient, Method, Request};
use azure_core::{Error, Result};
use nodeproof_evidence::metadata::Metadata;
use reqwest::Client;

use super::METADATA_HEADER;
use crate::lookup::Reply;

pub struct Transport {
    pub http: Client,
    /// The origin of Entra's token endpoint.
    pub login: String,
    pub metadata: Metadata,
}

#[async_trait]
impl HttpClient for Transport {
    async fn execute_request(&self, request: &Request) -> Result<AsyncRawResponse> {
        // The library retries I/O errors for a minute, and the verifier has its own retries.
        let failed = |cause: String| Error::with_message(ErrorKind::Other, cause);
        let path = request.path_and_query();
        let (status, body) = match (request.method(), request.body()) {
            (Method::Post, Body::Bytes(form)) => {
                let post = self.http.post(format!("{}{path}", self.login));
                let post = post.header("content-type", "application/x-www-form-urlencoded");
                let reply = Reply::to(post.body(form.clone()))
                    .await
                    .map_err(|error| failed(error.to_string()))?;
                (reply.status.as_u16(), reply.body)
            }
            _ => {
                let item = self.metadata.get(&path, METADATA_HEADER).await;
                (200, item.map_err(|error| failed(error.to_string()))?.into_bytes())
            }
        };
        Ok(AsyncRawResponse::from_bytes(status.into(), Headers::new(), body))
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").field("login", &self.login).finish_non_exhaustive()
    }
}
