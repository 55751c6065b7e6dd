//! OpenStack. `docs/clouds/openstack.md` has the claim's form and what is proved.

#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "lookup")]
mod keystone;
#[cfg(feature = "lookup")]
pub mod lookup;
#[cfg(feature = "lookup")]
mod profile;

const NAME: &str = "openstack";
