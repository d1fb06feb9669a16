//! The command line: one file for each subcommand.

mod ads;
mod agent;
mod check_config;
mod claim;
mod condor;
mod doctor;
mod elsewhere;
mod evict;
mod explain;
mod generate;
mod gpus;
mod history;
mod keep_starts;
mod logging;
mod output;
mod pardon;
mod plan;
mod pool;
mod process;
mod release;
mod report;
mod restart_pending;
mod run;
mod show;
mod slurm;
mod status;
mod top;
mod usage;

use std::{ffi::OsString, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::{model::printable, scheduler::htcondor::wrapper};

/// A job can keep several waiting, and must not leave another job without.
const MOST_THREADS: usize = 16_384;

/// Measures and guards the jobs on a node of HTCondor or Slurm
#[derive(Parser)]
#[command(name = "slotguard", bin_name = "slotguard", version, after_help = "Example:\n  slotguard doctor")]
enum Command {
    Agent(agent::Arguments),
    Run(run::Arguments),
    Status(status::Arguments),
    Top(top::Arguments),
    History(history::Arguments),
    Explain(explain::Arguments),
    Report(report::Arguments),
    Usage(usage::Arguments),
    Evict(evict::Arguments),
    Pardon(pardon::Arguments),
    RestartPending(restart_pending::Arguments),
    Claim(claim::Arguments),
    Plan(plan::Arguments),
    Doctor(doctor::Arguments),
    Gpus(gpus::Arguments),
    CheckConfig(check_config::Arguments),
    Release(release::Arguments),
    /// Connect HTCondor to the agent
    #[command(subcommand, after_help = "Example:\n  slotguard condor config")]
    Condor(condor::Command),
    /// Connect Slurm to the agent
    #[command(subcommand, after_help = "Example:\n  slotguard slurm config")]
    Slurm(slurm::Command),
    /// See and monitor every node, from the central manager or an access point
    #[command(subcommand, after_help = "Example:\n  slotguard pool status")]
    Pool(pool::Command),
    Generate(generate::Arguments),
    KeepStarts(keep_starts::Arguments),
}

pub fn main() -> ExitCode {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let first = words.get(1).map(|word| word.to_string_lossy().into_owned()).unwrap_or("-".into());
    // HTCondor gives its wrapper no arguments but the job's.
    let is_ours = first.starts_with('-') || first == "help" || Command::has_subcommand(&first);
    if !is_ours && std::env::var_os(wrapper::ERROR_FILE).is_some() {
        words.splice(1..1, ["condor", "wrap", "--"].map(OsString::from));
    }
    // These keep the low exit codes for their command, as timeout(1) does.
    let is_run = first == "run" || first == "claim";
    let command = match Command::try_parse_from(words) {
        Ok(command) => command,
        Err(error) if is_run && error.use_stderr() => {
            let _ = error.print();
            return run::FAILED.into();
        }
        Err(error) => error.exit(),
    };
    logging::start(matches!(
        command,
        Command::Agent(_)
            | Command::Pool(pool::Command::Serve(_))
            | Command::KeepStarts(_)
            | Command::Condor(condor::Command::Limits(_))
    ));
    execute(command).unwrap_or_else(|error| {
        eprintln!("slotguard: {}", printable(&format!("{error:#}")));
        if is_run { run::FAILED.into() } else { ExitCode::FAILURE }
    })
}

fn execute(command: Command) -> Result<ExitCode> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(MOST_THREADS).build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Agent(arguments) => agent::execute(arguments).await,
            Command::Run(arguments) => run::execute(arguments).await,
            Command::Status(arguments) => status::execute(arguments).await,
            Command::Top(_) => top::execute().await,
            Command::History(arguments) => history::execute(arguments).await,
            Command::Explain(arguments) => explain::execute(arguments).await,
            Command::Report(arguments) => report::execute(arguments).await,
            Command::Usage(arguments) => usage::execute(arguments).await,
            Command::Evict(arguments) => evict::execute(arguments).await,
            Command::Pardon(arguments) => pardon::execute(arguments).await,
            Command::RestartPending(arguments) => restart_pending::execute(arguments),
            Command::Claim(arguments) => claim::execute(arguments).await,
            Command::Plan(arguments) => plan::execute(arguments),
            Command::Gpus(_) => gpus::execute(),
            Command::Release(_) => release::execute().await,
            Command::Generate(arguments) => generate::execute(arguments, Command::command()),
            Command::Doctor(arguments) => doctor::execute(arguments).await,
            Command::CheckConfig(arguments) => check_config::execute(arguments),
            Command::Pool(command) => pool::execute(command).await,
            Command::KeepStarts(arguments) => keep_starts::execute(arguments).await,
            Command::Slurm(command) => slurm::execute(command).await,
            Command::Condor(command) => condor::execute(command).await,
        }
    });
    // A call that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_is_in_the_manual() {
        let (manual, mut commands) = (include_str!("../../../docs/reference/commands.md"), vec![Command::command()]);
        while let Some(command) = commands.pop() {
            let name = command.get_name();
            assert!(command.get_after_help().is_some_and(|help| help.to_string().contains("Example")), "{name}");
            assert!(manual.contains(&format!("{name} ")) || manual.contains(&format!("{name}`")), "{name}");
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
