use std::process::ExitCode;

use anyhow::Result;

use crate::{
    config::STATE_DIR,
    enforce::journal,
    export::{control, story},
    model::Entry,
};

/// List finished jobs, and what was decided and done
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard history --limit 20")]
pub struct Arguments {
    /// Only the entries of this job id, global job id or slot
    job: Option<String>,
    /// The most entries to show, counted from the latest
    #[arg(long, value_name = "N", default_value = "1000")]
    limit: usize,
    /// Print {"entries": [...]}
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Listing {
    entries: Vec<Entry>,
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    let entries = entries(arguments.job, arguments.limit).await?;
    if arguments.json { super::print_json(&Listing { entries }) } else { super::print(&story::history(&entries)) }
}

/// Root needs no agent.
pub async fn entries(job: Option<String>, limit: usize) -> Result<Vec<Entry>> {
    if !rustix::process::geteuid().is_root() {
        return control::call(&control::Request::History { job, limit }).await;
    }
    journal::read(STATE_DIR.as_ref(), limit, job.as_deref(), |_| true)
}
