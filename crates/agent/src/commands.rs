//! Implements the `join`, `renew`, `status` and `release` commands.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use nodeproof_protocol::message::{NodeStatus, StatusQuery, Welcome};
use nodeproof_protocol::{Claim, Fingerprint};

use crate::connection::Connection;
use crate::keys::PrivateKey;
use crate::responder::Reservation;
use crate::retry::Retry;
use crate::state::{State, Store};
use crate::status::DAMAGED;
use crate::tpm::{self, OpenTpm, Tpm};
use crate::{AttemptInputs, Error, KubeletKey, Settings, Status, attempt, hosts, kubelet};

/// At boot, a node that already has valid credentials tries to attest for at most this long.
const ATTESTATION_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const LOCKING: &str = "locking the agent's state";
const ASKING_METADATA: &str = "asking the metadata service which machine this is";
const ADDRESS_POLL: Duration = Duration::from_secs(1);
const WARM_POOL_POLL: Duration = Duration::from_secs(5);

pub struct Agent<'a> {
    /// The agent reads and writes its files under this absolute path.
    pub root: PathBuf,
    /// The agent retries for this long. With a timeout of zero, it tries each verifier once.
    pub timeout: Duration,
    /// This callback logs a line whenever the agent waits or has a warning.
    pub log_line: &'a (dyn Fn(&str) + Sync),
    /// This is `None` in a build without TPM support.
    pub open_tpm: Option<OpenTpm>,
}

/// Holds the parameters of one join.
struct Request {
    /// These settings are saved in the state file.
    settings: Settings,
    /// These settings are used to connect. They may include extra CA pins that a verifier
    /// announced.
    trusting: Settings,
    claim: Claim,
    servers: Vec<SocketAddr>,
    is_renewal: bool,
}

