//! Stores the agent's state between runs, under `var/lib/nodeproof`. The serialized form is a
//! stored format: add only optional fields, or raise the version and migrate.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use nodeproof_protocol::message::{ControlPlane, Grant, Node};
use nodeproof_protocol::{Claim, ClusterName, Fingerprint};
use serde::{Deserialize, Serialize};

use crate::keys::PrivateKey;
use crate::place::HostIdentity;
use crate::{Error, Settings, files};

const FORMAT_VERSION: u32 = 1;
const DIRECTORY: &str = "var/lib/nodeproof";

/// Holds the result of the latest join. It does not implement `Debug` because it contains the
/// kubelet's keys.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct State {
    pub version: u32,
    pub settings: Settings,
    pub claim: Claim,
    /// This is the fingerprint of the identity key file that the join used.
    pub identity_key: Fingerprint,
    pub node: Node,
    pub control_plane: ControlPlane,
    pub grant: Grant,
    pub client_key: String,
    pub serving_key: String,
    /// This time and the next two use this machine's clock, so that a machine whose clock runs
    /// ahead does not renew in a loop.
    pub renew_at: Timestamp,
    pub received_at: Timestamp,
    /// Records when a renewal last changed the CA bundle, which a running kubelet does not reload.
    pub ca_changed_at: Option<Timestamp>,
    pub callback_port: u16,
    /// Identifies the certificate that the kubelet had when it was given a token to replace that
    /// certificate.
    pub superseded: Option<Fingerprint>,
    /// This is true if an attested machine started a join, at boot for example, and did not finish
    /// it. Renewal is then due immediately.
    pub owes_attestation: bool,
    /// Identifies the identity key that the verifier has registered, which may be a key in the TPM.
    #[serde(default)]
    pub shown_key: Option<Fingerprint>,
    #[serde(default)]
    pub place: HostIdentity,
    /// The kubelet was given these API URLs earlier, so they may still be in a kubeconfig that it
    /// wrote.
    #[serde(default)]
    pub former_api_urls: BTreeSet<String>,
    /// Records when the API's address or the kubelet's flags last changed, which a running kubelet
    /// does not notice.
    #[serde(default)]
    pub flags_changed_at: Option<Timestamp>,
    /// See [`Self::checksum_of_credentials`].
    #[serde(default)]
    pub checksum: Option<Fingerprint>,
    /// A verifier announced these CA pins and then withdrew them. They are not trusted, although the
    /// flags of `join`, which a rotation cannot change, may still have them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retired_pins: Vec<Fingerprint>,
}

