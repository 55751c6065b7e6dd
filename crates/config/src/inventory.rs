//! The names that groups use for the inventory and its facts, and the program that may print it.

use std::path::PathBuf;
use std::time::Duration;

pub const SCOPE: &str = "inventory";

/// A node name can be taken from these facts: the inventory entry's name, or the host name without
/// or with its domain.
pub const NAMES: [&str; 3] = ["name", "short_hostname", "fqdn"];

/// This fact holds the name of the machine's group in the config.
pub const GROUP: &str = "group";

#[derive(Debug, Clone, PartialEq)]
pub struct Command {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// It runs in the config's directory.
    pub directory: PathBuf,
    pub interval: Duration,
    pub timeout: Duration,
}
