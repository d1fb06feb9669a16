use std::{ffi::OsString, num::NonZeroU32, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};

use super::{
    output::{print, print_or_write},
    process::replace_with,
};
use crate::{
    config::Config,
    enforce::environment,
    model::Mode,
    scheduler::htcondor::{access_point, drop_in, limits::Updater, prompts, pushes, relay, wrapper},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the HTCondor drop-in
    #[command(after_help = "Example:\n  slotguard condor config --write /etc/condor/config.d/99-slotguard.conf")]
    Config {
        /// [default: /etc/slotguard/config.toml, if it exists]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// The mode that the agent runs in [default: the config's, or watch]
        #[arg(long)]
        mode: Option<Mode>,
        /// Print the part for access points instead, which shows owners their advice and puts jobs into their [[classes]]
        #[arg(long)]
        access_point: bool,
        /// Replace this file whole, or leave it as it was, and print nothing
        #[arg(long, value_name = "FILE")]
        write: Option<PathBuf>,
    },
    /// Wait until the job's limits are in force, then run it; for a site's own wrapper
    #[command(
        after_help = "Example, as the last line of a site's own wrapper:\n  exec slotguard condor wrap -- \"$@\""
    )]
    Wrap {
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Copy readings and verdicts into slot ads; the startd runs this as a cron job
    #[command(after_help = "Example, to see what the startd is told:\n  slotguard condor relay --table")]
    Relay {
        /// Print all slots' attributes as one table; every drop-in that this version supports passes this
        #[arg(long)]
        table: bool,
        /// The most slot ads to have sent to the collector [default: fewer than the startd sends by itself]
        #[arg(long, value_name = "N")]
        ads_per_minute: Option<NonZeroU32>,
        /// The startd's UPDATE_INTERVAL
        #[arg(long, value_name = "SECONDS", default_value = "300")]
        update_interval: u32,
        /// Update only the slots that have changed, where the startd can
        #[arg(long, conflicts_with = "prompt_startd")]
        single_slots: bool,
        /// Update the collector through condor_update_machine_ad, where the startd ignores update:true
        #[arg(long)]
        prompt_startd: bool,
    },
    /// Have the startds tell the collector that the agent has stopped; systemd runs this
    #[command(hide = true, after_help = "Example:\n  slotguard condor prompt")]
    Prompt,
    /// Keep the concurrency limits of shared volumes and licences current; run it on the central manager
    #[command(after_help = "Example:\n  slotguard condor limits --once")]
    Limits(LimitsArguments),
}

#[derive(clap::Args)]
pub struct LimitsArguments {
    /// [default: /etc/slotguard/config.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The file that the negotiator reads
    #[arg(long, value_name = "FILE", default_value = "/etc/condor/config.d/98-slotguard-limits.conf")]
    output: PathBuf,
    /// The pause between rounds
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = crate::units::parse_time)]
    every: Duration,
    /// Make one round and print the limits; exit with 1 if one is unknown
    #[arg(long)]
    once: bool,
}

pub async fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Wrap { command } => {
            let words = wrapper::prepare(command).await?;
            let cpus = rustix::thread::sched_getaffinity(None).map_or(usize::MAX, |mask| mask.count() as usize);
            Ok(replace_with(&words, |command| environment::prepare(command, cpus)))
        }
        Command::Config { config, mode, access_point, write } => {
            let mut config = Config::load(config.as_deref())?;
            config.mode = mode.unwrap_or(config.mode);
            let text = match access_point {
                true => access_point::text(&config),
                false => drop_in::text(&config, &std::env::current_exe()?.to_string_lossy()),
            };
            print_or_write(&text, write.as_deref())
        }
        Command::Relay { table, ads_per_minute, update_interval, single_slots, prompt_startd } => {
            ensure!(
                table,
                "the relay needs --table, which the drop-in of an older slotguard does not pass. Write the drop-in again with \
                 `slotguard condor config`, and run `systemctl reload condor`"
            );
            let update_interval = Duration::from_secs(update_interval.into());
            let terms = pushes::Terms { update_interval, ads_per_minute, sends_single_slots: single_slots };
            relay::run(terms, prompt_startd).await.map(|()| ExitCode::SUCCESS)
        }
        Command::Prompt => prompts::in_the_agents_place().await.map(|()| ExitCode::SUCCESS),
        Command::Limits(arguments) => keep_limits(arguments).await,
    }
}

async fn keep_limits(arguments: LimitsArguments) -> Result<ExitCode> {
    let mut updater = Updater::new(&Config::load(arguments.config.as_deref())?, arguments.output)?;
    if arguments.once {
        updater.round().await?;
        print(&updater.assignments())?;
        return Ok(if updater.is_current() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    loop {
        if let Err(error) = updater.round().await {
            tracing::warn!("{error:#}");
        }
        tokio::time::sleep(arguments.every.max(Duration::from_secs(1))).await;
    }
}
