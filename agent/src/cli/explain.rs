use std::{collections::BTreeMap, process::ExitCode};

use anyhow::{Context, Result};

use super::{history, output::print, show::explanation};
use crate::{
    control,
    model::{Answer, Check, Entry, Event, JobView},
    scheduler,
};

const MOST_ENTRIES: usize = 200;

/// Show why a running or ended job was or was not acted on
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard explain 812.0")]
pub struct Arguments {
    /// A job id, a global job id or a slot name
    job: String,
}

pub async fn execute(Arguments { job: name }: Arguments) -> Result<ExitCode> {
    let job = scheduler::with_advice(running_or_ended(&name).await?);
    let entries = entries_of(&job).await?;
    let live = checks(&job).await;
    if !live.is_empty() {
        return print(&explanation::of_job(&job, &live, &entries));
    }
    let telling = entries.iter().rfind(|entry| entry.event == Event::Verdict && entry.job.identity == job.identity);
    let checks = telling.or(entries.last()).map(|entry| &entry.checks[..]).unwrap_or_default();
    print(&explanation::of_job(&job, checks, &entries))
}

/// The journal knows of ended jobs, with or without an agent. Of several runs, this is the last.
pub async fn running_or_ended(name: &str) -> Result<JobView> {
    if let Some(job) = control::only(name, control::running_jobs().await.unwrap_or_default())? {
        return Ok(job);
    }
    let entries = history::entries(Some(name.into()), MOST_ENTRIES).await?;
    let latest: BTreeMap<_, _> =
        entries.into_iter().map(|entry| (entry.job.identity.global_id.clone(), entry.into_job())).collect();
    control::only(name, latest.into_values().collect())?.with_context(|| {
        format!(
            "no job is called {name:?}, running or in the journal; `slotguard history` lists the jobs that you may see"
        )
    })
}

/// None for a job that is unguarded, or has just ended.
pub async fn checks(job: &JobView) -> Vec<Check> {
    match control::call(&control::Request::Checks { job: job.identity.clone() }).await {
        Ok(Answer::Checks(checks)) => checks,
        _ => Vec::new(),
    }
}

/// The job's journal entries, including those of its earlier runs.
pub async fn entries_of(job: &JobView) -> Result<Vec<Entry>> {
    history::entries(Some(job.identity.global_id.clone().unwrap_or_default()), MOST_ENTRIES).await
}
