//! Everything that serves requests under one config. A reload replaces it whole, so a connection
//! never sees parts of two configs.

use std::sync::Arc;

use axum::Router;
use futures_util::future::OptionFuture;
use nodeproof_config::Config;
use nodeproof_pki::{Authorities, Authority};
use nodeproof_protocol::attestation::ALPN;
use nodeproof_system::Error;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::webhooks::Webhooks;
use super::{api, monitoring};
use crate::background;
use crate::kops::{Kops, warn_of_expiry};
use crate::verifier::Verifier;

/// Holds what serves new connections.
pub type Current = watch::Sender<Arc<Shared>>;

pub struct Shared {
    pub verifier: Arc<Verifier>,
    pub tls: TlsAcceptor,
    pub routes: Router,
    pub webhooks: Option<Webhooks>,
    pub kops: Option<(Kops, Router)>,
    /// Every task that may still write an audit record.
    pub tasks: TaskTracker,
    /// This is cancelled when the verifier stops accepting connections.
    pub draining: CancellationToken,
    /// This is cancelled when the grace period ends.
    pub stopping: CancellationToken,
}

/// The listeners' certificates and settings. Loading them can fail, so that comes first.
pub struct ListenerSettings {
    tls: TlsAcceptor,
    webhooks: Option<(nodeproof_config::Webhooks, TlsAcceptor)>,
    pub kops: Option<Kops>,
}

impl ListenerSettings {
    pub async fn open(config: &Config, authorities: &Authorities) -> Result<Self, Error> {
        let tls_for = |ca: &Arc<Authority>, name, protocols: &[&[u8]]| {
            let tls = nodeproof_pki::server_config(ca.clone(), name, config.validity)
                .map_err(|problem| Error::Usage(format!("the join CA: {problem}")))?;
            let mut tls = Arc::unwrap_or_clone(tls);
            tls.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
            Ok::<_, Error>(TlsAcceptor::from(Arc::new(tls)))
        };
        let webhooks = config.kubernetes.as_ref().and_then(|section| section.webhooks.clone());
        let with_tls = |hooks: nodeproof_config::Webhooks| {
            tls_for(&authorities.webhooks, hooks.address.ip().to_string(), &[])
                .map(|tls| (hooks, tls))
        };
        Ok(Self {
            tls: tls_for(
                &authorities.join,
                config.policy.cluster.verifier_name(),
                &[ALPN, b"http/1.1", b"http/1.0"],
            )?,
            webhooks: webhooks.map(with_tls).transpose()?,
            kops: Kops::open(config).await?,
        })
    }
}

impl Shared {
    pub fn new(
        ListenerSettings { tls, webhooks, kops }: ListenerSettings,
        verifier: Verifier,
        earlier: Option<&Self>,
    ) -> Self {
        let lifecycle = |earlier: &Self| {
            (earlier.tasks.clone(), earlier.draining.clone(), earlier.stopping.clone())
        };
        let (tasks, draining, stopping) = earlier.map(lifecycle).unwrap_or_default();
        let webhooks = webhooks.zip(verifier.enforcer.clone());
        Self {
            webhooks: webhooks
                .map(|((settings, tls), enforcer)| Webhooks::new(settings, tls, enforcer)),
            kops: kops.map(|kops| (kops, super::kops::routes())),
            verifier: verifier.into(),
            routes: api::routes().merge(monitoring::routes()),
            tls,
            tasks,
            draining,
            stopping,
        }
    }

    async fn run_background(&self, until: &CancellationToken) {
        let Self { verifier, kops, .. } = self;
        let for_kops = kops.as_ref().map(async |(kops, _)| {
            let follow = verifier.cluster().map(|cluster| kops.follow_controller(cluster));
            tokio::join!(warn_of_expiry(verifier), OptionFuture::from(follow))
        });
        tokio::join!(
            Box::pin(background::run(verifier, until)),
            until.run_until_cancelled(OptionFuture::from(for_kops))
        );
    }
}

/// Runs the background tasks of one config at a time, so that no two controllers work against each
/// other.
pub async fn run_background(current: &Current, stopping: &CancellationToken) {
    let mut changes = current.subscribe();
    let (audit_tasks, recovery) = {
        let verifier = &changes.borrow().verifier;
        (verifier.audit_tasks.clone(), verifier.recovery.clone())
    };
    let of_each_config = async {
        while !stopping.is_cancelled() {
            let (shared, until) = (changes.borrow_and_update().clone(), stopping.child_token());
            let end_at_reload = async {
                until.run_until_cancelled(changes.changed()).await;
                until.cancel();
            };
            tokio::join!(Box::pin(shared.run_background(&until)), end_at_reload);
        }
    };
    tokio::join!(
        of_each_config,
        Box::pin(background::run_lasting(&audit_tasks, &recovery, stopping))
    );
}
