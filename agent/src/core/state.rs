//! All that the core remembers.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    cgroups::Cgroups,
    disks::Disks,
    evictions::Evictions,
    job::Phase,
    jobs::Jobs,
    lending::Lending,
    listings::Listings,
    mounts::Mounts,
    outbox::{Need, Outbox},
    payloads::Payloads,
    permits::Permits,
    placements::Placements,
    publisher::Publisher,
    record::{JobRecord, Judgement, Past, PlacementRecord},
    replies::Reply,
    runs::Runs,
    store::Store,
    verdicts::Verdicts,
};
use crate::{
    config::Config,
    model::{JobKey, JobSpec, Losses, NodeReadings, Probe, ProbeStatus, Problem, Topology, Watch},
};

#[derive(Default)]
pub struct State {
    pub(super) config: Arc<Config>,
    pub(super) node: Node,
    pub(super) is_stopping: bool,
    pub(super) is_tracing: bool,

    pub(super) jobs: Jobs,
    pub(super) listings: Listings,
    pub(super) verdicts: Verdicts,
    pub(super) evictions: Evictions,
    pub(super) placements: Placements,
    pub(super) lending: Lending,
    pub(super) disks: Disks,
    pub(super) mounts: Mounts,
    pub(super) payloads: Payloads,
    pub(super) permits: Permits,
    pub(super) cgroups: Cgroups,
    pub(super) runs: Runs,

    pub(super) replies: Vec<Reply>,
    pub(super) store: Store,
    pub(super) publisher: Publisher,
    pub(super) out: Outbox,
}

/// The machine's last readings, and when the next are due.
#[derive(Default)]
pub struct Node {
    pub probes: Vec<ProbeStatus>,
    pub watches: BTreeSet<Watch>,
    pub readings: NodeReadings,
    pub losses: Losses,
    /// Those that the schedulers see. `None` until they have been asked.
    pub problems: Option<Vec<Problem>>,
    /// The probes' events up to then have come, or have been counted as lost.
    pub events_known_until: Duration,
    pub ticks: usize,
    pub next_tick: Duration,
    pub next_scan: Duration,
}

impl Node {
    pub fn is_up(&self, probe: Probe) -> bool {
        self.probes.iter().any(|status| status.probe == probe && status.failure.is_none())
    }

    /// One that is not wanted is neither up nor down.
    pub fn is_down(&self, probe: Probe) -> bool {
        self.probes.iter().any(|status| status.probe == probe && status.failure.is_some())
    }
}

impl State {
    pub fn new(config: Arc<Config>, topology: Topology, probes: Vec<ProbeStatus>) -> Self {
        let node = Node { probes, ..Node::default() };
        Self { config, node, placements: Placements::new(topology), ..Self::default() }
    }

    /// Each observation becomes an effect too.
    pub fn tracing(self, is_tracing: bool) -> Self {
        Self { is_tracing, ..self }
    }

    /// When [`Input::Timer`](super::Input::Timer) is next needed, since boot.
    pub fn wake_at(&self) -> Duration {
        let alarm = self.out.alarms.first().map(|(time, _)| *time);
        alarm.into_iter().chain(self.publisher.due_at()).fold(self.node.next_tick, Duration::min)
    }

    pub(super) fn add_job(&mut self, phase: Phase, spec: JobSpec, past: Past) -> JobKey {
        let key = self.jobs.new_key(self.out.now.uptime);
        self.jobs.add(key, phase, spec, past);
        self.verdicts.add(key, Judgement { mode: self.config.mode, ..Judgement::default() });
        self.placements.add(key, PlacementRecord::default());
        self.out.need(key, Need::Review);
        key
    }

    /// It must have no cgroup left.
    pub(super) fn remove_job(&mut self, key: JobKey) {
        self.jobs.remove(key);
        self.verdicts.remove(key);
        self.evictions.remove(key);
        self.placements.remove(key);
        self.lending.remove(key);
        self.disks.forget(key, &mut self.out);
        self.mounts.remove(key);
        self.payloads.remove(key);
        self.permits.remove(key);
        self.out.need(key, Need::Review);
    }

    pub(super) fn job_record(&self, key: JobKey) -> Option<JobRecord> {
        let job = self.jobs.get(key)?;
        Some(JobRecord {
            source: job.source(),
            identity: job.is_named().then(|| job.spec.identity.clone()),
            past: job.past.clone(),
            members: job.members.iter().map(|member| member.record().clone()).collect(),
            judgement: self.verdicts.of(key).judgement().clone(),
            evicting_since: self.evictions.since(key),
            placement: self.placements.record(key).clone(),
            permits: self.permits.of(key).into(),
            peak_disk_bytes: job.sample.disk.peak_bytes,
            memory_peaks: job.sample.memory.peaks(),
        })
    }
}
