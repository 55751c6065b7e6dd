//! Every call to a cloud's API goes through [`Api::call`]. It keeps to a fixed rate limit whatever
//! the load, backs off while the cloud throttles, and renews credentials before they expire.

use std::sync::OnceLock;
use std::time::Duration;

use async_trait::async_trait;
use nodeproof_ratelimit::RateLimiter;
use nodeproof_system::Backoff;
use reqwest::{Certificate, Client, Method, RequestBuilder, StatusCode};
use tokio::time::{Instant, timeout};

use super::{Problem, Reply, Settings, Throttle};
use crate::{CallError, error_chain};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A call waits at most this long for a permit from the rate limiter.
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(32);
/// Sign-ins are at least this far apart, so that a flood of requests cannot get the verifier's
/// cloud user locked out.
const SIGN_IN_PAUSE: Duration = Duration::from_secs(2);

/// Authenticates the verifier to one cloud.
#[async_trait]
pub(crate) trait Access: Send + Sync {
    type Grant: Clone + Send + Sync;

    /// Returns a new grant and its lifetime.
    async fn sign_in(&self, http: &Client) -> Result<(Self::Grant, Duration), CallError>;

    fn authorize(&self, grant: &Self::Grant, request: RequestBuilder) -> RequestBuilder;

    fn is_throttled(reply: &Reply) -> bool {
        reply.status == StatusCode::TOO_MANY_REQUESTS
    }

    fn is_auth_failure(reply: &Reply) -> bool {
        reply.status == StatusCode::UNAUTHORIZED
    }
}

/// The default rate limit for a cloud. It is half of the cloud's own limit, because the cloud
/// controller manager shares that limit.
pub(crate) struct Budget {
    pub per_minute: u32,
    pub burst: u32,
}

pub(crate) struct Api<A: Access> {
    pub http: Http,
    access: A,
    limiter: RateLimiter,
    held: tokio::sync::Mutex<Held<A::Grant>>,
    throttle: Throttle,
}

struct Held<G> {
    /// The grant is paired with the time at which it expires.
    grant: Result<(G, Instant), CallError>,
    signed_in: Instant,
    renew_at: Instant,
}

impl<A: Access> Api<A> {
    pub fn new(settings: &Settings, access: A, budget: Budget) -> Result<Self, Problem> {
        let key = "calls_per_minute";
        // Below 6 calls a minute, the wait for a permit would exceed the timeout.
        let parse = |text: &str| text.parse().ok().filter(|calls| (6..=60_000).contains(calls));
        let per_minute = settings.optional(key)?.map_or(Some(budget.per_minute), parse);
        let per_minute =
            per_minute.ok_or(Problem { key, text: format!("{key} must be 6 to 60000") })?;
        let burst = budget.burst * per_minute.min(budget.per_minute) / budget.per_minute;
        let now = Instant::now();
        let nothing = Err(CallError::Failed(String::new()));
        Ok(Self {
            http: Http::new(settings)?,
            access,
            limiter: RateLimiter::new(Duration::from_secs(60) / per_minute, burst),
            held: Held { grant: nothing, signed_in: now, renew_at: now }.into(),
            throttle: Throttle::new(Backoff::new(Duration::from_secs(1), LONGEST_BACKOFF)),
        })
    }

    /// Returns whether a call would have to wait for the rate limit, or for the cloud's throttling.
    pub fn is_held_back(&self) -> bool {
        self.limiter.is_exhausted() || self.throttle.until() > Instant::now()
    }

    pub async fn get(&self, url: &str, query: &[(&str, &str)]) -> Result<Reply, CallError> {
        self.call(Method::GET, url, query, TIMEOUT).await
    }

    pub async fn post(&self, url: &str, query: &[(&str, &str)]) -> Result<Reply, CallError> {
        self.call(Method::POST, url, query, TIMEOUT).await
    }

    /// Makes a call that serves only one join. Its wait for a permit has half the timeout, so such
    /// calls never crowd out the lookups that all joins share.
    pub async fn get_low_priority(&self, url: &str) -> Result<Reply, CallError> {
        self.call(Method::GET, url, &[], TIMEOUT / 2).await
    }

    /// Returns the current grant, and signs in again after half of its lifetime. If that sign-in
    /// fails, the old grant is used until it expires.
    pub async fn grant(&self) -> Result<A::Grant, CallError> {
        let mut held = self.held.lock().await;
        if Instant::now() >= held.renew_at {
            let began = Instant::now();
            let late =
                |_| Err(CallError::Failed(format!("sign-in timed out after {CALL_TIMEOUT:?}")));
            let fresh = timeout(CALL_TIMEOUT, self.access.sign_in(self.http.client()?))
                .await
                .unwrap_or_else(late);
            (held.signed_in, held.renew_at) = (began, Instant::now() + SIGN_IN_PAUSE);
            match fresh {
                Ok((grant, life)) => {
                    let life = life.min(Duration::from_secs(86_400));
                    held.renew_at = held.renew_at.max(began + life / 2);
                    held.grant = Ok((grant, began + life));
                }
                Err(_) if held.grant.as_ref().is_ok_and(|(_, end)| Instant::now() < *end) => {}
                Err(error) => held.grant = Err(error),
            }
        }
        held.grant.clone().map(|(grant, _)| grant)
    }

