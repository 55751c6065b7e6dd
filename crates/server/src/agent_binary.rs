//! The agent that is packaged with the verifier. `nodeproof adopt` has nodes download it from the join
//! port, so that no web server and no image registry is needed. The node checks its checksum.

use std::sync::LazyLock;

use axum::body::Bytes;
use nodeproof_protocol::Fingerprint;

pub const PATH: &str = "/v1/agent";

/// It is read at the first download, and all later downloads share that copy.
pub static BYTES: LazyLock<Option<Bytes>> = LazyLock::new(|| read().map(Bytes::from));

/// Its checksum, and its architecture as Kubernetes names it.
pub(crate) static DESCRIPTION: LazyLock<Option<(Fingerprint, String)>> = LazyLock::new(|| {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    Some((Fingerprint::of(&read()?), architecture.into()))
});

fn read() -> Option<Vec<u8>> {
    let prefix = std::env::current_exe().ok()?.parent()?.parent()?.to_owned();
    std::fs::read(prefix.join("lib/nodeproof/nodeproof-agent")).ok()
}
