//! Waits for something to happen, and steps the core until nothing is left to tell it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::{
    cgroups::Cgroups,
    effects::{Migrations, Outside, Queue},
    machine::MachineMeter,
    mount_table::MountTable,
    records::RecordFiles,
    schedulers::Schedulers,
    scratches::Scratches,
    workers::Workers,
};
use crate::{
    config::{Config, STATE_DIR},
    control::{Link, Received},
    core::{self, Input, Now, State, Ticket, record::Records},
    enforce::Reprieves,
    export::journal::Journal,
    model::{CgroupId, IdSet, JobView, Order, Probe},
    scheduler::{News, Scheduler},
    sensors::{self, CgroupTree, IdleSampler, Probes, clock, gpus::GpuMeter},
};

/// A write that takes longer is shown as failed by then.
const SETTLED_WITHIN: Duration = Duration::from_secs(12);

pub struct Parts {
    pub config: Config,
    pub schedulers: Vec<Box<dyn Scheduler>>,
    pub news: mpsc::UnboundedReceiver<News>,
    pub probes: Vec<Probe>,
    /// A driver that keeps records leaves its probes for the next.
    pub records: Option<RecordFiles>,
    /// Gets each observation, as a line of JSON.
    pub trace: Option<File>,
}

pub struct Driver {
    state: State,
    outside: Outside,
    /// The earlier agent's records, until the core has started.
    recovered: Records,
    news: mpsc::UnboundedReceiver<News>,
    orders: mpsc::Receiver<Received>,
    tickets: u64,
}

impl Driver {
    pub fn new(Parts { config, mut schedulers, news, probes, records, trace }: Parts) -> Result<Self> {
        let tree = CgroupTree::find()?;
        let mut probes = Probes::load(&probes, &config.probes, records.is_some());
        let cgroups = Cgroups::new(tree, probes.thread_lister().map(IdleSampler::start).transpose()?);
        for status in &probes.statuses {
            if let Some(cause) = &status.failure {
                warn!(probe = status.probe.name(), "{}: {cause}", status.probe.loss());
            }
        }
        let recovered = records.as_ref().map(RecordFiles::load).unwrap_or_default();
        let journal =
            Journal::start(STATE_DIR.into(), records.as_ref().map(RecordFiles::spool), config.journal.max_size);
        let ((link, orders), mut machine) = (Link::open(), MachineMeter::default());
        let abilities: BTreeMap<_, _> =
            schedulers.iter().map(|scheduler| (scheduler.source(), scheduler.abilities())).collect();
        for scheduler in schedulers.iter_mut().filter(|scheduler| scheduler.abilities().advertises) {
            scheduler.advertise(&link, &mut probes);
        }
        let schedulers = Schedulers::new(schedulers, &config);
        let config = Arc::new(config);
        let mount_table = MountTable::open()?;
        let state =
            State::new(config.clone(), abilities, machine.topology(), probes.statuses.clone()).tracing(trace.is_some());
        let outside = Outside {
            config,
            cgroups,
            probes,
            schedulers,
            scratches: Scratches::default(),
            machine,
            gpus: GpuMeter::start(),
            mount_table,
            workers: Workers::default(),
            migrations: Migrations::default(),
            reprieves: Reprieves::default(),
            journal,
            records,
            trace,
            link,
            queue: Queue::default(),
            watches: BTreeSet::new(),
            replies: BTreeMap::new(),
            last_ended: None,
        };
        Ok(Self { state, outside, recovered, news, orders, tickets: 0 })
    }

    pub fn link(&self) -> Link {
        self.outside.link.clone()
    }

    pub fn tree(&self) -> &CgroupTree {
        &self.outside.cgroups.tree
    }

    /// Keeps this driver's job off the CPUs that the agent has given to its own jobs.
    pub fn keep_off(&mut self, cpus: IdSet) {
        self.outside.machine.taken_cpus = cpus;
    }

    /// Returns when the jobs that run already have their limits.
    pub async fn start(&mut self) {
        let (records, watches) = (std::mem::take(&mut self.recovered), self.outside.schedulers.watches());
        self.outside.queue.push(Input::Start { records, watches });
        // Before the first reading, which needs the mounts' names.
        self.outside.read_mounts();
        self.drain();
        self.settle().await;
    }

    /// Returns when the probes know each scratch directory, and can tell a write outside it.
    pub async fn find_scratch(&mut self) {
        let deadline = Instant::now() + SETTLED_WITHIN;
        while self.outside.scratches.is_opening() && Instant::now() < deadline {
            self.turn().await;
        }
        self.outside.scratches.start_rounds(self.outside.config.clone(), &mut self.outside.probes, false);
    }

