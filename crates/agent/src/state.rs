//! What the agent keeps between runs, under `var/lib/nodeproof`. The serialized form is stored:
//! add optional fields only, or raise the version and migrate.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use nodeproof_protocol::message::{ControlPlane, Grant, Node, StatusQuery};
use nodeproof_protocol::{Claim, ClusterName, Fingerprint};
use serde::{Deserialize, Serialize};

use crate::keys::PrivateKey;
use crate::place::Place;
use crate::{Error, Joined, Settings, files, kubelet};

const FORMAT_VERSION: u32 = 1;
const FOLDER: &str = "var/lib/nodeproof";
const CLOCK_SLACK: SignedDuration = SignedDuration::from_mins(1);

/// The latest join. It is not `Debug`: it holds the kubelet's keys.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct State {
    pub version: u32,
    pub settings: Settings,
    pub claim: Claim,
    /// Of the key that made this join.
    pub identity_key: Fingerprint,
    pub node: Node,
    pub control_plane: ControlPlane,
    pub grant: Grant,
    pub client_key: String,
    pub serving_key: String,
    /// By this machine's clock, as are the next two: one that runs ahead must not renew in a loop.
    pub renew_at: Timestamp,
    #[serde(default)]
    pub received_at: Option<Timestamp>,
    /// When a renewal last brought another CA bundle, which a running kubelet does not read.
    #[serde(default)]
    pub ca_changed_at: Option<Timestamp>,
    #[serde(default)]
    pub callback_port: Option<u16>,
    /// The certificate that the kubelet held when it was given a token to replace it.
    #[serde(default)]
    pub superseded: Option<Fingerprint>,
    /// A boot reached no verifier.
    #[serde(default)]
    pub owes_attestation: bool,
    /// The identity key that the verifier has pinned, which may be the TPM's.
    #[serde(default)]
    pub shown_key: Option<Fingerprint>,
    #[serde(default)]
    pub place: Place,
    /// Those that the kubelet was given before, and that may still be in a kubeconfig of its own.
    #[serde(default)]
    pub former_api_urls: BTreeSet<String>,
    /// When the API's address or the kubelet's flags last changed, which a running kubelet does not read.
    #[serde(default)]
    pub flags_changed_at: Option<Timestamp>,
    /// See [`Self::checksum_of_credentials`].
    #[serde(default)]
    pub checksum: Option<Fingerprint>,
}

impl State {
    pub fn new(
        root: &Path,
        settings: Settings,
        claim: Claim,
        identity: &PrivateKey,
        joined: Joined,
        earlier: Option<&Self>,
    ) -> Self {
        let Joined {
            node,
            control_plane,
            callback_port,
            grant,
            shown_key,
            client_key,
            serving_key,
        } = joined;
        // Half-life, give or take, so that nodes that joined together do not renew together.
        let (now, life) = (Timestamp::now(), grant.expires_at.duration_since(grant.issued_at));
        let ca_changed_at = earlier.and_then(|earlier| {
            if earlier.grant.cluster_ca == grant.cluster_ca {
                earlier.ca_changed_at
            } else {
                Some(now)
            }
        });
        let mut state = Self {
            version: FORMAT_VERSION,
            checksum: None,
            shown_key: Some(shown_key),
            place: Place::of(root, &node),
            former_api_urls: BTreeSet::new(),
            flags_changed_at: None,
            settings,
            claim,
            identity_key: identity.public().fingerprint(),
            node,
            control_plane,
            grant,
            client_key: client_key.pem(),
            serving_key: serving_key.pem(),
            renew_at: now + life.mul_f64(0.45 + fastrand::f64() / 10.0),
            received_at: Some(now),
            ca_changed_at,
            callback_port: Some(callback_port),
            superseded: None,
            owes_attestation: false,
        };
        state.checksum = Some(state.checksum_of_credentials());
        match earlier {
            Some(earlier) => state.following(earlier),
            None => state,
        }
    }

    /// Notes what a kubelet that `earlier` set up has yet to take in.
    #[must_use]
    pub fn following(mut self, earlier: &Self) -> Self {
        let has_changed =
            self.api_url() != earlier.api_url() || kubelet::flags(&self) != kubelet::flags(earlier);
        self.flags_changed_at = has_changed.then(Timestamp::now).or(earlier.flags_changed_at);
        self.former_api_urls.clone_from(&earlier.former_api_urls);
        if self.api_url() != earlier.api_url() {
            self.former_api_urls.insert(earlier.api_url());
        }
        self
    }

