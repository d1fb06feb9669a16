use std::{collections::BTreeMap, process::ExitCode};

use anyhow::{Context, Result};

use super::{history, output::print, show::explanation};
use crate::{
    control,
    model::{Answer, Check, Entry, Event, JobView},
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
    // The journal knows of ended jobs, with or without an agent.
    if let Some(job) = control::only(&name, control::running_jobs().await.unwrap_or_default())? {
        return print(&explanation::of_job(&job, &checks(&job).await, &entries_of(&job).await?));
    }
    let entries = history::entries(Some(name.clone()), MOST_ENTRIES).await?;
    let latest: BTreeMap<_, _> =
        entries.iter().map(|entry| (&entry.job.identity.global_id, entry.job.clone())).collect();
    let job = control::only(&name, latest.into_values().collect())?;
    let job = job.with_context(|| format!("no job is called {name:?}, running or in the journal"))?;
    let telling = entries.iter().rfind(|entry| entry.event == Event::Verdict && entry.job.identity == job.identity);
    let checks = telling.or(entries.last()).map(|entry| &entry.checks[..]).unwrap_or_default();
    print(&explanation::of_job(&job, checks, &entries))
}

/// None for a job that is unguarded, or has just ended.
pub async fn checks(job: &JobView) -> Vec<Check> {
    match control::call(&control::Request::Checks { job: job.identity.clone() }).await {
        Ok(Answer::Checks(checks)) => checks,
        _ => Vec::new(),
    }
}

/// Its earlier runs' too.
pub async fn entries_of(job: &JobView) -> Result<Vec<Entry>> {
    history::entries(Some(job.identity.global_id.clone().unwrap_or_default()), MOST_ENTRIES).await
}
