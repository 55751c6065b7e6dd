//! Reads inventories: nodeproof's own YAML, CSV exports, and Ansible's files.
//!
//! [`read`] loads one once. [`Source`] follows its files as they change, and [`Renames`] matches its
//! entries to the ledger's records.

mod ansible;
mod builder;
pub mod command;
mod csv;
pub mod files;
pub mod format;
mod listings;
mod machines;
mod native;
mod renames;
mod row;
mod source;
#[cfg(test)]
mod tests;
pub mod writers;

use nodeproof_config::Config;
use nodeproof_system::Error;

pub use self::builder::Rules;
use self::files::Files;
pub use self::listings::FirstSeenTimes;
pub use self::machines::Machines;
pub use self::renames::Renames;
pub use self::row::some;
pub use self::source::{Reread, Source};

/// The log and `check` report at most this many unusable entries.
pub const PROBLEMS_SHOWN: usize = 20;

/// With a program, this reads the output that the verifier has in force, if there is any, and runs nothing.
pub fn read(config: &Config) -> Result<Machines, Error> {
    let path = config
        .paths
        .inventory
        .as_deref()
        .filter(|path| config.paths.inventory_command.is_none() || path.exists());
    format::read(path, &Rules::new(config), &mut Files::default())
}

/// With a program, this runs it.
pub fn read_afresh(config: &Config) -> Result<Machines, Error> {
    match config.paths.inventory_command.as_ref().zip(config.paths.inventory.as_deref()) {
        Some((program, output)) => Ok(command::run(program, output, &Rules::new(config))?.1),
        None => read(config),
    }
}
