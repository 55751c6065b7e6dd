//! DigitalOcean. `docs/clouds/digitalocean.md` has the claim's form and what is proved.

#[cfg(feature = "evidence")]
pub mod evidence;
#[cfg(feature = "lookup")]
pub mod lookup;

const NAME: &str = "digitalocean";
