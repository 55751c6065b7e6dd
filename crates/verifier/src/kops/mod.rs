//! Serving stock kOps nodes. `call` is one request from top to bottom; as in a join, it fetches
//! facts for `decision` and acts on what comes back.

mod call;
mod configs;
mod hosts;
mod pki;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use nodeproof_agent::trust::crypto_provider;
use nodeproof_kops::callback::Dialer;

pub use self::call::Call;
use self::configs::Configs;
pub use self::hosts::Hosts;
pub use self::pki::Pki;
pub use self::upkeep::{expiring, note_registration, warn_of_expiry};
use crate::Error;
use crate::config::{self, Config};

/// What is left of nodeup's 15 seconds after the longest hold.
const CALLBACK_TIMEOUT: Duration = Duration::from_millis(2500);

pub struct Kops {
    pub settings: config::Kops,
    pub pki: Pki,
    pub configs: Configs,
    dialer: Dialer,
}

impl Kops {
    /// `None` if the config has no `kops` section.
    pub async fn open(config: &Config) -> Result<Option<Self>, Error> {
        let Some(settings) = config.kops.clone() else { return Ok(None) };
        let cluster = config.policy.cluster.clone();
        let dialer = Dialer {
            cluster,
            crypto: Arc::new(crypto_provider()),
            timeout: CALLBACK_TIMEOUT.min(config.callback_timeout),
        };
        let pki = Pki::load(&settings, &dialer.own_name())?;
        Ok(Some(Self {
            configs: Configs::new(config, &settings, &pki).await?,
            settings,
            pki,
            dialer,
        }))
    }
}
