//! The loop that owns all state, and takes each job from discovery to publication.

mod act;
mod bind;
mod claims;
mod decide;
mod discover;
mod fork_gate;
mod job;
mod lend;
mod lifecycle;
mod orders;
mod place;
mod publish;
mod scratch;
pub mod single;
mod turns;
mod visitors;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::{Notify, mpsc, watch};
use tracing::{info, warn};

pub use self::orders::Desk;
use self::{
    claims::Counting,
    job::Job,
    orders::{Letter, Wrapping},
    place::Floor,
    publish::Outbox,
    visitors::Visitors,
};
use crate::{
    config::{Config, STATE_DIR},
    enforce::{
        Enforcer,
        journal::Journal,
        records::{self, NodeRecord, Records},
    },
    model::{Probe, Snapshot, Space},
    scheduler::Scheduler,
    sensors::{Cgroup, CgroupTree, Depth, Meter, Probes, Watch},
};

const TICK: Duration = Duration::from_secs(1);

pub struct Engine {
    config: Arc<Config>,
    tree: CgroupTree,
    floor: Floor,
    probes: Probes,
    enforcer: Enforcer,
    records: Records,
    journal: Journal,
    node: NodeRecord,
    saved_node: NodeRecord,
    schedulers: Vec<Box<dyn Scheduler>>,
    watches: BTreeSet<Watch>,
    /// Running jobs by cgroup id.
    jobs: BTreeMap<u64, Box<Job>>,
    /// Kept for one last scrape.
    ended: Vec<Job>,
    /// Cgroups that outlived their job, with a meter that starts from where that job stopped.
    leftovers: BTreeMap<u64, (Arc<Cgroup>, Meter)>,
    /// Cgroups that a scheduler has said are not jobs.
    disowned: BTreeMap<u64, Arc<Cgroup>>,
    jobs_seen: usize,
    events_lost: BTreeMap<&'static str, u64>,
    file_events_lost: u64,
    events_skipped: BTreeMap<&'static str, u64>,
    skips_read_at: Option<Instant>,
    /// The latest reading of each file system that holds a scratch directory.
    scratch_volumes: BTreeMap<u32, Space>,
    has_new_space: bool,
    /// Jobs that must make room on theirs.
    crowded_out: BTreeSet<u64>,
    ticks: usize,
    next_tick: Instant,
    next_scan: Instant,
    /// The next pass, which is the next tick at the latest.
    next_pass: Instant,
    wake: Arc<Notify>,
    desk: Desk,
    letters: mpsc::Receiver<Letter>,
    wrapping: Vec<Wrapping>,
    counting: Counting,
    visitors: Visitors,
    outbox: Outbox,
    /// Gets each pulse, as a line of JSON.
    trace: Option<File>,
}

impl Engine {
    /// A scheduler notifies `wake` when it has news. An engine that keeps records leaves its probes for the next.
    pub fn new(
        config: Config,
        schedulers: Vec<Box<dyn Scheduler>>,
        wanted_probes: &[Probe],
        records: Records,
        wake: Arc<Notify>,
    ) -> Result<Self> {
        let tree = CgroupTree::find()?;
        let probes = Probes::load(wanted_probes, &config.probes, records.0.is_some());
        for status in &probes.statuses {
            if let Some(cause) = &status.failure {
                warn!(probe = status.probe.name(), "{}: {cause}", status.probe.loss());
            }
        }
        let (now, node): (_, NodeRecord) = (Instant::now(), records.load(records::NODE));
        let (desk, letters) = Desk::open();
        let mut engine = Self {
            journal: Journal::start(
                STATE_DIR.into(),
                records.0.as_ref().map(|records| records.join("spool")),
                config.journal.max_size,
            ),
            config: Arc::new(config),
            tree,
            floor: Floor::read(),
            probes,
            enforcer: Enforcer::start(),
            records,
            saved_node: node.clone(),
            node,
            schedulers,
            watches: BTreeSet::new(),
            jobs: BTreeMap::new(),
            ended: Vec::new(),
            leftovers: BTreeMap::new(),
            disowned: BTreeMap::new(),
            jobs_seen: 0,
            events_lost: BTreeMap::new(),
            file_events_lost: 0,
            events_skipped: BTreeMap::new(),
            skips_read_at: None,
            scratch_volumes: BTreeMap::new(),
            has_new_space: false,
            crowded_out: BTreeSet::new(),
            ticks: 0,
            next_tick: now,
            next_scan: now,
            next_pass: now,
            wake,
            desk,
            letters,
            wrapping: Vec::new(),
            counting: Counting::default(),
            visitors: Visitors::default(),
            outbox: Outbox::default(),
            trace: None,
        };
        engine.write_watches(now);
        engine.probes.replace_other_builds();
        engine.resume();
        Ok(engine)
    }