impl Request {
    fn again(saved: &State, claim: Claim) -> Self {
        Self {
            settings: saved.settings.clone(),
            trusting: saved.trusting(),
            claim,
            servers: saved.verifiers(),
            is_renewal: true,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Joined,
    Renewed,
    /// The credentials were valid, but a file or an address had to be updated.
    Updated,
    Unchanged,
    /// The saved credentials stay in use, because no verifier gave a usable answer.
    OutOfTouch,
}

impl Agent<'_> {
    /// Joins the cluster. Contacts no verifier if the machine already has valid credentials from
    /// this cluster and has no registered TPM.
    pub async fn join(&self, settings: Settings) -> Result<(Outcome, Status), Error> {
        let mut retry = self.retry();
        let store = retry.until_ok(LOCKING, async || Store::lock(&self.root)).await?;
        let saved = State::load(&self.root)?.filter(|saved| saved.is_same_cluster(&settings));
        // Restore the hosts entries first, which needs no network: at boot, cloud-init may have
        // just rewritten /etc/hosts. An error is ignored here because the same step runs again
        // below, after the credentials are saved.
        let restored = saved.as_ref().is_some_and(|saved| {
            hosts::ensure(&self.root, &saved.control_plane).unwrap_or_default()
        });

        // Identify the machine before restoring any credential: on a copied disk, the credentials
        // belong to another machine.
        let claim = retry.until_ok(ASKING_METADATA, || settings.machine.claim()).await?;
        let (mut servers, mut trusting) = (settings.servers.clone(), settings.clone());
        if let Some(saved) = saved {
            let is_good = saved.claim == claim
                && saved.settings.gives_same_join(&settings)
                && saved.is_good_for_a_boot(&self.root)
                && saved.has_identity(&self.root)?
                && !self.is_token_spent(&saved).await;
            let state = self.with_settings(&settings, saved);
            if is_good && state.place.change(&self.root).is_some() {
                let request =
                    Request { is_renewal: false, ..Request::again(&state, claim.clone()) };
                // At boot, the machine's address may just not be assigned yet, and the verifier may
                // be down. So the new join is abandoned if the address comes back first.
                let is_back = async {
                    while state.place.change(&self.root).is_some() {
                        tokio::time::sleep(ADDRESS_POLL).await;
                    }
                };
                tokio::select! {
                    joined = self.obtain(&store, request, &mut retry) => {
                        let state = joined?;
                        check_kubeadm(&state)?;
                        return Ok((Outcome::Joined, state.status(&self.root)));
                    }
                    () = is_back => {}
                }
            }
            if is_good && (state.grant.attested || state.is_unusable()) {
                return self.join_at_boot(&store, state).await;
            }
            if is_good {
                let changed =
                    store.save(&state)? | kubelet::install(&self.root, &state)? | restored;
                check_kubeadm(&state)?;
                hosts::conflicts(&self.root, &state.control_plane)
                    .iter()
                    .for_each(|line| (self.log_line)(line));
                let outcome = if changed { Outcome::Updated } else { Outcome::Unchanged };
                return Ok((outcome, state.status(&self.root)));
            }
            (servers, trusting) = (state.verifiers(), state.trusting());
        }

        while retry.until_ok(ASKING_METADATA, || settings.machine.is_in_warm_pool()).await? {
            (self.log_line)(
                "waiting: this instance is in a warm pool; it joins once it is put in service",
            );
            tokio::time::sleep(WARM_POOL_POLL).await;
            // An instance can stay in a warm pool for weeks, so this wait does not count against
            // the timeout.
            retry = self.retry();
        }
        let request = Request { settings, trusting, claim, servers, is_renewal: false };
        let state = self.obtain(&store, request, &mut retry).await?;
        check_kubeadm(&state)?;
        Ok((Outcome::Joined, state.status(&self.root)))
    }

    /// Returns the saved state with its settings replaced by `settings`. CA pins that were dropped
    /// from the flags are no longer trusted, even if a verifier announced them.
    pub(crate) fn with_settings(&self, settings: &Settings, mut saved: State) -> State {
        for pin in saved.settings.pins.iter().filter(|pin| !settings.pins.contains(pin)) {
            (self.log_line)(&format!(
                "this command lacks the pin {pin}, which is no longer trusted"
            ));
            saved.grant.join_ca_pins.retain(|announced| announced != pin);
        }
        State { settings: settings.clone(), ..saved }
    }

    /// Joins again at boot, but keeps the saved credentials after a retryable error, because a
    /// verifier outage must not stop a node from booting. Renewal is then due immediately.
    async fn join_at_boot(&self, store: &Store, saved: State) -> Result<(Outcome, Status), Error> {
        let mut retry = Retry::new(self.timeout.min(ATTESTATION_TIMEOUT), self.log_line);
        match self.obtain(store, Request::again(&saved, saved.claim.clone()), &mut retry).await {
            Ok(state) => {
                check_kubeadm(&state).map(|()| (Outcome::Renewed, state.status(&self.root)))
            }
            Err(error) if error.is_retryable() => {
                let lack = if saved.is_unusable() {
                    "its saved credentials are not replaced"
                } else {
                    "this boot is not attested"
                };
                (self.log_line)(&format!("{lack} yet, and `renew` will try again: {error}"));
                let state =
                    self.commit(store, State { owes_attestation: saved.grant.attested, ..saved })?;
                Ok((Outcome::OutOfTouch, state.status(&self.root)))
            }
            Err(error) => Err(error),
        }
    }

    /// Restores the kubelet's files and refreshes the control plane's addresses. Joins again if
    /// renewal is due or a verifier asks for it.
    pub async fn renew(&self, force: bool) -> Result<(Outcome, Status), Error> {
        // Check the state before locking too, because taking the lock would create a directory on a
        // machine that has not joined.
        self.saved()?;
        let mut retry = self.retry();
        let store = retry.until_ok(LOCKING, async || Store::lock(&self.root)).await?;
        let saved = self.saved()?;
        // On a copied disk, the files belong to another machine. If the metadata service does not
        // answer, the machine is assumed to be the same.
        let claimed = saved.settings.machine.claim().await;
        if claimed.is_ok_and(|claim| claim != saved.claim)
            || saved.place.change(&self.root).is_some()
        {
            return self.join_again(&store, &saved, &mut retry).await;
        }
        // A failure to restore the files does not stop a renewal, and is reported only afterwards.
        let restored = kubelet::install(&self.root, &saved);

        if force || saved.is_due(&self.root) || !saved.has_identity(&self.root)? {
            let renewed = self.join_again(&store, &saved, &mut retry).await;
            if renewed.as_ref().is_err_and(Error::is_retryable) {
                // Refresh the addresses anyway, so that a delayed renewal does not also leave the
                // node with old ones. The state is read again because the failed attempt may have
                // set `owes_attestation`.
                let _ = self.refresh_control_plane(&store, &self.saved()?).await;
            }
            return renewed;
        }

        let followed = self.refresh_control_plane(&store, &saved).await;
        let restored = restored?;
        let (outcome, state, answer) = match followed {
            Ok((state, Some(NodeStatus { rejoin: true, .. }))) => {
                return self.join_again(&store, &state, &mut retry).await;
            }
            Ok((state, answer)) if restored || state != saved => (Outcome::Updated, state, answer),
            Ok((state, answer)) => (Outcome::Unchanged, state, answer),
            Err(error @ Error::File { .. }) => return Err(error),
            Err(error) => {
                (self.log_line)(&format!(
                    "no verifier reported the control plane's addresses: {error}\nIf all of these addresses \
                     are gone, run `nodeproof-agent join` with a current --server. Only a fixed \
                     address or a load balancer prevents that."
                ));
                (Outcome::OutOfTouch, saved, None)
            }
        };
        let status = state.status(&self.root).with_verifier_status(answer);
        status
            .denial
            .iter()
            .for_each(|why| (self.log_line)(&format!("its kubelet is denied: {why}")));
        Ok((outcome, status))
    }

    async fn join_again(
        &self,
        store: &Store,
        saved: &State,
        retry: &mut Retry<'_>,
    ) -> Result<(Outcome, Status), Error> {
        let claim = retry.until_ok(ASKING_METADATA, || saved.settings.machine.claim()).await?;
        let state = self.obtain(store, Request::again(saved, claim), retry).await?;
        Ok((Outcome::Renewed, state.status(&self.root)))
    }

    /// Returns `None` if this machine has not joined. Tries each verifier once and changes nothing.
    pub async fn status(&self) -> Result<Option<Status>, Error> {
        let Some(state) = State::load(&self.root)? else { return Ok(None) };
        let answer = self
            .greet(&state, state.query(&self.root))
            .await
            .ok()
            .and_then(|welcome| welcome.status);
        Ok(Some(state.status(&self.root).with_verifier_status(answer)))
    }

    /// Asks a verifier whether the saved bootstrap token is no longer usable. The machine cannot
    /// tell by itself, because `kubeadm reset` removes every trace of the token's use.
    async fn is_token_spent(&self, saved: &State) -> bool {
        kubelet::token_file(&self.root, saved).is_some()
            && self.greet(saved, saved.query(&self.root)).await.is_ok_and(|welcome| {
                welcome.status.is_some_and(|status| status.rejoin || status.problem.is_some())
            })
    }

    /// Lets the kubelet renew its own certificate through Kubernetes from now on. Contacts no
    /// verifier.
    pub async fn release(&self) -> Result<(), Error> {
        self.saved()?;
        let store = self.retry().until_ok(LOCKING, async || Store::lock(&self.root)).await?;
        let saved = self.saved()?;
        if saved.is_damaged() {
            return Err(Error::Usage(DAMAGED.into()));
        }
        kubelet::release(&self.root, &saved)?;
        store.remove_state()
    }

    /// Reserves the callback port of the latest join, unless `held` already reserves that port.
    pub fn reserve_port(&self, held: &mut Option<Reservation>) -> Result<(), Error> {
        let State { settings, callback_port, .. } = self.saved()?;
        if held.as_ref().map(|held| held.port) != Some(callback_port) {
            *held = Some(Reservation::new(&settings.listen, callback_port)?);
        }
        Ok(())
    }

    async fn obtain(
        &self,
        store: &Store,
        request: Request,
        retry: &mut Retry<'_>,
    ) -> Result<State, Error> {
        let Request { settings, trusting, claim, servers, is_renewal } = request;
        let earlier = State::load(&self.root)?;
        let former = earlier.as_ref().and_then(|earlier| earlier.renamed_from(&self.root, &claim));
        // The identity key is saved before a verifier sees it, so that a retry after a crash uses
        // the same key.
        let identity = store.identity(&settings.cluster, &claim, former)?;
        if let Some(attested) = earlier.as_ref().filter(|earlier| earlier.grant.attested) {
            // If this join is refused, the verifier may stop allowing the machine's certificates.
            // The flag makes `renew` try again in that case.
            store.save(&State { owes_attestation: true, ..attested.clone() })?;
        }
        let kubelet_key = KubeletKey::find(&self.root, &settings.kubelet, earlier.is_none())?;
        let tpm =
            retry.until_ok("opening the TPM", async || self.tpm_for(&settings, &identity)).await?;
        let step = retry.step.clone();
        let held = AttemptInputs {
            identity: &identity,
            on_step: &|doing| step.set(doing),
            kubelet_key: kubelet_key.as_ref(),
            tpm: tpm.as_deref(),
            // A machine that an earlier release set up may run only `join` and never `renew`, so it
            // must not promise to join again.
            rejoins: is_renewal || earlier.is_none(),
            has_kubelet: kubelet::is_set_up(&self.root),
        };
        let try_one = |server| attempt(server, &trusting, &claim, held);
        let joined = retry.on_any(&servers, try_one).await?;
        let mut state =
            State::new(&self.root, settings, claim, &identity, joined, earlier.as_ref());
        if let Some(earlier) =
            earlier.as_ref().filter(|earlier| earlier.is_same_cluster(&state.settings))
        {
            state.check_may_replace(earlier)?;
        }
        hosts::conflicts(&self.root, &state.control_plane)
            .iter()
            .for_each(|line| (self.log_line)(line));
        if state.grant.bootstrap_token.is_some() && !state.grant.adopted {
            state.superseded =
                kubelet::certificate_in_place(&self.root).map(|(fingerprint, _)| fingerprint);
        }
        for key in &state.grant.refused_labels {
            (self.log_line)(&format!(
                "the label {key} is not set: this node's group does not allow it"
            ));
        }
        if earlier.as_ref().is_some_and(|earlier| earlier.ca_changed_at != state.ca_changed_at) {
            (self.log_line)("the cluster's CA bundle has changed; restart the kubelet to use it");
        }
        if earlier
            .as_ref()
            .is_some_and(|earlier| earlier.flags_changed_at != state.flags_changed_at)
        {
            (self.log_line)(
                "the kubelet's flags or the API's address have changed; restart the kubelet to use them",
            );
        }
        if earlier.is_none() {
            if state.grant.adopted && !state.kubelet_renews() {
                (self.log_line)(
                    "adopted the running kubelet; restart it with NODEPROOF_KUBELET_ARGS when convenient",
                );
            }
            for copy in kubelet::keep_earlier_files(&self.root, &state)? {
                (self.log_line)(&format!("kept an earlier file as {}", copy.display()));
            }
        }
        self.commit(store, state)
    }

    pub(crate) fn tpm_for(
        &self,
        settings: &Settings,
        identity: &PrivateKey,
    ) -> Result<Option<Box<dyn Tpm>>, Error> {
        let Some(wanted) = &settings.tpm else { return Ok(None) };
        let open = self.open_tpm.ok_or_else(tpm::unsupported)?;
        let seed = || *Fingerprint::of(identity.pem().as_bytes()).as_bytes();
        open(wanted, wanted.holds_identity.then(seed)).map(Some)
    }

    async fn greet(&self, saved: &State, query: Option<StatusQuery>) -> Result<Welcome, Error> {
        let hello = |server| {
            let query = query.clone();
            async move {
                Connection::open(server, &saved.trusting())
                    .await?
                    .greet(&saved.settings, None, query)
                    .await
            }
        };
        Retry::new(Duration::ZERO, self.log_line).on_any(&saved.verifiers(), hello).await
    }

    /// Asks each verifier once for the control plane's current addresses and this node's status,
    /// and saves the addresses.
    async fn refresh_control_plane(
        &self,
        store: &Store,
        saved: &State,
    ) -> Result<(State, Option<NodeStatus>), Error> {
        // The query omits the token, because a kubelet that has just used the token may not have
        // stored its certificate yet.
        let query = saved.query(&self.root).map(|query| StatusQuery { token_id: None, ..query });
        let Welcome { control_plane, callback_port, status, .. } = self.greet(saved, query).await?;
        let state =
            State { control_plane, callback_port, ..saved.clone() }.with_changes_since(saved);
        if state.api_url() != saved.api_url() {
            (self.log_line)(&format!(
                "the API is now at {}; restart the kubelet to use it",
                state.api_url()
            ));
        }
        Ok((self.commit(store, state)?, status))
    }

    fn commit(&self, store: &Store, state: State) -> Result<State, Error> {
        store.save(&state)?;
        kubelet::install(&self.root, &state)?;
        Ok(state)
    }

    pub(crate) fn saved(&self) -> Result<State, Error> {
        let not_joined =
            "this machine has not joined; run `nodeproof-agent join` first, or check --root";
        State::load(&self.root)?.ok_or_else(|| Error::Usage(not_joined.into()))
    }

    fn retry(&self) -> Retry<'_> {
        Retry::new(self.timeout, self.log_line)
    }
}

fn check_kubeadm(state: &State) -> Result<(), Error> {
    if state.settings.kubelet.kubeadm && !state.kubelet_renews() {
        let problem = "--kubeadm needs a verifier with `certificates.issuer: token`. This one gave \
                       certificates, which are in place: start the kubelet without kubeadm; or, if its \
                       issuer has changed, run `nodeproof-agent renew --force`";
        return Err(Error::Usage(problem.into()));
    }
    Ok(())
}
