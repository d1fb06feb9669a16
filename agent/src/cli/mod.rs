//! The command line: one file for each subcommand.

mod agent;
mod check_config;
mod condor;
mod doctor;
mod logging;
mod run;
mod status;

use std::{
    io::{ErrorKind, Write},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use clap::Parser;

/// Measures and guards the jobs on an HTCondor execute node
#[derive(Parser)]
#[command(name = "slotguard", bin_name = "slotguard", version)]
enum Command {
    Agent(agent::Arguments),
    Run(run::Arguments),
    Status(status::Arguments),
    Doctor(doctor::Arguments),
    CheckConfig(check_config::Arguments),
    #[command(subcommand)]
    Condor(condor::Command),
}

pub fn main() -> ExitCode {
    // `run` keeps the low exit codes for its command, as timeout(1) does.
    let is_run = std::env::args_os().nth(1).is_some_and(|word| word == "run");
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(error) if is_run && error.use_stderr() => {
            let _ = error.print();
            return run::FAILED.into();
        }
        Err(error) => error.exit(),
    };
    logging::start(matches!(command, Command::Agent(_) | Command::Condor(condor::Command::Limits(_))));
    execute(command).unwrap_or_else(|error| {
        eprintln!("slotguard: {error:#}");
        if is_run { run::FAILED.into() } else { ExitCode::FAILURE }
    })
}

fn execute(command: Command) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Agent(arguments) => agent::execute(arguments).await,
            Command::Run(arguments) => run::execute(arguments).await,
            Command::Status(arguments) => status::execute(arguments).await,
            Command::Doctor(arguments) => doctor::execute(arguments).await,
            Command::CheckConfig(arguments) => check_config::execute(arguments),
            Command::Condor(command) => condor::execute(command).await,
        }
    });
    // A call that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn require_root(command: &str) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "`{command}` must run as root, to load eBPF probes and manage cgroups"
    );
    Ok(())
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> Result<ExitCode> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
