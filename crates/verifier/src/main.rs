use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use nodeproof::cli::Cli;

// In a storm, glibc's allocator takes a fifth of the verifier's CPU time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
