//! These tests run each cloud in the registry against its fake.

mod conformance;
mod credentials;
mod evidence;
mod together;

use std::sync::Arc;
use std::time::Duration;

use nodeproof_agent::keys::PrivateKey;
use nodeproof_agent::{AttemptInputs, Listen, Settings, attempt};
use nodeproof_protocol::{Bytes, CloudEvidence, Evidence};
use nodeproof_tests::lab::Lab;
use nodeproof_tests::lab::clouds::*;
use nodeproof_tests::{Caller, Daemon, Host, Machine, Site, reason_of};

/// A scene is a verifier with one group in one fake cloud, all on the loopback of its own lab.
struct Scene {
    site: Site,
    cloud: FakeCloud,
    _lab: Lab,
}

impl Scene {
    fn new(vendor: Arc<dyn Vendor>) -> Self {
        Self::with(vendor, "", "")
    }

    fn with(vendor: Arc<dyn Vendor>, entry_keys: &str, group_keys: &str) -> Self {
        let scene = Self::bare(vendor);
        let credentials = scene.cloud.install_credentials(&scene.site, "credentials");
        scene.configure(&format!("{credentials}, {entry_keys}"), group_keys);
        scene
    }

    fn bare(vendor: Arc<dyn Vendor>) -> Self {
        let _lab = Lab::new();
        Self {
            site: Site::init(&Host::here([127, 0, 0, 1].into()), ""),
            cloud: FakeCloud::start(vendor),
            _lab,
        }
    }

    fn configure(&self, entry_keys: &str, group_keys: &str) {
        let (members, entry) =
            (self.cloud.vendor.traits().members, self.cloud.entry(&self.site, entry_keys));
        self.site.configure(&format!("  - {{name: nodes, cloud: lab, match: {{{members}}}, {group_keys}}}\nclouds:\n  lab: {entry}\n"));
    }

    fn launch(&self, vm: Vm) -> Machine {
        self.cloud.launch(&self.site, vm)
    }

    fn claim(&self, vm: &Vm) -> String {
        self.cloud.vendor.identity(vm)[0].clone()
    }

    /// Launches `count` VMs, and joins them all at once through the agent's library.
    fn storm(&self, count: u32) {
        let join = |vm: Vm| {
            let (cloud, metadata) =
                (self.cloud.vendor.traits().provider.into(), vec![self.cloud.metadata_of(&vm)]);
            let machine = nodeproof_agent::Machine::Cloud { cloud, metadata };
            let settings =
                Settings { machine, listen: Listen::Address(vm.address), ..self.site.settings() };
            let claim = self.claim(&vm).parse().unwrap();
            self.cloud.world().vms.push(vm);
            async move {
                let key = PrivateKey::generate();
                for tries_left in (0..20).rev() {
                    match attempt(settings.servers[0], &settings, &claim, AttemptInputs::only(&key))
                        .await
                    {
                        Ok(_) => return,
                        Err(error) => assert!(error.is_retryable() && tries_left > 0, "{error}"),
                    }
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
            }
        };
        let joins: Vec<_> = (1..=count).map(Vm::new).map(join).collect();
        run(async { tokio::task::JoinSet::from_iter(joins).join_all().await });
    }

    /// Claims to be `vm`, from its address, with the evidence that `sign` makes from the binding.
    /// Returns the reason if the claim is refused.
    fn offer(&self, vm: &Vm, sign: impl FnOnce(&str) -> CloudEvidence) -> Option<String> {
        run(async {
            let mut caller = Caller::hello(&self.site, &self.claim(vm)).await;
            let evidence = Evidence::Cloud(sign(&caller.binding().hex()));
            caller
                .claim(&Host::here(vm.address), evidence)
                .await
                .err()
                .map(|error| reason_of::<()>(Err(error)))
        })
    }

    #[track_caller]
    fn assert_no_secret_is_logged(&self, verifier: &Daemon) {
        let logs = verifier.log() + &self.site.audit_text();
        assert!(!logs.contains("s3cret"), "{logs}");
    }
}

/// Runs `work` on this thread, because this thread is in the lab's network namespace.
pub fn run<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

fn from_base64(text: &str) -> CloudEvidence {
    CloudEvidence { signed: Some(Bytes::try_from(text.replace('\n', "")).unwrap()), document: None }
}
