use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};

use super::{
    ads, explain, history,
    output::{print, print_json},
    show::{cluster::Report as ClusterReport, report},
};
use crate::{
    advice::{
        self,
        cluster::{self, Cluster},
    },
    control,
    model::{Answer, EntryFilter, Event, JobState, JobView, TimeSpent},
    paths::Output,
    scheduler,
};

/// A cluster's jobs on one node are among this many of its latest entries.
const MOST_ENTRIES: usize = 10_000;
/// Enough to tell that a name is ambiguous, and to list some.
const MOST_MATCHES: usize = 10;

/// Show what a job or a cluster asked for and used, and what to change
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  slotguard report 812.0\n  condor_history 812.0 -json | slotguard report 812.0 --ads -\n  \
 condor_history 812 -json | slotguard report 812 --ads - --html 812.html"
)]
pub struct Arguments {
    /// A job id, a global job id or a slot name; or a cluster, such as 812 or ap.example.org#812
    #[arg(required_unless_present = "html")]
    job: Option<String>,
    /// Read job ads from here, or from - for the standard input: a history file, or -json, -jsonl or -long output
    #[arg(long, value_name = "FILE")]
    ads: Option<PathBuf>,
    /// Print the job object, with "time"; or the cluster object
    #[arg(long)]
    json: bool,
    /// Write one web page with plots, to this file or else to the standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-", conflicts_with = "json")]
    html: Option<String>,
}

#[derive(serde::Serialize)]
struct Report {
    #[serde(flatten)]
    job: JobView,
    time: Vec<TimeSpent>,
}

pub async fn execute(Arguments { job, ads, json, html }: Arguments) -> Result<ExitCode> {
    let (name, html) = match (job, html) {
        (Some(name), html) => (name, html),
        // In `report --html 812.0`, the option has taken the job for its file.
        (None, name) => (name.filter(|name| name != "-").context("name a job or a cluster")?, Some("-".into())),
    };
    // A job that a pattern has found can have a bare number for its id.
    let is_a_job = async || ads.is_none() && explain::running_or_ended(&name).await.is_ok();
    if let Some(cluster) = ClusterName::parse(&name)
        && !is_a_job().await
    {
        let report = of_cluster(cluster, ads.as_deref()).await?;
        return match html {
            Some(file) => write_page(&file, &report.web_page()),
            None if json => print_json(&report),
            None => print(&report.text()),
        };
    }
    let job = scheduler::with_advice(match &ads {
        Some(path) => from_ads(path, &name)?,
        None => with_its_timeline(explain::running_or_ended(&name).await?).await,
    });
    match html {
        Some(file) => write_page(&file, &report::web_page(&job)),
        None if json => print_json(&Report { time: advice::time_spent(&job), job }),
        None => print(&report::text(&job)),
    }
}

fn write_page(file: &str, page: &str) -> Result<ExitCode> {
    if file == "-" {
        return print(page);
    }
    Output::create(file.as_ref())?.file.write_all(page.as_bytes()).with_context(|| format!("cannot write {file}"))?;
    Ok(ExitCode::SUCCESS)
}

/// A running job's timeline is too large to be in every list of jobs. A job that has just ended goes without.
async fn with_its_timeline(job: JobView) -> JobView {
    if job.state != JobState::Ended
        && let Ok(Answer::Timeline(timeline)) =
            control::call(&control::Request::Timeline { job: job.identity.clone() }).await
    {
        return JobView { timeline, ..job };
    }
    job
}

fn from_ads(path: &Path, name: &str) -> Result<JobView> {
    let mut found = Vec::<JobView>::new();
    ads::each_job(path, |job| {
        if !job.identity.answers_to(name) {
            return;
        }
        // A job can have an ad for each of its runs, and be in the queue and in the history at once.
        match found.iter().position(|known| known.identity.global_id == job.identity.global_id) {
            Some(index) if cluster::rank(&job) > cluster::rank(&found[index]) => found[index] = job,
            None if found.len() < MOST_MATCHES => found.push(job),
            _ => {}
        }
    })?;
    control::only(name, found)?
        .with_context(|| format!("no job in the ads is called {name:?}; give its id as cluster.process, such as 812.0"))
}

#[derive(Clone, Copy)]
struct ClusterName<'a> {
    queue: Option<&'a str>,
    number: &'a str,
}

impl<'a> ClusterName<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (queue, number) = name.split_once('#').map_or((None, name), |(queue, number)| (Some(queue), number));
        number.parse::<u64>().is_ok().then_some(Self { queue, number })
    }

    /// The job's number within the cluster, if it belongs to it.
    fn process_of(self, job: &JobView) -> Option<u32> {
        let (cluster, process) = job.identity.id.as_ref()?.split_once('.')?;
        let is_its_own = cluster == self.number && self.queue.is_none_or(|queue| job.identity.queue() == Some(queue));
        process.parse().ok().filter(|_| is_its_own)
    }
}

async fn of_cluster(name: ClusterName<'_>, ads: Option<&Path>) -> Result<ClusterReport> {
    let (mut cluster, mut queues, mut first) = (Cluster::default(), BTreeSet::new(), None);
    let mut add = |job: JobView| {
        let Some(process) = name.process_of(&job) else { return };
        if queues.len() < MOST_MATCHES {
            queues.extend(job.identity.queue().map(|queue| format!("{queue}#{}", name.number)));
        }
        cluster.add(process, &job);
        first.get_or_insert(job);
    };
    match ads {
        Some(path) => ads::each_job(path, &mut add)?,
        None => on_this_node().await?.into_values().for_each(&mut add),
    }
    ensure!(queues.len() <= 1, "{} access points have a cluster {}; name one of {queues:?}", queues.len(), name.number);
    let place = if ads.is_some() { "in the ads" } else { "on this node that you may see" };
    let first = first.with_context(|| format!("no job {place} is of cluster {}", name.number))?;
    Ok(ClusterReport::new(name.number, first, cluster.summary()))
}

/// The last run of each job, by its global id.
async fn on_this_node() -> Result<BTreeMap<Option<String>, JobView>> {
    let entries = history::entries(&control::Agent::Local, EntryFilter::default(), MOST_ENTRIES).await?;
    let ended = entries.into_iter().filter(|entry| entry.event == Event::Ended).map(|entry| entry.into_job());
    let jobs = ended.chain(control::running_jobs().await.unwrap_or_default());
    Ok(jobs.map(|job| (job.identity.global_id.clone(), job)).collect())
}
