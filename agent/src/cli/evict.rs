use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::output::print;
use crate::{
    control::{self, Request},
    model::{Action, Answer, printable},
};

const LONGEST_REASON: usize = 1000;

/// End a job with a reason, in watch mode too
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
}

pub async fn execute(Arguments { job: name, reason, hold, now }: Arguments) -> Result<ExitCode> {
    ensure!(
        !reason.trim().is_empty() && reason.len() <= LONGEST_REASON,
        "--reason must be from 1 to {LONGEST_REASON} bytes"
    );
    let (job, action) =
        (control::running_job(&name).await?.identity, if hold { Action::Hold } else { Action::Requeue });
    order(&name, &Request::Evict { job, reason: printable(&reason), action, at_once: now }).await
}

pub async fn order(name: &str, request: &Request) -> Result<ExitCode> {
    match control::call(request).await? {
        Answer::Done(outcome) => print(&format!("{}: {outcome}\n", printable(name))),
        _ => Ok(ExitCode::SUCCESS),
    }
}
