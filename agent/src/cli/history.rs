use std::process::ExitCode;

use anyhow::Result;

use super::{
    output::{print, print_json},
    show::explanation,
};
use crate::{config::STATE_DIR, control, export::journal, model::Entry};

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
    if arguments.json { print_json(&Listing { entries }) } else { print(&explanation::history(&entries)) }
}

/// Root needs no agent.
pub async fn entries(job: Option<String>, limit: usize) -> Result<Vec<Entry>> {
    if !rustix::process::geteuid().is_root() {
        return control::call(&control::Request::History { job, limit }).await;
    }
    journal::read(STATE_DIR.as_ref(), limit, job.as_deref(), |_| true)
}
