//! Serves kOps nodes. `call` follows one request from start to end; as in a join, it fetches facts
//! for `decision` and acts on the result.

mod configs;

mod expiry;

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use nodeproof_decision::kops::KopsRules;
use nodeproof_kops::callback::Dialer;
use nodeproof_kops::controller::Controller;
use nodeproof_kubernetes::Cluster;
use nodeproof_system::tls::crypto_provider;

use self::configs::Configs;
pub use self::expiry::{expiring, warn_of_expiry};
use nodeproof_config::Config;
use nodeproof_config::yaml::Source;
use nodeproof_pki::kops::Pki;
use nodeproof_system::{Error, LastError};

/// This is what remains of nodeup's 15-second timeout after the longest `kops.hold`.
const CALLBACK_TIMEOUT: Duration = Duration::from_millis(2500);

const FOLLOW_EVERY: Duration = Duration::from_secs(10);

pub struct Kops {
    pub settings: nodeproof_config::Kops,
    served: RwLock<Arc<Served>>,
    pub configs: Configs,
    pub dialer: Dialer,
}

/// The settings that `kops update cluster` can extend: the nodes' roles, and the kinds of
/// certificate.
pub struct Served {
    pub rules: KopsRules,
    pub pki: Pki,
}

impl Kops {
    /// Returns `None` if the config has no `kops` section.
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
            served: RwLock::new(Arc::new(Served { rules: settings.rules.clone(), pki })),
            settings,
            dialer,
        }))
    }

    pub fn served(&self) -> Arc<Served> {
        self.served.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Polls kops-controller's config, so that the verifier serves the roles and certificates named
    /// there in addition to those in its own config.
    pub async fn follow_controller(&self, cluster: &Cluster) {
        let (mut followed, mut last_error) = (None, LastError::default());
        loop {
            if let Some(problem) = last_error.if_new(self.follow(cluster, &mut followed).await) {
                tracing::warn!("cannot follow kops-controller's config: {problem}");
            }
            tokio::time::sleep(FOLLOW_EVERY).await;
        }
    }

    /// Applies kops-controller's config if it differs from `followed`, the text that was last
    /// applied.
    pub async fn follow(
        &self,
        cluster: &Cluster,
        followed: &mut Option<String>,
    ) -> Result<(), Error> {
        let text = cluster.kops_controller_config().await?;
        if text == *followed {
            return Ok(());
        }
        let mut settings = self.settings.clone();
        if let Some(text) = &text {
            let source = Source::new("kube-system/kops-controller".as_ref(), text.clone());
            let controller = Controller::new(source.parse()?)
                .map_err(|cause| Error::file(&source.path, cause))?;
            let roles = controller.setting("nodesroles").as_array().into_iter().flatten();
            settings.rules.roles.extend(roles.filter_map(|role| Some(role.as_str()?.into())));
            settings.kinds.extend(controller.server.kinds);
        }
        let served =
            Served { pki: Pki::load(&settings, &self.dialer.own_name())?, rules: settings.rules };
        *self.served.write().unwrap_or_else(PoisonError::into_inner) = served.into();
        *followed = text;
        Ok(())
    }
}