    pub fn kubelet_renews(&self) -> bool {
        self.grant.client_certificate.is_none()
    }

    /// `None` if the key that is pinned is not known: an earlier release did not note a TPM's.
    pub fn query(&self, root: &Path) -> Option<StatusQuery> {
        let is_in_tpm = self.settings.tpm.as_ref().is_some_and(|tpm| tpm.holds_identity);
        let held = match &self.grant.client_certificate {
            Some(pem) => kubelet::describe(pem.as_bytes()),
            None => kubelet::own_certificate(root, self)
                .and_then(|_| kubelet::certificate_in_place(root)),
        };
        Some(StatusQuery {
            node: self.node.name.clone(),
            identity_key: self.shown_key.or((!is_in_tpm).then_some(self.identity_key))?,
            certificate: held.map(|(fingerprint, _)| fingerprint),
            token_id: self.grant.bootstrap_token.as_ref().map(|token| token.id().into()),
        })
    }

    /// After about a tenth of the time that it has, so that the kubelet's certificates stay long.
    pub fn rejoin_at(&self) -> Option<Timestamp> {
        let time = self.grant.rejoin_by?.duration_since(self.grant.issued_at);
        let jitter = f64::from(self.identity_key.as_bytes()[0]) / 255.0;
        Some(self.received_at? + time.mul_f64(0.08 + jitter / 50.0))
    }

    pub fn load(root: &Path) -> Result<Option<Self>, Error> {
        #[derive(Deserialize)]
        struct Version {
            version: u32,
        }
        let path = root.join(FOLDER).join("state.json");
        let Some(bytes) = files::read(&path)? else { return Ok(None) };
        let problem = match serde_json::from_slice(&bytes) {
            Ok(Version { version }) if version > FORMAT_VERSION => {
                format!("has format version {version}; use a newer agent")
            }
            _ => match serde_json::from_slice(&bytes) {
                Ok(state) => return Ok(Some(state)),
                // Not serde's message, which may quote a key.
                Err(cause) => format!(
                    "is damaged at line {}. Remove that file alone and run `nodeproof-agent join` again",
                    cause.line()
                ),
            },
        };
        Err(Error::Usage(format!("{} {problem}", path.display())))
    }

    /// Those that a verifier last announced, then those that `join` was given.
    pub fn verifiers(&self) -> Vec<SocketAddr> {
        let announced = &self.control_plane.verifiers;
        let given = self.settings.servers.iter().filter(|server| !announced.contains(server));
        announced.iter().chain(given).copied().collect()
    }

    pub fn api_url(&self) -> String {
        if let Some(endpoint) = &self.control_plane.api_endpoint {
            return format!("https://{endpoint}");
        }

        // Rendezvous hashing: nodes spread over the servers, and few move when the list changes.
        let rank = |server: &&SocketAddr| {
            *Fingerprint::of(format!("{} {server}", self.node.name).as_bytes()).as_bytes()
        };
        match (self.control_plane.api_servers.iter().max_by_key(rank), &self.control_plane.api_name)
        {
            (Some(server), Some(name)) => format!("https://{name}:{}", server.port()),
            (Some(server), None) => format!("https://{server}"),
            (None, _) => String::new(),
        }
    }

    /// The settings, trusting also the join CAs that the latest join announced.
    pub fn trusting(&self) -> Settings {
        let pins = [&self.settings.pins[..], &self.grant.join_ca_pins].concat();
        Settings { pins, ..self.settings.clone() }
    }

    /// Of the certificate or the token from the latest join, by this machine's clock.
    pub fn expires_at(&self) -> Timestamp {
        let Grant { issued_at, expires_at, .. } = self.grant;
        self.received_at.map_or(expires_at, |at| at + expires_at.duration_since(issued_at))
    }

    /// After the clock has been set back, nobody knows how much of the life is left.
    fn is_past(&self, time: Timestamp) -> bool {
        let now = Timestamp::now();
        now >= time || self.received_at.is_some_and(|at| now + CLOCK_SLACK < at)
    }

