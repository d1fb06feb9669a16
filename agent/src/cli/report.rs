use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};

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
 sacct -D -j 812 --json | slotguard report 812 --ads -\n  \
 condor_history 812 -json | slotguard report 812 --ads - --html 812.html"
)]
pub struct Arguments {
    /// A job id, a global job id or a slot name; or a cluster or an array, such as 812 or ap.example.org#812
    #[arg(required_unless_present = "html")]
    job: Option<String>,
    /// Read job ads from here, or from - for the standard input: a history file, -json, -jsonl or -long output, or that of sacct --json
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
    let found = match &ads {
        Some(path) => in_ads(path, &name)?,
        None => on_this_node(&name).await?,
    };
    let job = match found {
        Found::Job(job) => scheduler::with_advice(*job),
        Found::Cluster(report) => {
            return match html {
                Some(file) => write_page(&file, &report.web_page()),
                None if json => print_json(&report),
                None => print(&report.text()),
            };
        }
    };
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

/// A bare number names a cluster, unless it is the id of a job: one of Slurm's, or one that a pattern has found.
enum Found {
    Job(Box<JobView>),
    Cluster(Box<ClusterReport>),
}

fn in_ads(path: &Path, name: &str) -> Result<Found> {
    let (mut found, mut members) = (Vec::<JobView>::new(), Members::of(name));
    ads::each_job(path, |job| {
        // Slurm's last task of an array has the array's number in its global id.
        if members.as_mut().is_some_and(|members| members.add(&job)) || !job.identity.answers_to(name) {
            return;
        }
        // A job can have an ad for each of its runs, and be in the queue and in the history at once.
        match found.iter().position(|known| known.identity.global_id == job.identity.global_id) {
            Some(index) if cluster::rank(&job) > cluster::rank(&found[index]) => found[index] = job,
            None if found.len() < MOST_MATCHES => found.push(job),
            _ => {}
        }
    })?;
    match (control::only(name, found)?, members) {
        (Some(job), _) => Ok(Found::Job(job.into())),
        (None, Some(members)) => members.report("in the ads"),
        (None, None) => bail!("no job in the ads is called {name:?}; give its id, such as 812.0, or 812_0 under Slurm"),
    }
}

async fn on_this_node(name: &str) -> Result<Found> {
    match (explain::running_or_ended(name).await, Members::of(name)) {
        (Err(_), Some(mut members)) => {
            last_runs().await?.values().for_each(|job| _ = members.add(job));
            members.report("on this node that you may see")
        }
        (job, _) => Ok(Found::Job(with_its_timeline(job?).await.into())),
    }
}

/// The jobs of one cluster that have been seen so far.
struct Members<'a> {
    queue: Option<&'a str>,
    number: &'a str,
    cluster: Cluster,
    queues: BTreeSet<String>,
    first: Option<JobView>,
}

impl<'a> Members<'a> {
    /// `None` if that is no cluster's name.
    fn of(name: &'a str) -> Option<Self> {
        let (queue, number) = name.split_once('#').map_or((None, name), |(queue, number)| (Some(queue), number));
        let (cluster, queues) = (Cluster::default(), BTreeSet::new());
        number.parse::<u64>().is_ok().then_some(Self { queue, number, cluster, queues, first: None })
    }

    /// Returns false if the job is of no cluster, or of another.
    fn add(&mut self, job: &JobView) -> bool {
        let identity = &job.identity;
        let is_its_own =
            identity.cluster() == Some(self.number) && self.queue.is_none_or(|queue| identity.queue() == Some(queue));
        let Some(process) = identity.number_in_cluster().filter(|_| is_its_own) else { return false };
        if self.queues.len() < MOST_MATCHES {
            self.queues.extend(identity.queue().map(|queue| format!("{queue}#{}", self.number)));
        }
        self.cluster.add(process, job);
        self.first.get_or_insert_with(|| job.clone());
        true
    }

    fn report(self, place: &str) -> Result<Found> {
        let Self { number, queues, first, cluster, .. } = self;
        ensure!(queues.len() <= 1, "{} access points have a cluster {number}; name one of {queues:?}", queues.len());
        let first = first.with_context(|| format!("no job {place} is of cluster {number}, or has that id"))?;
        Ok(Found::Cluster(ClusterReport::new(number, first, cluster.summary()).into()))
    }
}

/// The last run of each job, by its global id.
async fn last_runs() -> Result<BTreeMap<Option<String>, JobView>> {
    let entries = history::entries(&control::Agent::Local, EntryFilter::default(), MOST_ENTRIES).await?;
    let ended = entries.into_iter().filter(|entry| entry.event == Event::Ended).map(|entry| entry.into_job());
    let jobs = ended.chain(control::running_jobs().await.unwrap_or_default());
    Ok(jobs.map(|job| (job.identity.global_id.clone(), job)).collect())
}
