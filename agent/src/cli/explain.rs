use std::{collections::BTreeMap, process::ExitCode};

use anyhow::{Context, Result};

use super::{
    elsewhere::{self, KeyFile},
    history,
    output::print,
    show::{explanation, from_ads},
};
use crate::{
    control::{self, Agent},
    model::{Answer, Check, Entry, EntryFilter, Event, JobView, printable},
    scheduler::{self, htcondor::whereabouts},
};

const MOST_ENTRIES: usize = 200;

/// Show why a running or ended job was or was not acted on, on this node or anywhere in the pool
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard explain 812.0")]
pub struct Arguments {
    /// A job id, a global job id or a slot name
    job: String,
    #[command(flatten)]
    key: KeyFile,
}

pub async fn execute(Arguments { job: name, key }: Arguments) -> Result<ExitCode> {
    let not_here = match running_or_ended(&name).await {
        Ok(job) => {
            let entries = entries_from(&Agent::Local, &job).await?;
            return print(&by_its_agent(&Agent::Local, job, &entries).await);
        }
        Err(error) if !whereabouts::can_look_for(&name) => return Err(error),
        Err(error) => error,
    };
    let job = whereabouts::find(&name).await;
    let job = job.with_context(|| format!("on this host: {not_here:#}. In the pool, job {name:?} is not found"))?;
    if !key.is_given() || job.identity.slot.is_none() {
        return print(&from_ads::of_job(&scheduler::with_advice(job)));
    }
    match on_its_node(&job, &key).await {
        Ok(text) => print(&format!("{}\n{text}", from_ads::standing(&job))),
        Err(error) => {
            let cause = printable(&format!("Its node cannot tell more: {error:#}"));
            print(&format!("{}{cause}\n", from_ads::of_job(&scheduler::with_advice(job))))
        }
    }
}

async fn on_its_node(job: &JobView, key: &KeyFile) -> Result<String> {
    let agent = key.agent_of(job).await?;
    let (running, entries) = (elsewhere::running_there(&agent, job).await?, entries_from(&agent, job).await?);
    let there = running.or_else(|| Some(entries.last()?.clone().into_job()));
    Ok(by_its_agent(&agent, there.context("its journal does not have the job")?, &entries).await)
}

async fn by_its_agent(agent: &Agent, job: JobView, entries: &[Entry]) -> String {
    let job = scheduler::with_advice(job);
    let live = checks(agent, &job).await;
    if !live.is_empty() {
        return explanation::of_job(&job, &live, entries);
    }
    let telling = entries.iter().rfind(|entry| entry.event == Event::Verdict && entry.job.identity == job.identity);
    let checks = telling.or(entries.last()).map(|entry| &entry.checks[..]).unwrap_or_default();
    explanation::of_job(&job, checks, entries)
}

/// On this node. The journal knows of ended jobs, with or without an agent. Of several runs, this is the last.
pub async fn running_or_ended(name: &str) -> Result<JobView> {
    if let Some(job) = control::only(name, control::running_jobs().await.unwrap_or_default())? {
        return Ok(job);
    }
    let entries = history::entries(&Agent::Local, EntryFilter::of_job(Some(name)), MOST_ENTRIES).await?;
    let latest: BTreeMap<_, _> =
        entries.into_iter().map(|entry| (entry.job.identity.global_id.clone(), entry.into_job())).collect();
    control::only(name, latest.into_values().collect())?.with_context(|| {
        format!(
            "no job is called {name:?}, running or in the journal; `slotguard history` lists the jobs that you may see"
        )
    })
}

/// None for a job that is unguarded, or has just ended.
pub async fn checks(agent: &Agent, job: &JobView) -> Vec<Check> {
    match agent.call(&control::Request::Checks { job: job.identity.clone() }).await {
        Ok(Answer::Checks(checks)) => checks,
        _ => Vec::new(),
    }
}

/// The job's journal entries, including those of its earlier runs.
pub async fn entries_from(agent: &Agent, job: &JobView) -> Result<Vec<Entry>> {
    let name = job.identity.global_id.as_deref().unwrap_or_default();
    history::entries(agent, EntryFilter::of_job(Some(name)), MOST_ENTRIES).await
}
