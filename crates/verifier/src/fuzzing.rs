//! Entry points that let the fuzzer reach private parsers. Every error must name its file and be
//! safe to print.

use std::path::Path;
use std::sync::LazyLock;

use nodeproof_config::Config;
use nodeproof_config::yaml::Source;
use nodeproof_inventory::{files, format};
use nodeproof_system::Error;

use crate::commands::audit::reconcile::api_log::Uses;

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let text = "{cluster: c, api: {servers: 198.18.0.1}, groups: [{name: workers}, {name: gpus}]}";
    Config::parse(&Source::new("config".as_ref(), text.into())).expect("it is well formed")
});

pub fn config(bytes: &[u8]) {
    let source = Source::new("/nowhere/file".as_ref(), String::from_utf8_lossy(bytes).into());
    check(Config::parse(&source), "");
}

pub fn inventory(bytes: &[u8]) {
    for name in ["file", "file.yaml"] {
        let source = files::decode(Path::new(name), bytes);
        check(
            format::parse(
                &source,
                &nodeproof_inventory::Rules::new(&CONFIG),
                &mut files::Files::default(),
            ),
            name,
        );
    }
}

pub fn api_log(bytes: &[u8]) {
    check(Uses::default().read_one("file".as_ref(), bytes, &CONFIG.policy.exemptions), "file");
}

pub fn keylime(bytes: &[u8]) {
    let _ = crate::commands::tpm::keylime::import(&String::from_utf8_lossy(bytes));
}

fn check<T>(result: Result<T, Error>, file: &str) {
    if let Err(message) = result.map_err(|error| error.to_string()) {
        assert!(message.starts_with(file), "{message:?}");
        assert!(!message.contains(|c: char| c.is_control() && c != '\n'), "{message:?}");
    }
}
