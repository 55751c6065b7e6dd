//! `install` sets up a kubeadm control-plane host and its cluster. `plan` looks at both and changes
//! nothing; `steps` makes the changes, and `changes` takes them back after a failure.

mod changes;
mod config_text;
mod host;
mod plan;
mod signer;
mod steps;
mod uninstall;

use self::steps::Step;
use std::time::Duration;

use nodeproof_config::Method;
use nodeproof_system::Error;
use serde_json::json;

use self::changes::Changes;
use self::plan::Plan;
pub use self::uninstall::run as uninstall;
use super::config::{Ca, certificates, pins_in};
use super::nodes::Context;
use super::serve::stop_signal;
use super::status::{self, Status};
use super::{Report, adopt, print_to_stderr, retried, userdata};
use crate::CONFIG;
use crate::cli::ConfigSource;
use crate::cli::cluster::Install;

/// The revoker closes connections and confirms the deny list within this time of the API server's start.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(20);

pub async fn run(options: Install) -> Result<Report, Error> {
    let plan = Plan::make(host::connect(&options.host.kubeconfig).await?, &options).await?;
    let steps = Vec::from_iter(plan.steps.iter().map(|step| step.describe(&plan)));
    if options.host.dry_run {
        return Ok(dry_run(&steps));
    }
    print_to_stderr(&numbered(&steps));
    let (mut changes, interrupted) = (Changes::new(&plan.cluster), stop_signal()?);
    let work = async {
        for (index, step) in plan.steps.iter().enumerate() {
            print_to_stderr(&format!("[{}/{}] {}", index + 1, steps.len(), step.doing()));
            step.take(&plan, &mut changes, options.host.timeout).await?;
            // Once the ledger has moved, only the new config runs, and it needs its units and its webhook CA.
            if plan.steps.contains(&Step::MigrateLedger) && step.is_kept_after_migration() {
                changes.keep();
            }
        }
        Ok(())
    };
    let result = tokio::select! {
        result = Box::pin(work) => result,
        () = interrupted => Err(Error::Failed("interrupted".into())),
    };
    match result {
        Ok(()) => conclude(&plan).await,
        Err(error) => Err(undone(changes, error, options.host.timeout).await),
    }
}

fn numbered(steps: &[String]) -> String {
    String::from_iter(
        ["The plan:\n".into()]
            .into_iter()
            .chain(steps.iter().zip(1..).map(|(step, number)| format!("{number:2}. {step}\n"))),
    )
}

fn dry_run(steps: &[String]) -> Report {
    Report::done(numbered(steps) + "Nothing was changed.", json!({ "plan": steps }))
}

async fn undone(changes: Changes, error: Error, time_limit: Duration) -> Error {
    print_to_stderr(&format!("That failed: {error}\nPutting everything back."));
    let has_kept = changes.has_kept();
    // The API server may need longer to return than the wait that has just run out.
    let outcome = match changes.undo(time_limit.max(Duration::from_secs(300))).await {
        true if has_kept => {
            "The ledger stays in the cluster, and the later changes were put back. Run this again"
        }
        true => "The changes were put back",
        false => "Some changes could NOT be put back; see above",
    };
    let message = format!("{}. {outcome}", error.to_string().trim_end_matches('.'));
    error.reworded(message)
}

/// Shows the cluster's state, and how to add a machine.
async fn conclude(plan: &Plan) -> Result<Report, Error> {
    let site =
        retried(SETTLE_TIMEOUT, async || Context::open(&ConfigSource::file(CONFIG.as_ref())).await)
            .await?;
    if let Some((api_server, installation)) =
        plan.api_server.as_ref().zip(status::installation(&site).await?)
    {
        let own = api_server.flag("advertise-address").and_then(|text| text.parse().ok());
        let is_settled = async || {
            let probed = status::api_servers(&site, &plan.cluster, &installation).await?;
            let mut servers = probed.iter().flat_map(|probed| &probed.servers);
            let is_complete = servers
                .any(|(address, server)| Some(address.ip()) == own && server.problems.is_empty());
            is_complete.then_some(()).ok_or(Error::Temporary(String::new()))
        };
        let _the_status_says_so = retried(SETTLE_TIMEOUT, is_settled).await;
    }
    let status = retried(SETTLE_TIMEOUT, async || Status::read(&site).await).await?;
    let pins = pins_in(&certificates(&site.config, Ca::Join, None).await?)?;
    let kubeadm =
        if matches!(site.config.issuing.method, Method::Token { .. }) { " --kubeadm" } else { "" };
    let flags =
        userdata::required_flags(&site.config, "inventory", &adopt::verifiers(&site).await?, &pins)
            + kubeadm;
    let join = format!("nodeproof-agent join {flags}");
    let next = match plan.api_server {
        Some(_) => "",
        None => " Now run `kubeadm join --control-plane` here.",
    };
    let text = format!(
        "{}\n\nnodeproof is installed on this host.{next}\nA new machine joins with this command, once you have listed it as docs/quickstart.md shows. \
        It holds no secret.\n\n  {join}",
        status.to_text()
    );
    Ok(Report::done(text, json!({ "status": status, "ca_hashes": pins, "join_command": join })))
}
