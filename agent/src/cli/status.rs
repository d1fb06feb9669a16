use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::{
    export::{control, table},
    model::{JobState, JobView},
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
    let mut jobs = control::call(&control::Request::Jobs).await?;
    jobs.retain(|job| job.state != JobState::Ended);
    if let Some(name) = &arguments.job {
        jobs.retain(|job| job.identity.answers_to(name));
        ensure!(!jobs.is_empty(), "no running job is called {name:?}");
        let global_ids: Vec<_> = jobs.iter().filter_map(|job| job.identity.global_id.as_ref()).collect();
        ensure!(jobs.len() == 1, "{name:?} matches {} jobs; name one of {global_ids:?}", jobs.len());
    }
    super::print(&if arguments.json {
        serde_json::to_string_pretty(&Listing { jobs })? + "\n"
    } else {
        table::text(&jobs)
    })
}