    pub fn reload(&mut self, config: Config) {
        self.outside.schedulers.reconfigure(&config);
        self.outside.queue.push(Input::Watches(self.outside.schedulers.watches()));
        self.outside.config = Arc::new(config);
        self.outside.read_mounts();
        self.tell(Input::Reload(self.outside.config.clone()));
    }

    /// Limits stay, for the next agent or for `slotguard release`.
    pub async fn stop(mut self) {
        self.tell(Input::Stop);
        self.settle().await;
        self.outside.journal.flushed().await;
        if self.outside.cgroups.any_is_registered() || self.outside.schedulers.fail_closed() {
            self.outside.probes.attach_general_io_hooks();
            info!("the running jobs keep their limits and probes; `slotguard release` lifts them");
        } else if let Err(error) = sensors::detach_probes() {
            warn!("{error:#}");
        }
    }

    /// For the one job of `slotguard run`, whose processes have gone. Gives its final view.
    pub async fn finish(&mut self, cgroup: CgroupId) -> Option<JobView> {
        let readings = self.outside.scratches.read_a_last_time(&mut self.outside.probes).await;
        self.outside.queue.push(Input::Disks(readings));
        self.tell(Input::Exited(cgroup));
        self.outside.journal.flushed().await;
        self.outside.last_ended.take()
    }

    /// Waits for the core's timer, an event, a result or an order, and tells the core. Safe to cancel.
    pub async fn turn(&mut self) {
        let timer = Instant::now() + self.state.wake_at().saturating_sub(clock::uptime());
        let wake_at = self.outside.scratches.next_look.map_or(timer, |look| look.min(timer));
        let (mut results, mut news, mut order, mut has_new_mounts) = (Vec::new(), None, None, false);
        tokio::select! {
            () = tokio::time::sleep_until(wake_at.into()) => {}
            () = self.outside.probes.activity() => {}
            () = self.outside.mount_table.changed() => has_new_mounts = true,
            done = self.outside.workers.results() => results = done,
            Some(latest) = self.news.recv() => news = Some(latest),
            Some(received) = self.orders.recv() => order = Some(received),
        }
        // First, so that the core knows of each process that a listing or an order tells of.
        let outside = &mut self.outside;
        outside.take_kernel_events();
        if has_new_mounts {
            outside.read_mounts();
        }
        results.into_iter().for_each(|input| outside.take_result(input));
        match news {
            Some(News::Listing(listing)) => outside.queue.push(Input::Listing(listing)),
            Some(News::History(history)) => outside.queue.push(Input::History(history)),
            Some(News::Cgroup(path)) => {
                outside
                    .cgroups
                    .tree
                    .open(&path)
                    .into_iter()
                    .for_each(|cgroup| outside.describe(cgroup.id, cgroup.path));
            }
            None => {}
        }
        outside.scratches.route_changes(&mut outside.probes);
        let readings = outside.scratches.collect(&mut outside.probes);
        if !readings.is_empty() {
            outside.queue.push(Input::Disks(readings));
        }
        outside
            .scratches
            .hurry_on(&mut outside.probes)
            .into_iter()
            .for_each(|job| outside.queue.push(Input::LastDisk(job)));
        order.into_iter().for_each(|received| self.pass_on(received));
        self.drain();
        if clock::uptime() >= self.state.wake_at() {
            self.tell(Input::Timer);
        }
        // A stream of events must not keep the workers and the schedulers' tasks waiting.
        tokio::task::yield_now().await;
    }

    fn pass_on(&mut self, Received { order, reply }: Received) {
        let outside = &mut self.outside;
        // The caller's cgroup may be so new that no event or scan has shown it.
        if let Order::Wrap { cgroup, .. } | Order::Permit { cgroup, .. } = &order {
            for (path, id) in outside.cgroups.around(cgroup, &outside.watches).collect::<Vec<_>>() {
                outside.describe(id, path);
            }
        }
        self.tickets += 1;
        outside.replies.insert(Ticket(self.tickets), reply);
        outside.queue.push(Input::Order { ticket: Ticket(self.tickets), order });
    }

    fn tell(&mut self, input: Input) {
        self.outside.queue.push(input);
        self.drain();
    }

    fn drain(&mut self) {
        while let Some(input) = self.outside.next_input() {
            let now = Now { uptime: clock::uptime(), epoch_seconds: clock::seconds_since_epoch() };
            core::step(&mut self.state, input, now).into_iter().for_each(|effect| self.outside.carry_out(effect));
        }
    }

    async fn settle(&mut self) {
        let deadline = Instant::now() + SETTLED_WITHIN;
        while self.outside.workers.hold_up_limits() && Instant::now() < deadline {
            self.turn().await;
        }
        self.tell(Input::Publish);
    }
}
