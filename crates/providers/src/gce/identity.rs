//! The instance identity token, and Google's keys for it.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use nodeproof_decision::Refusal;
use nodeproof_protocol::{Binding, CloudInstance, printable};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::NAME;
use crate::CallError;
use crate::lookup::{Http, Items, Reply};

const ISSUER: &str = "https://accounts.google.com";
/// Fetches are at least this far apart, because anyone can trigger one by naming an unknown key.
const BETWEEN_FETCHES: Duration = Duration::from_secs(5);
/// Keys are fetched again after this time, so that a key that Google withdraws is dropped.
const FRESH_FOR: Duration = Duration::from_secs(3600);
/// Keys are kept through an outage, but not for ever.
const USABLE_FOR: Duration = Duration::from_secs(86_400);

pub struct GoogleKeys {
    url: String,
    /// The keys are stored by ID, each with the time at which its fetch began.
    keys: RwLock<HashMap<String, (DecodingKey, Instant)>>,
    latest_fetch: Mutex<Option<(Instant, Result<(), CallError>)>>,
}

impl GoogleKeys {
    pub fn new(url: String) -> Self {
        Self { url, keys: RwLock::default(), latest_fetch: Mutex::default() }
    }

    pub async fn verify(
        &self,
        http: &Http,
        token: &[u8],
        binding: Binding,
    ) -> Result<CloudInstance, Refusal> {
        let bad = |problem: &str| {
            Refusal::BadEvidence(format!("the identity token {}", printable(problem)))
        };
        let id = jsonwebtoken::decode_header(token).ok().and_then(|header| header.kid);
        let key = self.key(http, &id.ok_or_else(|| bad("is not a JWT with a key ID"))?).await?;
        let key = key.ok_or_else(|| bad("names a key that Google does not have"))?;

        let mut rules = Validation::new(Algorithm::RS256);
        rules.set_required_spec_claims(&["aud", "iss", "exp"]);
        rules.set_audience(&[binding.hex()]);
        rules.set_issuer(&[ISSUER]);
        let claims = jsonwebtoken::decode::<Claims>(token, &key, &rules);
        // Google uses the same keys to sign tokens for any service account and any audience, so the
        // token must have a VM's claims.
        let google = claims.map_err(|error| bad(&format!("is refused: {error}")))?.claims.google;
        let Vm { project_id, zone, instance_id } =
            google.ok_or_else(|| bad("is not a VM's"))?.compute_engine;
        CloudInstance::of(&[NAME, &project_id, &zone, &instance_id])
            .ok_or_else(|| bad("names no instance"))
    }

    pub async fn fetch(&self, http: &Http) -> Result<(), CallError> {
        let began = Instant::now();
        let KeySet { keys: Items(keys) } =
            Reply::to(http.client()?.get(&self.url)).await?.json()?;
        let read = |Key { kid, n, e }| {
            Some((kid, (DecodingKey::from_rsa_components(&n, &e).ok()?, began)))
        };
        let keys: HashMap<_, _> = keys.into_iter().filter_map(read).collect();
        if keys.is_empty() {
            return Err(CallError::Failed(format!("{} has no keys", self.url)));
        }
        *self.keys.write().unwrap_or_else(PoisonError::into_inner) = keys;
        Ok(())
    }

    /// Returns `None` only if the key is missing from a key set that was fetched after the token
    /// arrived. With an older key set, the key may just be new.
    async fn key(&self, http: &Http, id: &str) -> Result<Option<DecodingKey>, Refusal> {
        let asked = Instant::now();
        if let Some(key) = self.cached(id, FRESH_FOR) {
            return Ok(Some(key));
        }
        let mut latest = self.latest_fetch.lock().await;
        let (began, outcome) = match latest.take() {
            Some((began, outcome)) if asked < began + BETWEEN_FETCHES => (began, outcome),
            _ => (Instant::now(), self.fetch(http).await),
        };
        *latest = Some((began, outcome.clone()));
        match (self.cached(id, USABLE_FOR), outcome) {
            (Some(key), _) => Ok(Some(key)),
            (None, Err(error)) => Err(error.into()),
            (None, Ok(())) if began >= asked => Ok(None),
            (None, Ok(())) => Err(Refusal::RateLimited(
                "the token's key is unknown, and Google's keys were only just fetched".into(),
            )),
        }
    }

    fn cached(&self, id: &str, oldest: Duration) -> Option<DecodingKey> {
        let keys = self.keys.read().unwrap_or_else(PoisonError::into_inner);
        keys.get(id).filter(|(_, fetched)| fetched.elapsed() < oldest).map(|(key, _)| key.clone())
    }
}

#[derive(Deserialize)]
struct KeySet {
    keys: Items<Key>,
}

#[derive(Deserialize)]
struct Key {
    kid: String,
    n: String,
    e: String,
}

#[derive(Deserialize)]
struct Claims {
    google: Option<Google>,
}

#[derive(Deserialize)]
struct Google {
    compute_engine: Vm,
}

#[derive(Deserialize)]
struct Vm {
    project_id: String,
    zone: String,
    instance_id: String,
}
