//! Scaleway Instances. `docs/clouds/scaleway.md` describes the claim's format and what a join
//! proves.

pub mod lookup;
mod profile;

use nodeproof_evidence::scaleway::NAME;
