use std::process::ExitCode;

use anyhow::Result;

use crate::control::{self, Request};

/// Exempt a job from the rules, thaw it and lift its throttles
#[derive(clap::Args)]
#[command(after_help = "Its task limit and its CPUs stay.\n\nExample:\n  slotguard pardon slot1_3")]
pub struct Arguments {
    /// A job id, a global job id or a slot name
    job: String,
}

pub async fn execute(Arguments { job: name }: Arguments) -> Result<ExitCode> {
    super::evict::order(&name, &Request::Pardon { job: control::running_job(&name).await?.identity }).await
}
