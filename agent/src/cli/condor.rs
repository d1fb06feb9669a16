use std::{io::Write, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::{
    config::Config,
    export::{classad::Publisher, control},
    model::Mode,
    scheduler::htcondor::drop_in,
};

/// Connect HTCondor to the agent
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the HTCondor drop-in
    #[command(after_help = "Example:\n  slotguard condor config > /etc/condor/config.d/99-slotguard.conf")]
    Config {
        /// [default: /etc/slotguard/config.toml, if it exists]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// The mode that the agent runs in [default: the config's, or watch]
        #[arg(long)]
        mode: Option<Mode>,
    },
    /// Copy verdicts into slot ads; the startd runs this as a cron job
    Relay,
}

pub async fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Config { config, mode } => {
            let mut config = Config::load(config.as_deref())?;
            config.mode = mode.unwrap_or(config.mode);
            super::print(&drop_in::text(&config, &std::env::current_exe()?.to_string_lossy()))
        }
        Command::Relay => relay().await,
    }
}

async fn relay() -> Result<ExitCode> {
    // With nothing to print, it would never notice that the startd has died.
    set_parent_process_death_signal(Some(Signal::TERM))?;
    let mut publisher = Publisher::default();
    let mut jobs = Vec::new();
    let mut reachable = true;
    loop {
        match control::call(&control::Request::Jobs).await {
            Ok(latest) => (jobs, reachable) = (latest, true),
            Err(error) => {
                if std::mem::take(&mut reachable) {
                    tracing::warn!("{error:#}");
                }
                // A frozen job still needs its eviction; nothing else is known any more.
                jobs.retain(|job| job.eviction.is_some());
            }
        }
        std::io::stdout().write_all(publisher.update(&jobs).as_bytes())?;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
