//! `manuals` generates man pages and shell completions from the command-line definitions.

use std::path::Path;
use std::{fs, io};

use clap::CommandFactory;
use clap_complete::Shell;
use nodeproof_system::Error;
use serde_json::json;

use super::Report;

pub fn run(dir: &Path) -> Result<Report, Error> {
    for command in [
        crate::cli::Cli::command(),
        nodeproof_agent::cli::Cli::command(),
        nodeproof_revoker::cli::Cli::command(),
    ] {
        write(command, dir).map_err(|cause| Error::file(dir, cause))?;
    }
    let text = format!("Wrote man pages and completions to {}.", dir.display());
    Ok(Report::done(text, json!({ "dir": dir.to_string_lossy() })))
}

fn write(mut command: clap::Command, dir: &Path) -> io::Result<()> {
    let name = command.get_name().to_owned();
    let directory = |path: &str| fs::create_dir_all(dir.join(path)).map(|()| dir.join(path));
    clap_mangen::generate_to(command.clone(), directory("man/man1")?)?;
    for (shell, path, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/site-functions", format!("_{name}")),
        (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        fs::write(directory(path)?.join(file), script)?;
    }
    Ok(())
}
