//! The loop that owns all state, and takes each job from discovery to publication.

mod decide;
mod discover;
mod job;
mod lifecycle;
mod place;
mod publish;
mod scratch;
pub mod single;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::{Notify, watch};
use tracing::warn;

use self::job::Job;
pub use self::publish::Visitors;
use crate::{
    config::Config,
    enforce::{Enforcer, records::Records},
    model::{Action, IdSet, Probe, Rule, Snapshot, Space, Topology},
    scheduler::Scheduler,
    sensors::{self, Cgroup, CgroupTree, Meter, Probes, Watch},
};

const TICK: Duration = Duration::from_secs(1);

pub struct Engine {
    config: Config,
    tree: CgroupTree,
    topology: Topology,
    probes: Probes,
    enforcer: Enforcer,
    records: Records,
    schedulers: Vec<Box<dyn Scheduler>>,
    watches: BTreeSet<Watch>,
    /// Running jobs by cgroup id.
    jobs: BTreeMap<u64, Job>,
    /// Kept for one last scrape.
    ended: Vec<Job>,
    /// Cgroups that outlived their job, with a meter that starts from where that job stopped.
    leftovers: BTreeMap<u64, (Arc<Cgroup>, Meter)>,
    /// Cgroups that a scheduler has said are not jobs.
    disowned: BTreeMap<u64, Arc<Cgroup>>,
    actions: BTreeMap<(Rule, Action), u64>,
    events_lost: BTreeMap<&'static str, u64>,
    file_events_lost: u64,
    /// The latest reading of each file system that holds a scratch directory.
    scratch_volumes: BTreeMap<u32, Space>,
    /// Jobs that must make room on theirs.
    crowded_out: BTreeSet<u64>,
    /// When to collect the disk readings that are under way.
    next_look: Option<Instant>,
    next_tick: Instant,
    next_scan: Instant,
    wake: Arc<Notify>,
    snapshots: watch::Sender<Arc<Snapshot>>,
    pub visitors: Visitors,
    /// CPUs that another engine's jobs hold.
    pub taken_elsewhere: IdSet,
}

impl Engine {
    /// A scheduler notifies `wake` when it has news.
    pub fn new(
        config: Config,
        schedulers: Vec<Box<dyn Scheduler>>,
        wanted_probes: &[Probe],
        records: Records,
        wake: Arc<Notify>,
    ) -> Result<Self> {
        let probes = Probes::load(wanted_probes, &config.probes.disable);
        for status in &probes.statuses {
            if let Some(cause) = &status.failure {
                warn!(probe = status.probe.name(), "{}: {cause}", status.probe.loss());
            }
        }
        let topology = sensors::topology::of_this_machine().unwrap_or_else(|error| {
            warn!("jobs get no cpuset: {error:#}");
            Topology::default()
        });
        let now = Instant::now();
        let mut engine = Self {
            enforcer: Enforcer::new(config.mode),
            config,
            tree: CgroupTree::find()?,
            topology,
            probes,
            records,
            schedulers,
            watches: BTreeSet::new(),
            jobs: BTreeMap::new(),
            ended: Vec::new(),
            leftovers: BTreeMap::new(),
            disowned: BTreeMap::new(),
            actions: BTreeMap::new(),
            events_lost: BTreeMap::new(),
            file_events_lost: 0,
            scratch_volumes: BTreeMap::new(),
            crowded_out: BTreeSet::new(),
            next_look: None,
            next_tick: now,
            next_scan: now,
            wake,
            snapshots: watch::Sender::default(),
            visitors: Visitors::default(),
            taken_elsewhere: IdSet::default(),
        };
        engine.update_watches(now);
        Ok(engine)
    }

    pub fn snapshots(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshots.subscribe()
    }

    /// Waits for a tick or an event, and makes one pass. Safe to cancel.
    pub async fn step(&mut self) {
        let due = self.next_look.map_or(self.next_tick, |look| look.min(self.next_tick));
        tokio::select! {
            () = tokio::time::sleep_until(due.into()) => {}
            () = self.probes.activity() => {}
            () = self.wake.notified() => {}
        }
        self.pass(Instant::now());
        // A stream of events must not keep scrapes waiting.
        tokio::task::yield_now().await;
    }

    /// Looks at every job now, and waits until what was decided is in force.
    pub async fn settle(&mut self) {
        let now = Instant::now();
        (self.next_tick, self.next_scan) = (now, now);
        self.pass(now);
        self.enforcer.settled().await;
    }

    fn pass(&mut self, now: Instant) {
        let is_tick = now >= self.next_tick;
        if is_tick {
            self.next_tick = now + TICK;
        }
        self.discover(now, is_tick);

        let mut fresh = self.follow_scratch(now, is_tick);
        fresh.extend(&self.crowded_out);

        let due = |job: &&Job| is_tick || job.due || job.known_since.is_none();
        let due: Vec<u64> = self.jobs.values().filter(due).map(|job| job.id).collect();
        for id in fresh.into_iter().filter(|id| due.binary_search(id).is_err()) {
            let Some(mut job) = self.jobs.remove(&id) else { continue };
            self.decide(&mut job);
            self.act(&mut job);
            self.jobs.insert(id, job);
        }
        for id in due {
            let Some(mut job) = self.jobs.remove(&id) else { continue };
            self.measure(&mut job, now);
            if let Some(mut job) = self.follow(job, now) {
                self.decide(&mut job);
                self.act(&mut job);
                self.jobs.insert(id, job);
            }
        }
        self.place();
        self.retire(now);
        self.publish(now);
    }
}
