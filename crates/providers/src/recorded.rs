//! Recorded replies of the real clouds, for tests. They are kept beside the checkout, in
//! `../shared/recorded`, since they have their own licences. The addresses in them belong to other
//! people, so no test dials one.

use std::path::{Path, PathBuf};

use nodeproof_decision::{LookupResult, State};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::lookup::{Reply, Server};

pub struct Recorded(pub PathBuf);

impl Recorded {
    /// Returns `None`, which skips the test, only if `shared` is missing. A file that has moved
    /// fails the test.
    pub fn of(cloud: &str) -> Option<Self> {
        let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
        if !shared.exists() {
            eprintln!("skipped: there is no ../shared");
            return None;
        }
        Some(Self(shared.join("recorded").join(cloud)))
    }

    pub fn bytes(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.0.join(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
    }

    pub fn reply(&self, status: u16, file: &str) -> Reply {
        Reply::of(status, self.bytes(file))
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> T {
        self.reply(200, file).json().unwrap_or_else(|error| panic!("{file}: {error}"))
    }
}

/// Returns everything that the `decision` crate learns about a server, so that a test can compare
/// it in one assertion.
pub fn summary_of_server(server: Option<Server>) -> Value {
    summary(server.expect("the server has no claim").lookup("own"))
}

pub fn summary(lookup: LookupResult) -> Value {
    let LookupResult::Found(found) = lookup else { return format!("{lookup:?}").into() };
    assert!(found.unknown_facts.is_empty());
    json!({
        "id": found.id.to_string(),
        "state": match found.state {
            State::Running => "running".into(),
            State::Other(word) => format!("not running: {word}"),
        },
        "started": found.started,
        "launched": found.launched,
        "primary": found.primary_addresses,
        "other": found.other_addresses,
        "names": found.dns_names,
        "provider_id": found.provider_id,
        "facts": found.facts,
    })
}
