use std::process::ExitCode;

use anyhow::Result;

use super::{
    output::{print, print_json},
    show::table,
};
use crate::{
    control,
    model::{JobView, NodeView},
    scheduler,
};

/// Show the running jobs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard status 812.0 --json")]
pub struct Arguments {
    /// A job id, a global job id or a slot name
    job: Option<String>,
    /// Print {"jobs": [...]}
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Listing {
    jobs: Vec<JobView>,
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    let jobs = match &arguments.job {
        Some(name) => vec![control::running_job(name).await?],
        None => control::running_jobs().await?,
    };
    if arguments.json {
        return print_json(&Listing { jobs: jobs.into_iter().map(scheduler::with_advice).collect() });
    }
    let node: NodeView = control::call(&control::Request::Node).await?;
    let notices: String = table::notices(&node).iter().map(|notice| format!("{notice}\n\n")).collect();
    print(&(notices + &table::text(&jobs)))
}
