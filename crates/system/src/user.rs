//! The operating system user that runs a command.

use nix::unistd::{User, getuid};

/// Returns the user who runs this command. The sudo user comes from the environment and is not
/// verified.
pub fn name() -> String {
    let uid = getuid();
    let name = User::from_uid(uid).ok().flatten().map_or(format!("uid {uid}"), |user| user.name);
    match std::env::var("SUDO_USER") {
        Ok(caller) => format!("{name} (SUDO_USER={})", nodeproof_protocol::printable(&caller)),
        Err(_) => name,
    }
}
