//! Linode, or Akamai Cloud. `docs/clouds/linode.md` describes the claim's format and what a join
//! proves.

#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "lookup")]
pub mod lookup;

const NAME: &str = "linode";