    /// A kubelet that renews its own certificate does so only for as long as its machine keeps joining.
    /// A verifier of an earlier release names no time for that; with a TPM, it is halfway to the
    /// certificate's end.
    pub fn is_due(&self, root: &Path) -> bool {
        if self.owes_attestation || self.is_unsound() {
            return true;
        }
        if !self.kubelet_renews() {
            return self.is_past(self.renew_at);
        }
        let Some(until) = kubelet::own_certificate(root, self) else {
            return self.is_expired(root);
        };
        let halfway = self
            .received_at
            .filter(|_| self.grant.attested)
            .map(|since| since + until.duration_since(since) / 2);
        self.rejoin_at().or(halfway).is_some_and(|time| self.is_past(time))
    }

    pub fn is_expired(&self, root: &Path) -> bool {
        let has_credential =
            self.grant.client_certificate.is_some() || self.grant.bootstrap_token.is_some();
        (!has_credential || Timestamp::now() >= self.expires_at())
            && kubelet::own_certificate(root, self).is_none()
    }

    /// If not, the next renewal would be refused; or, after `nodes forget`, anyone could come first.
    pub fn has_identity(&self, root: &Path) -> Result<bool, Error> {
        let key = saved_identity(&Store::folder(root), &self.settings.cluster, &self.claim)?;
        Ok(key.is_some_and(|key| key.public().fingerprint() == self.identity_key))
    }

    /// Whether a kubelet that starts now will get in. It reads a token only as it starts.
    pub fn is_good_for_a_boot(&self, root: &Path) -> bool {
        match self.grant.bootstrap_token {
            _ if self.is_damaged() => kubelet::is_set_up(root),
            None => !self.is_expired(root),
            Some(_) => {
                !self.is_past(self.renew_at) || kubelet::own_certificate(root, self).is_some()
            }
        }
    }
}

/// The right to write the state and the kubelet's files, held by one process at a time.
pub(crate) struct Store {
    folder: PathBuf,
    _lock: File,
}

impl Store {
    pub fn folder(root: &Path) -> PathBuf {
        root.join(FOLDER)
    }

    /// Makes no folder.
    pub fn lock_if_present(root: &Path) -> Result<Option<Self>, Error> {
        Self::folder(root).is_dir().then(|| Self::lock(root)).transpose()
    }

    pub fn lock(root: &Path) -> Result<Self, Error> {
        let folder = Self::folder(root);
        files::create_folder(&folder, 0o700).map_err(Error::file(&folder))?;
        let lock = File::open(&folder).map_err(Error::file(&folder))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { folder, _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                Err(Error::NotYet("another nodeproof-agent is at work".into()))
            }
            Err(TryLockError::Error(cause)) => Err(Error::file(&folder)(cause)),
        }
    }

    pub fn save(&self, state: &State) -> Result<bool, Error> {
        let json = serde_json::to_vec_pretty(state).expect("the state is a JSON object");
        files::ensure(&self.folder.join("state.json"), &json, files::SECRET)
    }

    /// The identity keys stay, so that the machine can join again as itself.
    pub fn remove_state(&self) -> Result<(), Error> {
        files::remove(&self.folder.join("state.json")).map(drop)
    }

    /// One key per cluster and instance: a disk image that was made from a joined machine gives
    /// each copy a new key, and a mistyped flag never costs the real one.
    pub fn identity(&self, cluster: &ClusterName, claim: &Claim) -> Result<PrivateKey, Error> {
        if let Some(saved) = saved_identity(&self.folder, cluster, claim)? {
            return Ok(saved);
        }
        let (key, path) = (PrivateKey::generate(), identity_path(&self.folder, cluster, claim));
        files::ensure(&path, key.pem().as_bytes(), files::SECRET)?;
        Ok(key)
    }
}

pub(crate) fn saved_identity(
    folder: &Path,
    cluster: &ClusterName,
    claim: &Claim,
) -> Result<Option<PrivateKey>, Error> {
    let path = identity_path(folder, cluster, claim);
    let Some(pem) = files::read(&path)? else { return Ok(None) };
    PrivateKey::from_pem(&String::from_utf8_lossy(&pem)).map(Some).ok_or_else(|| {
        Error::Usage(format!(
            "{} is damaged. Restore it; or remove it, and have an operator run `nodeproof nodes \
             forget {claim}`",
            path.display()
        ))
    })
}

fn identity_path(folder: &Path, cluster: &ClusterName, claim: &Claim) -> PathBuf {
    let owner = Fingerprint::of(format!("{cluster} {claim}").as_bytes()).hex();
    folder.join(format!("identity-{}.key", &owner[..16]))
}
