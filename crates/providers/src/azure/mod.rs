//! Microsoft Azure. `docs/clouds/azure.md` describes the claim's format and what a join proves.

mod credentials;
mod document;
pub mod lookup;
mod repository;
mod transport;
mod vm;

use nodeproof_evidence::azure::{METADATA_HEADER, NAME, instance, nonce};
