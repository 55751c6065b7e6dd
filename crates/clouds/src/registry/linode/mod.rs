//! Linode, or Akamai Cloud. `docs/clouds/linode.md` has the claim's form and what is proved.

#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "lookup")]
pub mod lookup;

const NAME: &str = "linode";
