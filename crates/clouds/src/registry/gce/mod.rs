//! Google Compute Engine. `docs/clouds/gce.md` describes the claim's format and what a join proves.

#[cfg(feature = "lookup")]
mod credentials;
#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "lookup")]
mod identity;
#[cfg(feature = "lookup")]
mod instance;
#[cfg(feature = "lookup")]
pub mod lookup;
#[cfg(feature = "lookup")]
mod rs256;

const NAME: &str = "gce";
const METADATA_FLAVOR: &[(&str, &str)] = &[("metadata-flavor", "Google")];
