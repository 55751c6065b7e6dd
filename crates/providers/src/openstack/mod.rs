//! OpenStack. `docs/clouds/openstack.md` describes the claim's format and what a join proves.

mod keystone;
pub mod lookup;
mod profile;

use nodeproof_evidence::openstack::NAME;
