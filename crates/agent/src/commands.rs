//! `join`, `renew`, `status` and `release`.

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
use crate::{Error, Held, KubeletKey, Settings, Status, attempt, hosts, kubelet};

/// How long a boot waits to attest, if the node holds good credentials.
const ATTESTING_PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const LOCKING: &str = "locking the agent's state";
const ASKING_METADATA: &str = "asking the metadata service which machine this is";
const ADDRESS_POLL: Duration = Duration::from_secs(1);
const WARM_POOL_POLL: Duration = Duration::from_secs(5);

pub struct Agent<'a> {
    /// An absolute path that prefixes every file.
    pub root: PathBuf,
    /// Zero tries each verifier once.
    pub timeout: Duration,
    /// Gets a line whenever the agent waits, or has something to warn of.
    pub say: &'a (dyn Fn(&str) + Sync),
    /// `None` in a build with no TPM support.
    pub open_tpm: Option<OpenTpm>,
}

/// One join to make.
struct Request {
    /// These are saved.
    settings: Settings,
    /// These may have more pins.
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
    /// The credentials were good, but a file or an address had to be brought up to date.
    Updated,
    Unchanged,
    /// The credentials are good, but no verifier said where the control plane is.
    OutOfTouch,
}

impl Agent<'_> {
    /// On a machine that holds good credentials from this cluster, and has no TPM pinned, asks no
    /// verifier.
    pub async fn join(&self, settings: Settings) -> Result<(Outcome, Status), Error> {
        let mut retry = self.retry();
        let store = retry.until_ok(LOCKING, async || Store::lock(&self.root)).await?;
        let saved =
            State::load(&self.root)?.filter(|saved| saved.trusting().is_same_cluster(&settings));
        // First, and with no network: at boot, cloud-init may just have rewritten /etc/hosts.
        // If that fails, it fails again below, once the credentials are safe.
        let restored = saved.as_ref().is_some_and(|saved| {
            hosts::ensure(&self.root, &saved.control_plane).unwrap_or_default()
        });

        // Before any credential is restored: on a copied disk, they are another machine's.
        let claim = retry.until_ok(ASKING_METADATA, || settings.machine.claim()).await?;
        let (mut servers, mut trusting) = (settings.servers.clone(), settings.clone());
        if let Some(saved) = saved {
            let is_good = saved.claim == claim
                && saved.settings.is_same_proof(&settings)
                && saved.is_good_for_a_boot(&self.root)
                && saved.has_identity(&self.root)?
                && !self.is_token_spent(&saved).await;
            let state = self.under(&settings, saved);
            if is_good && state.place.change(&self.root).is_some() {
                let request =
                    Request { is_renewal: false, ..Request::again(&state, claim.clone()) };
                // At a boot, its address may only be late, and the verifier may be down.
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
            if is_good && (state.grant.attested || state.is_unsound()) {
                return self.join_at_boot(&store, state).await;
            }
            if is_good {
                let changed =
                    store.save(&state)? | kubelet::install(&self.root, &state)? | restored;
                check_kubeadm(&state)?;
                let outcome = if changed { Outcome::Updated } else { Outcome::Unchanged };
                return Ok((outcome, state.status(&self.root)));
            }
            (servers, trusting) = (state.verifiers(), state.trusting());
        }

        while retry.until_ok(ASKING_METADATA, || settings.machine.is_parked()).await? {
            (self.say)(
                "waiting: this instance is in a warm pool; it joins once it is put in service",
            );
            tokio::time::sleep(WARM_POOL_POLL).await;
            // That can take weeks, so it does not count against the timeout.
            retry = self.retry();
        }
        let request = Request { settings, trusting, claim, servers, is_renewal: false };
        let state = self.obtain(&store, request, &mut retry).await?;
        check_kubeadm(&state)?;
        Ok((Outcome::Joined, state.status(&self.root)))
    }

    /// The saved state with these flags in place of its own.
    pub(crate) fn under(&self, settings: &Settings, mut saved: State) -> State {
        for pin in saved.settings.pins.iter().filter(|pin| !settings.pins.contains(pin)) {
            (self.say)(&format!("this command lacks the pin {pin}, which is no longer trusted"));
            saved.grant.join_ca_pins.retain(|announced| announced != pin);
        }
        State { settings: settings.clone(), ..saved }
    }

    /// A verifier that is down must not keep a node from booting. The renewal is then due at once.
    async fn join_at_boot(&self, store: &Store, saved: State) -> Result<(Outcome, Status), Error> {
        let mut retry = Retry::new(self.timeout.min(ATTESTING_PATIENCE), self.say);
        match self.obtain(store, Request::again(&saved, saved.claim.clone()), &mut retry).await {
            Ok(state) => {
                check_kubeadm(&state).map(|()| (Outcome::Renewed, state.status(&self.root)))
            }
            Err(error) if error.can_mend() => {
                let lack = if saved.is_unsound() {
                    "its saved credentials are not replaced"
                } else {
                    "this boot is not attested"
                };
                (self.say)(&format!("{lack} yet, and `renew` will try again: {error}"));
                let state =
                    self.commit(store, State { owes_attestation: saved.grant.attested, ..saved })?;
                Ok((Outcome::OutOfTouch, state.status(&self.root)))
            }
            Err(error) => Err(error),
        }
    }

    /// Restores the files, and refreshes the addresses. It joins again if that is due, or a verifier
    /// asks for it.
    pub async fn renew(&self, force: bool) -> Result<(Outcome, Status), Error> {
        // Before the lock too, which would make a folder on a machine that has not joined.
        self.saved()?;
        let mut retry = self.retry();
        let store = retry.until_ok(LOCKING, async || Store::lock(&self.root)).await?;
        let saved = self.saved()?;
        // On a copied disk, the files are another machine's. A metadata service that is silent says nothing.
        let claimed = saved.settings.machine.claim().await;
        if claimed.is_ok_and(|claim| claim != saved.claim)
            || saved.place.change(&self.root).is_some()
        {
            return self.join_again(&store, &saved, &mut retry).await;
        }
        // A failure here does not stop a renewal, and is reported after it.
        let restored = kubelet::install(&self.root, &saved);

        if force || saved.is_due(&self.root) || !saved.has_identity(&self.root)? {
            let renewed = self.join_again(&store, &saved, &mut retry).await;
            if renewed.as_ref().is_err_and(Error::can_mend) {
                // A renewal that is held up must not also strand the node on old addresses.
                // The attempt may have noted that an attestation is owed, so the state is read again.
                let _ = self.follow(&store, &self.saved()?).await;
            }
            return renewed;
        }

        let followed = self.follow(&store, &saved).await;
        let restored = restored?;
        let (outcome, state, answer) = match followed {
            Ok((state, Some(NodeStatus { rejoin: true, .. }))) => {
                return self.join_again(&store, &state, &mut retry).await;
            }
            Ok((state, answer)) if restored || state != saved => (Outcome::Updated, state, answer),
            Ok((state, answer)) => (Outcome::Unchanged, state, answer),
            Err(error @ Error::File { .. }) => return Err(error),
            Err(error) => {
                (self.say)(&format!(
                    "no verifier told where the control plane is: {error}\nIf all of these addresses \
                     are gone, run `nodeproof-agent join` with a current --server. Only a fixed \
                     address or a load balancer prevents that."
                ));
                (Outcome::OutOfTouch, saved, None)
            }
        };
        let status = state.status(&self.root).told(answer);
        status.denial.iter().for_each(|why| (self.say)(&format!("its kubelet is denied: {why}")));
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

    /// `None` if this machine has not joined. It asks each verifier once, and changes nothing.
    pub async fn status(&self) -> Result<Option<Status>, Error> {
        let Some(state) = State::load(&self.root)? else { return Ok(None) };
        let answer = self
            .greet(&state, state.query(&self.root))
            .await
            .ok()
            .and_then(|welcome| welcome.status);
        Ok(Some(state.status(&self.root).told(answer)))
    }

    /// As after `kubeadm reset`, which leaves no trace of the token's use on this machine.
    async fn is_token_spent(&self, saved: &State) -> bool {
        kubelet::token_file(&self.root, saved).is_some()
            && self.greet(saved, saved.query(&self.root)).await.is_ok_and(|welcome| {
                welcome.status.is_some_and(|status| status.rejoin || status.problem.is_some())
            })
    }

    /// Leaves the kubelet to renew its own certificate through Kubernetes. It asks no verifier.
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

    /// Holds the callback port of the latest join, unless `held` is that already.
    pub fn reserve_port(&self, held: &mut Option<Reservation>) -> Result<(), Error> {
        let State { settings, callback_port, .. } = self.saved()?;
        if held.as_ref().map(|held| held.port) != callback_port {
            *held =
                callback_port.map(|port| Reservation::new(&settings.listen, port)).transpose()?;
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
        // Saved before it is shown, so that a retry after any crash is the same join.
        let identity = store.identity(&settings.cluster, &claim)?;
        let earlier = State::load(&self.root)?;
        if let Some(attested) = earlier.as_ref().filter(|earlier| earlier.grant.attested) {
            // A refusal may drop the certificates, and `renew` must then try again.
            store.save(&State { owes_attestation: true, ..attested.clone() })?;
        }
        let kubelet_key = KubeletKey::find(&self.root, &settings.kubelet, earlier.is_none())?;
        let tpm =
            retry.until_ok("opening the TPM", async || self.tpm_for(&settings, &identity)).await?;
        let step = retry.step.clone();
        let held = Held {
            identity: &identity,
            on_step: &|doing| step.set(doing),
            kubelet_key: kubelet_key.as_ref(),
            tpm: tpm.as_deref(),
            // A machine from an earlier release may run only `join`, and must not be held to more.
            rejoins: is_renewal || earlier.is_none(),
            has_kubelet: kubelet::is_set_up(&self.root),
        };
        let try_one = |server| attempt(server, &trusting, &claim, held);
        let joined = retry.on_any(&servers, try_one).await?;
        let mut state =
            State::new(&self.root, settings, claim, &identity, joined, earlier.as_ref());
        if let Some(earlier) =
            earlier.as_ref().filter(|earlier| earlier.trusting().is_same_cluster(&state.settings))
        {
            state.check_may_replace(earlier)?;
        }
        hosts::conflicts(&self.root, &state.control_plane).iter().for_each(|line| (self.say)(line));
        if state.grant.bootstrap_token.is_some() && !state.grant.adopted {
            state.superseded =
                kubelet::certificate_in_place(&self.root).map(|(fingerprint, _)| fingerprint);
        }
        for key in &state.grant.refused_labels {
            (self.say)(&format!("the label {key} is not set: this node's group does not allow it"));
        }
        if earlier.as_ref().is_some_and(|earlier| earlier.ca_changed_at != state.ca_changed_at) {
            (self.say)("the cluster's CA bundle has changed; restart the kubelet to use it");
        }
        if earlier
            .as_ref()
            .is_some_and(|earlier| earlier.flags_changed_at != state.flags_changed_at)
        {
            (self.say)(
                "the kubelet's flags or the API's address have changed; restart the kubelet to use them",
            );
        }
        if earlier.is_none() {
            if state.grant.adopted && !state.kubelet_renews() {
                (self.say)(
                    "adopted the running kubelet; restart it with NODEPROOF_KUBELET_ARGS when it suits",
                );
            }
            for copy in kubelet::keep_earlier_files(&self.root, &state)? {
                (self.say)(&format!("kept an earlier file as {}", copy.display()));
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
        Retry::new(Duration::ZERO, self.say).on_any(&saved.verifiers(), hello).await
    }

    /// Asks each verifier once where the control plane is now, and how this machine stands.
    async fn follow(
        &self,
        store: &Store,
        saved: &State,
    ) -> Result<(State, Option<NodeStatus>), Error> {
        // Not about the token: a kubelet that has just spent it may be about to store its certificate.
        let query = saved.query(&self.root).map(|query| StatusQuery { token_id: None, ..query });
        let Welcome { control_plane, callback_port, status, .. } = self.greet(saved, query).await?;
        let state = State { control_plane, callback_port: Some(callback_port), ..saved.clone() }
            .following(saved);
        if state.api_url() != saved.api_url() {
            (self.say)(&format!(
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
        Retry::new(self.timeout, self.say)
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
