//! This module reads kube-apiserver's audit log to find the credentials that nodes used.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use nodeproof_decision::Exemptions;
use nodeproof_protocol::Fingerprint;
use nodeproof_protocol::message::Node;
use nodeproof_system::Error;
use serde::Deserialize;

/// Kubernetes 1.32 and later identify a client certificate under this key in the user's `extra`.
const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";

const TOKEN_USER: &str = "system:bootstrap:";

#[derive(Default)]
pub struct Uses {
    events: u64,
    credentials: usize,
    /// Uses are grouped by certificate (`None` for a token), and then by node.
    unexplained: HashMap<Option<Fingerprint>, BTreeMap<String, Use>>,
}

struct Use {
    count: u64,
    last: String,
    source: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Event {
    #[serde(rename = "auditID")]
    _id: serde::de::IgnoredAny,
    #[serde(default)]
    user: User,
    #[serde(default, rename = "sourceIPs")]
    sources: Vec<String>,
    #[serde(default)]
    request_received_timestamp: String,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct User {
    username: String,
    extra: HashMap<String, Vec<String>>,
}

impl Uses {
    pub fn read(paths: &[PathBuf], exemptions: &Exemptions) -> Result<Self, Error> {
        let mut uses = Self::default();
        for path in paths {
            let lines: Box<dyn BufRead> = match path == "-" {
                true => Box::new(io::stdin().lock()),
                false => Box::new(BufReader::new(
                    File::open(path).map_err(|cause| Error::file(path, cause))?,
                )),
            };
            uses.read_one(path, lines, exemptions)?;
        }
        uses.credentials = uses.unexplained.values().map(BTreeMap::len).sum();
        Ok(uses)
    }

    /// Reads one audit log. An unparsable line is an error, because it could be the line that shows
    /// an unknown credential.
    pub fn read_one(
        &mut self,
        path: &Path,
        mut lines: impl BufRead,
        exemptions: &Exemptions,
    ) -> Result<(), Error> {
        let (mut line, before) = (Vec::new(), self.events);
        for number in 1u64.. {
            line.clear();
            if lines.read_until(b'\n', &mut line).map_err(|cause| Error::file(path, cause))? == 0 {
                break;
            }
            let text = nodeproof_system::text::decode(&line);
            let json = text.trim().as_bytes();
            match serde_json::from_slice(json) {
                Ok(event) => self.add(event, exemptions),
                // The API server may still be writing the last line.
                Err(cause) if json.is_empty() || cause.is_eof() && !line.ends_with(b"\n") => {}
                Err(_) => {
                    return Err(Error::file(
                        path,
                        format!(
                            "line {number} is not an event of kube-apiserver's audit log. It must be in JSON, and unpacked: zcat FILE | nodeproof ... --api-audit-log -"
                        ),
                    ));
                }
            }
        }
        if self.events == before {
            Err(Error::file(path, "there is no event in it"))
        } else {
            Ok(())
        }
    }

    fn add(
        &mut self,
        Event { user, mut sources, request_received_timestamp: last, .. }: Event,
        exemptions: &Exemptions,
    ) {
        self.events += 1;
        let node = user
            .username
            .strip_prefix(Node::USER_PREFIX)
            .filter(|name| !exemptions.is_control_plane(name));
        let Some(name) =
            node.or(Some(user.username.as_str()).filter(|name| name.starts_with(TOKEN_USER)))
        else {
            return;
        };
        let id =
            user.extra.get(CREDENTIAL_ID).and_then(|ids| ids.first()?.strip_prefix("X509SHA256="));
        let by_node = self
            .unexplained
            .entry(id.and_then(|hex| Fingerprint::from_hex(hex.as_bytes())))
            .or_default();
        let count = 1 + by_node.get(name).map_or(0, |earlier| earlier.count);
        // Only the last source IP is reliable. The others come from headers that the caller sets.
        by_node.insert(name.into(), Use { count, last, source: sources.pop().unwrap_or_default() });
    }

    /// Marks a certificate as one that nodeproof issued or adopted.
    pub fn explain(&mut self, certificate: Fingerprint) {
        self.unexplained.remove(&Some(certificate));
    }

    pub fn explain_token(&mut self, id: &str) {
        self.unexplained.get_mut(&None).map(|users| users.remove(&format!("{TOKEN_USER}{id}")));
    }

    pub fn summary(&self) -> String {
        format!(
            "Events of the API server: {}; credentials of nodes in them: {}.",
            self.events, self.credentials
        )
    }

    /// Returns each node that used an unknown credential, with a description of that use.
    pub fn unexplained(self) -> impl Iterator<Item = (String, String)> {
        let mut all = Vec::new();
        for (certificate, by_node) in self.unexplained {
            let what = certificate.map_or("a token that this log does not issue, or a certificate that Kubernetes before 1.32 does not name".into(), |hash| {
                format!("the certificate {hash}, which this log neither issues nor adopts")
            });
            all.extend(by_node.into_iter().map(|(node, Use { count, last, source })| {
                (node, format!("it used {what}; events: {count}, the last at {last} from {source}"))
            }));
        }
        all.sort();
        all.into_iter()
    }
}
