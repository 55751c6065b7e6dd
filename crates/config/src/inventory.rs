//! The names that groups use for the inventory and its facts.

pub const SCOPE: &str = "inventory";

/// A node name can be taken from these facts: the inventory entry's name, or the host name without
/// or with its domain.
pub const NAMES: [&str; 3] = ["name", "short_hostname", "fqdn"];

/// This fact holds the name of the machine's group in the config.
pub const GROUP: &str = "group";