/// What one join gives the agent.
pub struct Joined {
    pub node: Node,
    pub control_plane: ControlPlane,
    pub callback_port: u16,
    pub grant: Grant,
    /// This is the fingerprint of the identity key that was presented to the verifier.
    pub shown_key: Fingerprint,
    pub client_key: PrivateKey,
    pub serving_key: PrivateKey,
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
        // Renewal is due at about half the lifetime, with jitter, so that nodes that joined
        // together do not renew together.
        let (now, life) = (Timestamp::now(), grant.expires_at.duration_since(grant.issued_at));
        let ca_changed_at = earlier.and_then(|earlier| {
            if earlier.grant.cluster_ca == grant.cluster_ca {
                earlier.ca_changed_at
            } else {
                Some(now)
            }
        });
        let known =
            earlier.iter().flat_map(|old| old.retired_pins.iter().chain(&old.grant.join_ca_pins));
        let is_withdrawn =
            |pin: &&_| !grant.join_ca_pins.is_empty() && !grant.join_ca_pins.contains(pin);
        let retired_pins = known.filter(is_withdrawn).copied().collect();
        let mut state = Self {
            version: FORMAT_VERSION,
            retired_pins,
            checksum: None,
            shown_key: Some(shown_key),
            place: HostIdentity::of(root, &node),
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
            received_at: now,
            ca_changed_at,
            callback_port,
            superseded: None,
            owes_attestation: false,
        };
        state.checksum = Some(state.checksum_of_credentials());
        match earlier {
            Some(earlier) => state.with_changes_since(earlier),
            None => state,
        }
    }

    pub fn kubelet_renews(&self) -> bool {
        self.grant.client_certificate.is_none()
    }

    /// Returns when to join again: after about a tenth of the time until `rejoin_by`. The kubelet's
    /// certificates cannot outlast that deadline, so joining early keeps their lifetimes long.
    pub fn rejoin_at(&self) -> Option<Timestamp> {
        let time = self.grant.rejoin_by?.duration_since(self.grant.issued_at);
        let jitter = f64::from(self.identity_key.as_bytes()[0]) / 255.0;
        Some(self.received_at + time.mul_f64(0.08 + jitter / 50.0))
    }

    pub fn load(root: &Path) -> Result<Option<Self>, Error> {
        #[derive(Deserialize)]
        struct Version {
            version: u32,
        }
        let path = root.join(DIRECTORY).join("state.json");
        let Some(bytes) = files::read(&path)? else { return Ok(None) };
        let problem = match serde_json::from_slice(&bytes) {
            Ok(Version { version }) if version > FORMAT_VERSION => {
                format!("has format version {version}; use a newer agent")
            }
            _ => match serde_json::from_slice(&bytes) {
                Ok(state) => return Ok(Some(state)),
                // serde's message is not shown, because it may quote a private key.
                Err(cause) => format!(
                    "is damaged at line {}. Remove that file alone and run `nodeproof-agent join` again",
                    cause.line()
                ),
            },
        };
        Err(Error::Usage(format!("{} {problem}", path.display())))
    }

    /// Returns the verifier addresses that were last announced, followed by the addresses given to
    /// `join`.
    pub fn verifiers(&self) -> Vec<SocketAddr> {
        let announced = &self.control_plane.verifiers;
        let given = self.settings.servers.iter().filter(|server| !announced.contains(server));
        announced.iter().chain(given).copied().collect()
    }

    pub fn api_url(&self) -> String {
        if let Some(endpoint) = &self.control_plane.api_endpoint {
            return format!("https://{endpoint}");
        }

        match (
            self.control_plane.api_servers.iter().max_by_key(|server| self.rank(server)),
            &self.control_plane.api_name,
        ) {
            (Some(server), Some(name)) => format!("https://{name}:{}", server.port()),
            (Some(server), None) => format!("https://{server}"),
            (None, _) => String::new(),
        }
    }

    /// Rendezvous hashing spreads nodes over servers, and moves few nodes when the list changes.
    pub fn rank(&self, server: &SocketAddr) -> [u8; 32] {
        *Fingerprint::of(format!("{} {server}", self.node.name).as_bytes()).as_bytes()
    }

    /// Returns the settings with the CA pins that the latest join announced added to them.
    pub fn trusting(&self) -> Settings {
        let mut pins = [&self.settings.pins[..], &self.grant.join_ca_pins].concat();
        pins.retain(|pin| !self.retired_pins.contains(pin));
        Settings { pins, ..self.settings.clone() }
    }

    /// Compares the CA pins as well as the name, because a cluster that was rebuilt under its old name
    /// has a new join CA.
    pub fn is_same_cluster(&self, other: &Settings) -> bool {
        let mut known =
            self.settings.pins.iter().chain(&self.grant.join_ca_pins).chain(&self.retired_pins);
        self.settings.cluster == other.cluster && known.any(|pin| other.pins.contains(pin))
    }

    /// Returns when the certificate or token from the latest join expires, by this machine's clock.
    pub fn expires_at(&self) -> Timestamp {
        let Grant { issued_at, expires_at, .. } = self.grant;
        self.received_at + expires_at.duration_since(issued_at)
    }

    /// Returns the claim of the latest join, if `claim` is this same machine under a new name.
    pub(crate) fn renamed_from(&self, root: &Path, claim: &Claim) -> Option<&Claim> {
        let are_names =
            matches!((&self.claim, claim), (Claim::Inventory { .. }, Claim::Inventory { .. }));
        (are_names && self.place.is_this_machine(root)).then_some(&self.claim)
    }

    /// Returns whether the identity key of the latest join is still on disk. Without that key the
    /// next renewal would be refused, and after `nodes forget` another caller could register first.
    pub fn has_identity(&self, root: &Path) -> Result<bool, Error> {
        let key = saved_identity(&Store::directory(root), &self.settings.cluster, &self.claim)?;
        Ok(key.is_some_and(|key| key.public().fingerprint() == self.identity_key))
    }
}

