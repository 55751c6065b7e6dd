//! The checks of the audit log, its key, and where it is sent.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use nodeproof_audit::{Role, SignedChain, Signer, Sources};
use nodeproof_config::Config;
use nodeproof_ledger::Ledger;
use nodeproof_server::audit::home;
use nodeproof_server::export::archive::Archive;
use nodeproof_server::export::sinks::Webhook;
use nodeproof_system::Error;

use super::Checks;
use super::storage::writable;

impl Checks {
    pub(super) async fn audit_log(&mut self, config: &Config, ledger: Option<&dyn Ledger>) {
        let (directory, key) = (&config.paths.audit, &config.paths.audit_key);
        if config.has_ledger_in_cluster() {
            // A new replica has no audit directory yet, and `serve` would create it.
            let _ = DirBuilder::new().recursive(true).mode(0o750).create(directory);
        }
        let trial = writable(directory, directory, "make this directory, for the verifier's user");
        self.add("audit log", trial.map(|()| "this user can write its directory".into()));

        if key.exists() {
            let id = Signer::open(key).map(|key| format!("its ID is {}", key.public().id()));
            if id.is_ok() && directory.is_dir() {
                let end = self.end_of_log(config, ledger).await;
                self.add("audit log", end.map(|seq| format!("it goes on after record {seq}")));
                if let Err(error) = commands_chain(config) {
                    self.add("audit log", Err(error));
                }
            }
            self.add("audit key", id.map_err(Error::from));
            self.secret("audit key", key);
        } else {
            self.missing_key(key, directory);
        }
        self.sinks(config).await;
    }

    async fn end_of_log(
        &mut self,
        config: &Config,
        ledger: Option<&dyn Ledger>,
    ) -> Result<u64, Error> {
        let home = home(config, None)?;
        let chain = home.chain(Role::Verifier);
        // The checkpoint is read before the log, so that a running verifier can only have made the
        // log longer in between.
        let kept = async { ledger?.checkpoint(&chain).await.ok()?.value }.await;
        let end = home.end(&chain)?.map(|(head, _)| head);
        if let Some(kept) = kept.map(|checkpoint| checkpoint.head)
            && !end.as_ref().map_or(Ok(kept.seq == 0), |end| home.passes_through(&kept, end))?
        {
            let fix = "Put the whole log back, or `serve` records it as cut";
            self.warn(
                "audit log",
                &format!("it lacks {kept}, its checkpoint in the ledger. {fix}"),
            );
        }
        Ok(end.map_or(0, |head| head.seq))
    }

    fn missing_key(&mut self, key: &Path, log: &Path) {
        let above =
            key.ancestors().skip(1).find(|directory| directory.is_dir()).unwrap_or(".".as_ref());
        let trial = writable(above, key, "set audit.key to a place that this user can write");
        let path = key.display();
        if trial.is_ok() && Sources::directory(log).chains().is_ok_and(|chains| !chains.is_empty())
        {
            let fix = "Restore it, or `serve` starts new chains with a new one";
            self.warn("audit key", &format!("there is a log, but {path} is gone. {fix}"));
        } else {
            let made = format!("{path} will be made at the first record");
            self.add("audit key", trial.map(|()| made));
        }
    }

    async fn sinks(&mut self, config: &Config) {
        if let Some(settings) = &config.audit.webhook {
            let origin =
                Webhook::new(settings, &config.policy.cluster).and_then(|webhook| webhook.origin());
            self.add(
                "audit webhook",
                origin.map(|origin| format!("findings go to {origin}, which was not called")),
            );
        }
        if let Some(settings) = &config.audit.archive {
            match async { Archive::connect(settings).await?.check().await }.await {
                Ok((detail, false)) => self.warn("audit archive", &detail),
                result => self.add("audit archive", result.map(|(detail, _)| detail)),
            }
        }
    }
}

/// Checks the audit chain of admin actions. A restore needs every admin action, and no command can
/// be recorded after a damaged last record.
fn commands_chain(config: &Config) -> Result<(), Error> {
    let home = home(config, None)?;
    let name = &home.chain(Role::Admin);
    home.end(name)?;
    let files = &Sources::directory(&home.directory).chains()?.remove(name).unwrap_or_default();
    let gaps =
        SignedChain { name, files, key: &home.signer.public() }.read(0, &[], &|_| {}, drop)?;
    // Retention removes whole files from the start.
    let is_pruned = files.first().is_some_and(|file| file.number > 1);
    match gaps.iter().find(|gap| gap.first > 1 || !is_pruned) {
        None => Ok(()),
        Some(gap) => Err(Error::Failed(format!(
            "record {} of {name} is missing or damaged; run `nodeproof audit verify`",
            gap.first
        ))),
    }
}
