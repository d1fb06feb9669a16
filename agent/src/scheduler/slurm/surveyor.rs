//! Asks slurmctld once about each run that comes to the node, and lists the node's runs for the core.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use tokio::{
    sync::{Notify, OnceCell, mpsc, watch},
    time::{sleep, timeout},
};
use tracing::warn;

use super::{
    allocation, cgroups,
    runs::{self, Name, SharedRuns},
    scratch,
    tools::Tools,
};
use crate::{
    config,
    model::{Finished, Listed, Listing, Source},
    scheduler::interface::News,
    sensors::{CgroupTree, clock},
};

/// A listing takes only a look at the node's cgroups.
const LISTED_EVERY: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The two sources of a listing. The second is silent for as long as some run awaits its name.
const NODE: &str = "slurmd";
const CONTROLLER: &str = "slurmctld";

#[derive(Default)]
pub struct Wishes {
    pub for_a_listing: Notify,
    pub for_a_look_up: Notify,
    pub has_asked: AtomicBool,
    pub for_history: AtomicBool,
}

#[derive(Clone)]
pub struct Surveyor {
    pub tools: Tools,
    pub tree: CgroupTree,
    pub runs: SharedRuns,
    pub config: watch::Receiver<config::Slurm>,
    pub wishes: Arc<Wishes>,
    pub news: mpsc::UnboundedSender<News>,
    /// Why the last look-up failed.
    pub failure: watch::Sender<Option<String>>,
    /// The node's name, for a scope that does not have it in its own.
    pub own_name: OnceCell<String>,
}

impl Surveyor {
    /// One call is outstanding at a time, and a controller that fails is asked ever less often, however many jobs wait.
    pub async fn name_runs(self) {
        let mut pause = FIRST_PAUSE;
        loop {
            let Some(job) = self.next_to_ask_about() else {
                self.failure.send_replace(None);
                self.wishes.for_a_listing.notify_one();
                self.wishes.for_a_look_up.notified().await;
                continue;
            };
            let Err(cause) = self.name(&job).await.map_err(|error| format!("{error:#}")) else {
                self.failure.send_replace(None);
                pause = FIRST_PAUSE;
                continue;
            };
            if self.failure.send_replace(Some(cause.clone())).as_ref() != Some(&cause) {
                warn!("new jobs have the limits of a guess until Slurm says who they are: {cause}");
            }
            sleep(pause.mul_f64(1.0 + fastrand::f64() / 2.0)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Chosen at random, so that a job whose answer cannot be read keeps no other waiting for good.
    fn next_to_ask_about(&self) -> Option<String> {
        let runs = self.runs.lock();
        let waiting = runs.current.iter().filter(|(_, run)| matches!(run.name, Name::Awaited) || run.must_ask_again);
        fastrand::choice(waiting.collect::<Vec<_>>()).map(|(job, _)| job.clone())
    }

    async fn name(&self, job: &str) -> Result<()> {
        let node = match cgroups::node_in(job) {
            Some(node) => node,
            None => self.own_name.get_or_init(|| self.tools.node_name()).await,
        };
        let name = cgroups::name_of_job(job).unwrap_or_default();
        let found = allocation::look_up(&self.tools, name, node).await?;
        let scratch = found.as_ref().and_then(|found| scratch::of(found, &self.config.borrow()));
        let mut runs = self.runs.lock();
        let Some(run) = runs.current.get_mut(job) else { return Ok(()) };
        run.must_ask_again = false;
        match &mut run.name {
            Name::Known(known) => known.is_suspended = found.is_some_and(|found| found.is_suspended),
            name => {
                *name = found.map_or(Name::Unknown, |found| Name::Known(found.into()));
                run.scratch = scratch;
                run.guessed_steps.iter().for_each(|step| _ = self.news.send(News::Cgroup(step.clone())));
            }
        }
        Ok(())
    }

    pub async fn list_runs(self) {
        let mut has_caught_up = false;
        loop {
            let _ = timeout(LISTED_EVERY, self.wishes.for_a_listing.notified()).await;
            let (now, config) = (clock::uptime(), self.config.borrow().clone());
            let mut runs = self.runs.lock();
            runs.see_all(|job| runs::sight(&self.tree, job), now);
            for (job, run) in &mut runs.current {
                if let Name::Known(known) = &mut run.name {
                    known.is_suspended = known.is_suspended && self.has_a_frozen_step(job);
                }
            }
            let (all, running) = (|| runs.current.values(), || runs.current.values().filter(|run| !run.is_over(now)));
            let awaits_a_name = running().any(|run| matches!(run.name, Name::Awaited));
            // The core would take the jobs that it has recovered for ended, if a listing lacked them. It has had their
            // cgroups described by the time that it first asks.
            has_caught_up |= !awaits_a_name && self.wishes.has_asked.load(Ordering::Relaxed);
            if has_caught_up && !running().any(|run| run.must_ask_again) {
                let daemons: BTreeSet<_> =
                    [NODE].into_iter().chain(awaits_a_name.then_some(CONTROLLER)).map(String::from).collect();
                let running = running().filter_map(|run| run.listed(&config, now)).collect();
                let listing =
                    Listing { source: Source::Slurm, daemon: NODE.into(), daemons, asked: now, received: now, running };
                let _ = self.news.send(News::Listing(listing));
            }
            if self.wishes.for_history.swap(false, Ordering::Relaxed) {
                let _ = self
                    .news
                    .send(News::History(all().filter_map(|run| run.listed(&config, now)).flat_map(by_step).collect()));
            }
            if all().any(|run| matches!(run.name, Name::Awaited)) {
                self.wishes.for_a_look_up.notify_one();
            }
        }
    }

    fn has_a_frozen_step(&self, job: &str) -> bool {
        let is_frozen = |step: &str| {
            self.tree.open(&format!("{step}/user")).is_ok_and(|user| user.number("cgroup.freeze") == Some(1))
        };
        self.tree.children(job).iter().any(|(step, _)| is_frozen(step))
    }
}

/// Each step that went before its run was named is a job of its own to the core.
fn by_step(run: Listed) -> Vec<Finished> {
    let finished =
        |step: &String| Finished { first_pid: None, job: Listed { cgroup_endings: vec![step.clone()], ..run.clone() } };
    run.cgroup_endings.iter().map(finished).collect()
}
