//! The part of `check` that publishes a new deny list and sees which API servers enforce it.

use nodeproof_config::Config;
use nodeproof_kubernetes::Cluster;
use nodeproof_kubernetes::manifests::Installation;
use nodeproof_server::deny_list::{DenyLists, Force, Updated};
use nodeproof_server::enforcement::protection::{ProbeResult, enforcement, probe_all};
use nodeproof_system::{Clock, Error};

use super::Checks;

const NAME: &str = "revocation";

impl Checks {
    pub(super) async fn revocation(
        &mut self,
        config: &Config,
        cluster: &Cluster,
        installation: &Installation,
    ) {
        let list =
            match DenyLists::new(config, Some(cluster), Clock::System).merge(Force::Serial).await {
                Ok(Updated { list, unpublished: None }) => list,
                Ok(Updated { unpublished: Some(error), .. }) => {
                    return self.add(NAME, Err(error.into()));
                }
                Err(error) => return self.add(NAME, Err(error)),
            };
        let all = enforcement(cluster, &config.api_servers, &list).await;
        for found in &all {
            match &found.error {
                Some(error) if found.is_absent() && all.iter().any(|other| !other.is_absent()) => {
                    self.warn(
                        NAME,
                        &format!(
                            "{} is in api.servers, and not in service: {error}",
                            found.address
                        ),
                    );
                }
                Some(error) => {
                    self.fail(NAME, format!("{} could not be probed: {error}", found.address))
                }
                None => {
                    for ProbeResult { address, result, .. } in
                        probe_all(cluster, installation, found).await
                    {
                        let result =
                            result.map_err(|problem| Error::Failed(format!("{address} {problem}")));
                        self.add(NAME, result.map(|works| format!("{address} {works}")));
                    }
                }
            }
        }
        if !installation.webhooks.as_ref().is_some_and(|webhooks| webhooks.authorizes) {
            self.warn(NAME, "this config asks for no authorization webhook, so a revoked node can read until its certificate ends");
        }
    }
}
