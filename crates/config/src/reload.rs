//! What a running verifier needs to know about a config that may have changed.

use std::path::PathBuf;

use nodeproof_protocol::Fingerprint;

use crate::file::Pkcs11;
use crate::{Config, KeyLocation, Kubernetes, Method};

impl Config {
    /// Returns every file that a verifier reads to put this config in force, apart from the inventory.
    pub fn watched_files(&self) -> Vec<PathBuf> {
        let cas = [&self.paths.join_ca, &self.paths.cluster_ca]
            .into_iter()
            .flat_map(|ca| [&ca.cert, &ca.key]);
        self.files.iter().chain(cas).cloned().collect()
    }

    /// Returns a hash that changes with those files, and with the policy and the mode.
    pub fn fingerprint(&self) -> Fingerprint {
        // A CA may be kept elsewhere. If a file is needed and missing, loading the CA says so.
        let files = self
            .watched_files()
            .into_iter()
            .skip(1)
            .map(|path| std::fs::read(path).unwrap_or_default());
        let mode = self.kubernetes.as_ref().map_or("", Kubernetes::mode);
        let all =
            files.chain([self.terms().to_json(), mode.into()]).map(|part| Fingerprint::of(&part));
        Fingerprint::of(&Vec::from_iter(all.chain([self.hash]).flat_map(|hash| *hash.as_bytes())))
    }

    /// Returns the first key that differs in `next` and takes effect only at a restart. These keys
    /// say where the verifier listens, what it stores where, and which cluster it serves.
    pub fn needs_restart_for(&self, next: &Self) -> Option<&'static str> {
        macro_rules! differs {
            ($config:ident => $value:expr) => {{
                let [before, after] = [self, next].map(|$config| $value);
                before != after
            }};
        }
        let keys = [
            ("cluster", differs!(c => &c.policy.cluster)),
            ("listen", differs!(c => c.listen)),
            ("monitoring.listen", differs!(c => c.monitoring)),
            ("callback.port", differs!(c => c.policy.callback_port)),
            ("state_dir", differs!(c => &c.paths.state)),
            (
                "inventory",
                self.has_inventory()
                    && next.has_inventory()
                    && differs!(c => (&c.paths.inventory, &c.paths.inventory_command)),
            ),
            ("ledger", differs!(c => &c.paths.ledger)),
            ("audit", differs!(c => (&c.audit, &c.paths.audit, &c.paths.audit_key))),
            ("log", differs!(c => (c.log_format, c.log_level))),
            ("cluster_ca.pkcs11", differs!(c => c.pkcs11())),
            ("kubernetes", differs!(c => c.kubernetes.is_some())),
            ("kubernetes.kubeconfig", differs!(c => c.kubernetes.as_ref().map(|k| &k.kubeconfig))),
            ("kubernetes.namespace", differs!(c => c.kubernetes.as_ref().map(|k| &k.namespace))),
            ("kubernetes.agentless", differs!(c => c.is_agentless)),
            ("kubernetes.ledger", differs!(c => c.has_ledger_in_cluster())),
            ("kubernetes.resources", differs!(c => c.has_resources())),
            (
                "kubernetes.webhooks.listen",
                differs!(c => c.kubernetes.as_ref().and_then(|k| Some(k.webhooks.as_ref()?.listen))),
            ),
            ("kops.listen", differs!(c => c.kops.as_ref().map(|kops| kops.listen))),
        ];
        keys.into_iter().find_map(|(key, differs)| differs.then_some(key))
    }

    fn pkcs11(&self) -> Option<&Pkcs11> {
        match &self.issuing.method {
            Method::Direct(KeyLocation::Pkcs11(place)) => Some(place),
            _ => None,
        }
    }
}
