//! What a running verifier needs to know about a config that may have changed.

use nodeproof_protocol::Fingerprint;

use crate::file::Pkcs11;
use crate::{Config, KeyLocation, Method};

impl Config {
    /// Returns a hash that changes with the file, the boot policies and TPM roots that it names, and
    /// the CA files.
    pub fn fingerprint(&self) -> Fingerprint {
        let cas = [&self.paths.join_ca, &self.paths.cluster_ca];
        let ca_files = cas.into_iter().flat_map(|ca| [&ca.cert, &ca.key]);
        // A CA may be kept elsewhere. If a file is needed and missing, loading the CA says so.
        let ca_files =
            ca_files.map(|path| Fingerprint::of(&std::fs::read(path).unwrap_or_default()));
        let all = [self.hash, Fingerprint::of(&self.terms().to_json())].into_iter().chain(ca_files);
        Fingerprint::of(&Vec::from_iter(all.flat_map(|hash| *hash.as_bytes())))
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
                self.paths
                    .inventory
                    .as_ref()
                    .zip(next.paths.inventory.as_ref())
                    .is_some_and(|(before, after)| before != after),
            ),
            ("ledger", differs!(c => &c.paths.ledger)),
            ("audit", differs!(c => (&c.audit, &c.paths.audit, &c.paths.audit_key))),
            ("log", differs!(c => (c.log_format, c.log_level))),
            ("cluster_ca.pkcs11", differs!(c => c.pkcs11())),
            ("kubernetes", differs!(c => c.kubernetes.is_some())),
            ("kubernetes.kubeconfig", differs!(c => c.kubernetes.as_ref().map(|k| &k.kubeconfig))),
            ("kubernetes.namespace", differs!(c => c.kubernetes.as_ref().map(|k| &k.namespace))),
            ("kubernetes.ledger", differs!(c => c.has_ledger_in_cluster())),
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
