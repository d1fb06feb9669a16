use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};

use super::{
    ads, explain,
    output::{print, print_json},
    show::report,
};
use crate::{
    advice, control,
    model::{JobView, TimeSpent},
    scheduler,
};

/// Enough to tell that a name is ambiguous, and to list some.
const MOST_MATCHES: usize = 10;

/// Show what a job asked for and used, where its time went, and what to change
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  slotguard report 812.0\n  condor_history 812.0 -json | slotguard report 812.0 --ads -"
)]
pub struct Arguments {
    /// A job id, a global job id or a slot name
    job: String,
    /// Read the output of `condor_history -json` or `condor_q -json` from here, or from - for the standard input
    #[arg(long, value_name = "FILE")]
    ads: Option<PathBuf>,
    /// Print the job object, with "time"
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Report {
    #[serde(flatten)]
    job: JobView,
    time: Vec<TimeSpent>,
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    let job = scheduler::with_advice(match &arguments.ads {
        Some(path) => from_ads(path, &arguments.job)?,
        None => explain::running_or_ended(&arguments.job).await?,
    });
    if arguments.json {
        print_json(&Report { time: advice::time_spent(&job), job })
    } else {
        print(&report::text(&job))
    }
}

fn from_ads(path: &Path, name: &str) -> Result<JobView> {
    let mut found = Vec::<JobView>::new();
    ads::each_job(path, |job| {
        // A job can be in the queue and in the history at once.
        let is_new = found.iter().all(|known| known.identity.global_id != job.identity.global_id);
        if job.identity.answers_to(name) && is_new && found.len() < MOST_MATCHES {
            found.push(job);
        }
    })?;
    control::only(name, found)?
        .with_context(|| format!("no job in the ads is called {name:?}; give its id as cluster.process, such as 812.0"))
}
