//! DigitalOcean. `docs/clouds/digitalocean.md` describes the claim's format and what a join proves.

pub mod lookup;

use nodeproof_evidence::digitalocean::NAME;
