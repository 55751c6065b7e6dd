//! The config of the `scw` command.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use crate::lookup::{home, variable};

#[derive(Deserialize)]
struct Profile {
    secret_key: Option<String>,
    active_profile: Option<String>,
    #[serde(default)]
    profiles: BTreeMap<String, Profile>,
}

pub fn secret_key() -> Option<String> {
    let in_xdg =
        || variable("XDG_CONFIG_HOME").map(|directory| format!("{directory}/scw/config.yaml"));
    let path = variable("SCW_CONFIG_PATH")
        .or_else(in_xdg)
        .map(PathBuf::from)
        .or_else(|| home(".config/scw/config.yaml"))?;
    let mut top: Profile =
        serde_saphyr::from_str(&nodeproof_system::text::read(&path).ok()?).ok()?;
    match variable("SCW_PROFILE").or(top.active_profile).filter(|name| name != "default") {
        Some(name) => top.profiles.remove(&name)?.secret_key.or(top.secret_key),
        None => top.secret_key,
    }
}
