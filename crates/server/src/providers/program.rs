//! Keeps the output of the inventory's program in a file, which the verifier then follows like any inventory.
//! So a restart or a failure of the program leaves the last good output in force.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nodeproof_config::Config;
use nodeproof_config::inventory::Command;
use nodeproof_inventory::{Machines, Rules, command};
use nodeproof_protocol::NodeName;
use nodeproof_system::Error;
use nodeproof_system::files::write_whole;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

/// However many unknown machines ask, the program rests this long between runs.
const REST: Duration = Duration::from_secs(5);

/// A machine waits this long for a run that it has caused. Its agent asks again anyway.
const PATIENCE: Duration = Duration::from_secs(10);

/// While machines keep leaving, no two runs agree.
const MAX_HELD_RUNS: usize = 2;

pub struct Program {
    command: Command,
    output: PathBuf,
    wanted: Notify,
    has_run: Notify,
}

impl Program {
    /// With no earlier output, a failure stops the start: an empty inventory would remove every machine.
    pub async fn open(config: &Config) -> Result<Option<Self>, Error> {
        let Some((command, output)) =
            config.paths.inventory_command.clone().zip(config.paths.inventory.clone())
        else {
            return Ok(None);
        };
        let program = Self { command, output, wanted: Notify::new(), has_run: Notify::new() };
        if !program.output.exists() || nodeproof_inventory::read(config).is_err() {
            program.replace(Rules::new(config)).await?;
        }
        Ok(Some(program))
    }

    /// Replaces an output that is missing, or that does not fit a new config.
    pub async fn replace(&self, rules: Rules) -> Result<(), Error> {
        self.keep(&self.run(rules.into()).await?.0)
    }

    pub async fn ask(&self) {
        let has_run = self.has_run.notified();
        self.wanted.notify_one();
        let _is_asked_again = timeout(PATIENCE, has_run).await;
    }

    /// Waits until the next run is due.
    pub async fn rest(&self, is_unconfirmed: bool) {
        self.has_run.notify_waiters();
        sleep(REST).await;
        if !is_unconfirmed {
            let _is_due = timeout(self.command.interval - REST, self.wanted.notified()).await;
        }
    }

    /// Runs the program, and keeps its output. An output that lacks some of `listed` may have been cut at the end
    /// of a line, so it counts only if the run before lacked the same ones. `lacking` carries those between runs.
    pub async fn update(
        &self,
        rules: Arc<Rules>,
        listed: Vec<NodeName>,
        lacking: &mut Vec<BTreeSet<NodeName>>,
    ) -> Result<(), Error> {
        let mut earlier = std::mem::take(lacking);
        let (printed, machines) = self.run(rules).await?;
        let missing = BTreeSet::from_iter(listed.into_iter().filter(|name| !machines.has(name)));
        if machines.is_empty() && !missing.is_empty() {
            return Err(Error::Temporary("the inventory's program printed no machine".into()));
        }
        if missing.is_empty() || earlier.last() == Some(&missing) || earlier.len() == MAX_HELD_RUNS
        {
            return self.keep(&printed);
        }
        tracing::info!(
            machines = missing.len(),
            "the inventory's program no longer lists some machines; running it again"
        );
        earlier.push(missing);
        *lacking = earlier;
        Ok(())
    }

    /// It runs on a thread of its own, which a shutdown does not wait for.
    async fn run(&self, rules: Arc<Rules>) -> Result<(Vec<u8>, Machines), Error> {
        let ((sender, result), command, output) =
            (oneshot::channel(), self.command.clone(), self.output.clone());
        std::thread::spawn(move || sender.send(command::run(&command, &output, &rules)).is_ok());
        result.await.map_err(|cause| Error::Temporary(cause.to_string()))?
    }

    fn keep(&self, printed: &[u8]) -> Result<(), Error> {
        if std::fs::read(&self.output).is_ok_and(|kept| kept == printed) {
            return Ok(());
        }
        write_whole(&self.output, printed, 0o600, true)
            .map_err(|cause| Error::file(&self.output, cause))
    }
}
