use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use rustix::process::Pid;

use crate::scheduler::starts::{Terms, keeper};

/// Continue each job that the kernel holds at its start, once its limits are in force; the agent runs this
#[derive(clap::Args)]
#[command(hide = true, after_help = "Example:\n  slotguard keep-starts --agent 812 --events 40 --wait 5s")]
pub struct Arguments {
    /// The agent's process id
    #[arg(long, value_name = "PID")]
    agent: i32,
    /// The id of the probe's ring buffer
    #[arg(long, value_name = "ID")]
    events: u32,
    /// How long a start waits for the agent
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    wait: Duration,
    /// Then send an HTCondor job back to the queue, and do not start it
    #[arg(long)]
    fail_closed: bool,
}

pub async fn execute(Arguments { agent, events, wait, fail_closed }: Arguments) -> Result<ExitCode> {
    let agent = Pid::from_raw(agent).context("--agent is no process id")?;
    keeper::run(agent, events, Terms { wait, fail_closed }).await.map(|()| ExitCode::SUCCESS)
}