/// Holds the lock that lets one process at a time write the state and the kubelet's files.
pub(crate) struct Store {
    directory: PathBuf,
    _lock: File,
}

impl Store {
    pub fn directory(root: &Path) -> PathBuf {
        root.join(DIRECTORY)
    }

    /// Takes the lock only if the state directory exists, and never creates the directory.
    pub fn lock_if_present(root: &Path) -> Result<Option<Self>, Error> {
        Self::directory(root).is_dir().then(|| Self::lock(root)).transpose()
    }

    pub fn lock(root: &Path) -> Result<Self, Error> {
        let directory = Self::directory(root);
        files::create_directory(&directory, 0o700).map_err(Error::file(&directory))?;
        let lock = File::open(&directory).map_err(Error::file(&directory))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { directory, _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                Err(Error::NotYet("another nodeproof-agent is running".into()))
            }
            Err(TryLockError::Error(cause)) => Err(Error::file(&directory)(cause)),
        }
    }

    pub fn save(&self, state: &State) -> Result<bool, Error> {
        let json = serde_json::to_vec_pretty(state).expect("the state is a JSON object");
        files::ensure(&self.directory.join("state.json"), &json, files::SECRET)
    }

    /// Removes the state file but keeps the identity keys, so that the machine can join again with
    /// the same identity.
    pub fn remove_state(&self) -> Result<(), Error> {
        files::remove(&self.directory.join("state.json")).map(drop)
    }

    /// Loads or creates the identity key. There is one key per cluster and instance, so each
    /// machine made from a joined machine's disk image gets a new key, and a mistyped flag never
    /// overwrites the real key.
    /// A machine that was only renamed keeps the key of its `former` claim.
    pub fn identity(
        &self,
        cluster: &ClusterName,
        claim: &Claim,
        former: Option<&Claim>,
    ) -> Result<PrivateKey, Error> {
        if let Some(saved) = saved_identity(&self.directory, cluster, claim)? {
            return Ok(saved);
        }
        let former =
            former.map(|former| saved_identity(&self.directory, cluster, former)).transpose()?;
        let (key, path) = (
            former.flatten().unwrap_or_else(PrivateKey::generate),
            identity_path(&self.directory, cluster, claim),
        );
        files::ensure(&path, key.pem().as_bytes(), files::SECRET)?;
        Ok(key)
    }
}

pub(crate) fn saved_identity(
    directory: &Path,
    cluster: &ClusterName,
    claim: &Claim,
) -> Result<Option<PrivateKey>, Error> {
    let path = identity_path(directory, cluster, claim);
    let Some(pem) = files::read(&path)? else { return Ok(None) };
    PrivateKey::from_pem(&String::from_utf8_lossy(&pem)).map(Some).ok_or_else(|| {
        Error::Usage(format!(
            "{} is damaged. Restore it; or remove it, and have an operator run `nodeproof nodes \
             forget {claim}`",
            path.display()
        ))
    })
}

fn identity_path(directory: &Path, cluster: &ClusterName, claim: &Claim) -> PathBuf {
    let owner = Fingerprint::of(format!("{cluster} {claim}").as_bytes()).hex();
    directory.join(format!("identity-{}.key", &owner[..16]))
}
