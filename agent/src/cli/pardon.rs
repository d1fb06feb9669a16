use std::process::ExitCode;

use anyhow::Result;

use super::elsewhere::KeyFile;
use crate::control::Request;

/// Exempt a job from the rules, thaw it and lift its throttles
#[derive(clap::Args)]
#[command(after_help = "Its task limit and its CPUs stay.\n\nExample:\n  slotguard pardon slot1_3")]
pub struct Arguments {
    /// A job id, a global job id or a slot name
    job: String,
    #[command(flatten)]
    key: KeyFile,
}

pub async fn execute(Arguments { job: name, key }: Arguments) -> Result<ExitCode> {
    let (agent, job) = key.running_job(&name).await?;
    super::evict::order(&agent, &name, &Request::Pardon { job }).await
}
