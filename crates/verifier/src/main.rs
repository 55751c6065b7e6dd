use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use nodeproof::cli::Cli;

#[tokio::main]
async fn main() -> ExitCode {
    match nodeproof::run(Cli::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {error}");
            error.exit_code().into()
        }
    }
}