    pub fn snapshots(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.outbox.snapshots.subscribe()
    }

    pub fn desk(&self) -> Desk {
        self.desk.clone()
    }

    /// Waits for a tick, an event or an order, and makes one pass. Safe to cancel.
    pub async fn step(&mut self) {
        tokio::select! {
            () = tokio::time::sleep_until(self.next_pass.into()) => {}
            () = self.probes.activity() => {}
            () = self.wake.notified() => {}
            Some(letter) = self.letters.recv() => {
                if !self.obey(letter) && Instant::now() < self.next_pass {
                    return;
                }
            }
        }
        self.pass(Instant::now());
        // A stream of events must not keep the schedulers' tasks waiting.
        tokio::task::yield_now().await;
    }

    /// Looks at every job now, and waits until what was decided is in force.
    pub async fn settle(&mut self) {
        let now = Instant::now();
        (self.next_tick, self.next_scan) = (now, now);
        self.pass(now);
        self.enforcer.settled().await;
    }

    pub fn reconfigure(&mut self, config: Config) {
        let old = std::mem::replace(&mut self.config, Arc::new(config));
        self.schedulers.iter_mut().for_each(|scheduler| scheduler.reconfigure(&self.config));
        self.write_watches(Instant::now());
        self.disowned.clear();
        for job in self.jobs.values_mut() {
            (job.config, job.due) = (self.config.for_job(&job.spec.identity), true);
            if (&old.patterns, &old.pilots) != (&self.config.patterns, &self.config.pilots) {
                job.known_since = None;
            }
        }
        (self.floor.has_changed, self.next_tick) = (true, Instant::now());
        self.pass(self.next_tick);
    }

    /// Walls stay, for the next agent or for `slotguard release`.
    pub async fn stop(mut self) {
        self.lend_nothing();
        self.disarm_watches();
        let _ = tokio::time::timeout(Duration::from_secs(10), self.enforcer.settled()).await;
        self.journal.flushed().await;
        if !self.jobs.is_empty() {
            info!("the running jobs keep their limits and probes; `slotguard release` lifts them");
        } else if let Err(error) = crate::sensors::detach_probes() {
            warn!("{error:#}");
        }
    }

    fn pass(&mut self, now: Instant) {
        let is_tick = now >= self.next_tick;
        if is_tick {
            (self.next_tick, self.ticks) = (now + TICK, self.ticks + 1);
        }
        self.next_pass = self.next_tick;
        self.discover(now, is_tick);

        let mut fresh = self.follow_scratch(now, is_tick);
        fresh.extend(&self.crowded_out);
        self.outbox.is_stale |= is_tick || !fresh.is_empty();
        for id in fresh {
            self.with_job(id, Self::review);
        }

        let (mut due, running) = (Vec::new(), self.jobs.len());
        for job in self.jobs.values_mut() {
            let is_urgent = job.due || (is_tick && job.needs_watching()) || job.look_again.is_some_and(|at| at <= now);
            let depth = match turns::depth(self.ticks + job.number, running).filter(|_| is_tick) {
                _ if is_urgent => Some(Depth::Everything),
                Some(Depth::Usage) if job.has_new_walls => Some(Depth::Everything),
                turn => turn,
            };
            if depth >= Some(Depth::Usage) || job.known_since.is_none() {
                due.push((job.id, depth.filter(|&depth| depth >= Depth::Usage)));
            } else if let Some(depth) = depth {
                job.meter.read(&self.probes, job.id, job.cgroup.as_deref(), depth, now);
                job.published = None;
            }
        }
        due.into_iter().for_each(|(id, depth)| self.follow(id, depth, now));
        if let Some(look) = self.jobs.values().filter_map(|job| job.look_again).min() {
            self.wake_at(look);
        }

        self.place(now, is_tick);
        self.let_wrapped_jobs_start();
        self.follow_claims(now, is_tick);
        self.retire(now);
        if self.node != self.saved_node {
            self.records.save(records::NODE, &self.node);
            self.saved_node = self.node.clone();
        }
        self.publish_if_due(now, is_tick);
    }

    fn wake_at(&mut self, time: Instant) {
        self.next_pass = self.next_pass.min(time);
    }

    /// While `work` runs, the job is not among `self.jobs`.
    fn with_job<T>(&mut self, id: u64, work: impl FnOnce(&mut Self, &mut Job) -> T) -> Option<T> {
        let mut job = self.jobs.remove(&id)?;
        job.published = None;
        let outcome = work(self, &mut job);
        self.jobs.insert(id, job);
        Some(outcome)
    }

    fn review(&mut self, job: &mut Job) {
        self.decide(job);
        self.act(job);
    }
}
