//! Google Compute Engine. `docs/clouds/gce.md` describes the claim's format and what a join proves.

mod credentials;
mod host;
mod identity;
mod instance;
pub mod lookup;
mod rs256;

use nodeproof_evidence::gce::{METADATA_FLAVOR, NAME};
