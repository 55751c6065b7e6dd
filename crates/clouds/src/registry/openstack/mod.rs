//! OpenStack. `docs/clouds/openstack.md` describes the claim's format and what a join proves.

#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "lookup")]
mod keystone;
#[cfg(feature = "lookup")]
pub mod lookup;
#[cfg(feature = "lookup")]
mod profile;

const NAME: &str = "openstack";
