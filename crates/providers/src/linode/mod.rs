//! Linode, or Akamai Cloud. `docs/clouds/linode.md` describes the claim's format and what a join
//! proves.

pub mod lookup;

use nodeproof_evidence::linode::NAME;
