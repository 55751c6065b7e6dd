//! Continuous attestation: the resident agent keeps one connection to a verifier, and answers each challenge
//! with a quote. It writes no file.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use nodeproof_protocol::attestation::{
    ALPN, Answer, Challenge, Declined, MAX_SMALL_BYTES, Open, Reply,
};
use nodeproof_protocol::{Binding, printable};
use nodeproof_system::{Backoff, frames};
use tokio::time::{Instant, sleep, timeout};

use crate::connection::{dial, secure};
use crate::state::{State, Store, saved_identity};
use crate::tpm::{Attest, TpmSettings};
use crate::{Agent, Error};

const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// This is well within the time that a verifier allows for connecting again after an outage.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(5);

/// The state is read again this often while the machine does not use a TPM.
const IDLE_POLL: Duration = Duration::from_secs(10);
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// A verifier of an earlier release may have taken the join, so it is asked for again, but seldom.
const REJOIN_PAUSE: Duration = Duration::from_mins(10);

/// With no resource manager, the TPM is not available while a join has it.
const QUOTE_TRIES: usize = 10;
const QUOTE_PAUSE: Duration = Duration::from_millis(500);

struct Attester<'a> {
    agent: &'a Agent<'a>,
    attest: Attest,
    backoff: Backoff,
    /// A line is logged only if it differs from the latest one.
    said: String,
}

impl Agent<'_> {
    pub fn attests(&self) -> bool {
        self.saved().is_ok_and(|state| state.grant.attested)
    }

    pub async fn keep_attesting(&self, attest: Attest) -> Infallible {
        let mut attester = Attester {
            agent: self,
            attest,
            backoff: Backoff::with_jitter(FIRST_PAUSE, LONGEST_PAUSE),
            said: String::new(),
        };
        let (mut turn, mut rejoined_at) = (0, None::<Instant>);
        loop {
            let Some((tpm, state)) =
                self.saved().ok().and_then(|state| Some((state.settings.tpm.clone()?, state)))
            else {
                sleep(IDLE_POLL).await;
                continue;
            };
            let (servers, mut pause) = (by_preference(&state), Duration::ZERO);
            match attester.session(servers[turn % servers.len()], &state, &tpm).await {
                Ok(Declined { rejoin: true, .. })
                    if rejoined_at.is_none_or(|at| at.elapsed() >= REJOIN_PAUSE) =>
                {
                    match self.renew(true).await {
                        Err(error) if error.is_retryable() => attester
                            .say(format!("not attesting until it has joined again: {error}")),
                        _ => rejoined_at = Some(Instant::now()),
                    }
                }
                Ok(Declined { message, retry_after, .. }) => {
                    attester.say(format!("not attesting: {}", printable(&message)));
                    pause = Duration::from_secs(retry_after.into()).min(LONGEST_RETRY_AFTER);
                }
                Err(error) => attester.say(format!("not attesting: {error}")),
            }
            turn += 1;
            // Every verifier gets its turn before the pause grows.
            let delay =
                if turn % servers.len() == 0 { attester.backoff.next_delay() } else { FIRST_PAUSE };
            sleep(pause.max(delay)).await;
        }
    }
}

impl Attester<'_> {
    async fn session(
        &mut self,
        server: SocketAddr,
        state: &State,
        tpm: &TpmSettings,
    ) -> Result<Declined, Error> {
        let failed = |cause: &str| Error::Connection { server, cause: printable(cause) };
        let (settings, node) = (state.trusting(), state.node.name.clone());
        let key =
            saved_identity(&Store::directory(&self.agent.root), &settings.cluster, &state.claim)?;
        let key = key.ok_or_else(|| Error::NotYet("its identity key is gone".into()))?;
        let signer = if tpm.holds_identity { self.agent.tpm_for(&settings, &key)? } else { None };
        let (mut tls, exporter) =
            secure(dial(server).await?, server, &settings, Some(ALPN)).await?;
        if tls.get_ref().1.alpn_protocol() != Some(ALPN) {
            return Err(failed("this verifier is of an earlier release"));
        }
        let identity =
            signer.as_ref().and_then(|tpm| tpm.identity()).unwrap_or_else(|| key.public());
        let binding = Binding::of_attestation(&settings.cluster, &node, &identity, &exporter);
        let signature = signer.map_or_else(|| Ok(key.sign(binding)), |tpm| tpm.sign(binding))?;
        let open = Open { cluster: settings.cluster, node, identity, signature };
        in_time(frames::write(&mut tls, &open))
            .await
            .map_err(|cause| failed(&cause.to_string()))?;
        loop {
            let challenge = match in_time(frames::read(&mut tls, MAX_SMALL_BYTES))
                .await
                .map_err(|cause| failed(&cause.to_string()))?
            {
                Reply::Challenge(challenge) => challenge,
                Reply::Declined(declined) => return Ok(declined),
            };
            if let Some(status) = challenge.status.as_ref().filter(|_| !challenge.wants_event_log) {
                self.backoff.reset();
                self.say(printable(&format!("its attestation is {status}")));
            }
            // A verifier that closes the connection meanwhile is noticed at once.
            if timeout(
                Duration::from_millis(challenge.wait_ms.into()),
                frames::read_length(&mut tls, 0),
            )
            .await
            .is_ok()
            {
                return Err(failed("it closed the connection"));
            }
            let answer = self.answer(tpm, &challenge, binding).await?;
            in_time(frames::write(&mut tls, &answer))
                .await
                .map_err(|cause| failed(&cause.to_string()))?;
        }
    }

    async fn answer(
        &self,
        tpm: &TpmSettings,
        challenge: &Challenge,
        binding: Binding,
    ) -> Result<Answer, Error> {
        let attest = || (self.attest)(tpm, challenge, binding.for_quote(&challenge.nonce.0));
        for _ in 1..QUOTE_TRIES {
            match attest() {
                Err(error) if error.is_retryable() => sleep(QUOTE_PAUSE).await,
                done => return done,
            }
        }
        attest()
    }

    fn say(&mut self, line: String) {
        if line != self.said {
            (self.agent.log_line)(&line);
            self.said = line;
        }
    }
}

fn by_preference(state: &State) -> Vec<SocketAddr> {
    let mut servers = state.verifiers();
    servers.sort_by_key(|server| state.rank(server));
    servers
}

async fn in_time<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(REPLY_TIMEOUT, step).await?
}
