//! Hetzner Cloud. `docs/clouds/hetzner.md` describes the claim's format and what a join proves.

pub mod lookup;

use nodeproof_evidence::hetzner::NAME;