    async fn call(
        &self,
        method: Method,
        url: &str,
        query: &[(&str, &str)],
        time_limit: Duration,
    ) -> Result<Reply, CallError> {
        let mut url =
            url::Url::parse(url).map_err(|_| CallError::Failed(format!("{url:?} is not a URL")))?;
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        let send = async || {
            self.acquire(time_limit).await?;
            let mut request = self.http.client()?.request(method.clone(), url.clone());
            if method == Method::POST {
                request = request.header("content-length", "0");
            }
            Reply::to(self.access.authorize(&self.grant().await?, request)).await
        };
        let mut reply = send().await?;
        if A::is_auth_failure(&reply) && self.drop_grant().await {
            reply = send().await?;
        }
        self.note_throttling(&reply).map(|()| reply)
    }

    async fn acquire(&self, time_limit: Duration) -> Result<(), CallError> {
        self.throttle.wait_out_throttling().await?;
        let spent = |_| CallError::Throttled("its calls_per_minute are used up".into());
        self.limiter.acquire(time_limit).await.map_err(spent)?;
        self.throttle.wait_out_throttling().await
    }

    fn note_throttling(&self, reply: &Reply) -> Result<(), CallError> {
        if !A::is_throttled(reply) {
            self.throttle.passed();
            return Ok(());
        }
        self.throttle.throttled(&reply.failure(), reply.retry_after());
        Err(CallError::Throttled(reply.failure()))
    }

    /// Marks the grant for renewal. Returns whether a new sign-in is allowed now, so that a retry
    /// may succeed.
    async fn drop_grant(&self) -> bool {
        let mut held = self.held.lock().await;
        held.renew_at = held.renew_at.min(held.signed_in + SIGN_IN_PAUSE);
        Instant::now() >= held.renew_at
    }
}

/// An HTTP client that follows no redirects. It is built at first use, because building it reads
/// the system's root certificates.
pub(crate) struct Http {
    roots: Vec<Certificate>,
    allows_http: bool,
    client: OnceLock<Result<Client, CallError>>,
}

impl Http {
    pub fn new(settings: &Settings) -> Result<Self, Problem> {
        let roots = settings
            .certificates("ca_file")?
            .into_iter()
            .filter_map(|der| Certificate::from_der(&der).ok());
        Ok(Self {
            roots: roots.collect(),
            allows_http: settings.flag("insecure_http")?,
            client: OnceLock::new(),
        })
    }

    pub fn trust(&mut self, more: Vec<Certificate>) {
        self.roots.extend(more);
    }

    pub fn client(&self) -> Result<&Client, CallError> {
        let build = || {
            Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .https_only(!self.allows_http)
                .tls_certs_merge(self.roots.clone())
                .user_agent(concat!("nodeproof/", env!("CARGO_PKG_VERSION")))
                .timeout(CALL_TIMEOUT)
                .build()
                .map_err(|error| CallError::Failed(error_chain(&error)))
        };
        self.client.get_or_init(build).as_ref().map_err(Clone::clone)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use tokio::time::sleep;

    use super::*;

    /// A fake whose grants count the sign-ins and last 100 seconds. The sign-ins in the range fail.
    struct Counting(AtomicU32, std::ops::Range<u32>);

    #[async_trait]
    impl Access for Counting {
        type Grant = u32;

        async fn sign_in(&self, _: &Client) -> Result<(u32, Duration), CallError> {
            match self.0.fetch_add(1, Ordering::Relaxed) {
                nth if self.1.contains(&nth) => Err(CallError::Failed("no".into())),
                nth => Ok((nth, Duration::from_secs(100))),
            }
        }

        fn authorize(&self, _: &u32, request: RequestBuilder) -> RequestBuilder {
            request
        }
    }

    #[tokio::test(start_paused = true)]
    #[expect(deprecated, reason = "the verifier installs this one")]
    async fn a_grant_is_renewed_at_half_life_and_outlasts_failed_sign_ins_but_not_its_own_end() {
        let _ = rustls::crypto::ring::default_provider().install_default();
        let budget = Budget { per_minute: 60, burst: 1 };
        let api = Api::new(&Settings::default(), Counting(0.into(), 2..4), budget).unwrap();
        for (seconds, expected) in [
            (0, Some(0)),
            (49, Some(0)),
            (1, Some(1)),
            (60, Some(1)),
            (41, None),
            (1, None),
            (1, Some(4)),
        ] {
            sleep(Duration::from_secs(seconds)).await;
            assert_eq!(api.grant().await.ok(), expected);
        }
    }
}
