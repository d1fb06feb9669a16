use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::{elsewhere::KeyFile, output::print};
use crate::{
    control::{Agent, Request},
    model::{Action, Answer, printable},
};

const LONGEST_REASON: usize = 1000;

/// End a job with a reason, on this node or another, in watch mode too
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard evict 812.0 --hold --reason 'it floods the file server'")]
pub struct Arguments {
    /// A job id, a global job id or a slot name
    job: String,
    /// What the job's owner is told
    #[arg(long, value_name = "TEXT")]
    reason: String,
    /// Hold the job, instead of sending it back to the queue
    #[arg(long)]
    hold: bool,
    /// Freeze it, and skip its retirement time and soft kill
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    key: KeyFile,
}

pub async fn execute(Arguments { job: name, reason, hold, now, key }: Arguments) -> Result<ExitCode> {
    ensure!(
        !reason.trim().is_empty() && reason.len() <= LONGEST_REASON,
        "--reason must be from 1 to {LONGEST_REASON} bytes"
    );
    let ((agent, job), action) = (key.running_job(&name).await?, if hold { Action::Hold } else { Action::Requeue });
    order(&agent, &name, &Request::Evict { job, reason: printable(&reason), action, at_once: now }).await
}

pub async fn order(agent: &Agent, name: &str, request: &Request) -> Result<ExitCode> {
    match agent.call(request).await? {
        Answer::Done(outcome) => print(&(printable(&format!("{name}: {outcome}")) + "\n")),
        _ => Ok(ExitCode::SUCCESS),
    }
}
