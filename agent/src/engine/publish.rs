//! Builds the snapshot that scrapes and the control socket answer from.

use std::{
    cell::LazyCell,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashSet, HashSetExt};
use tokio::sync::watch;

use super::{Engine, TICK, job::Job, turns};
use crate::{
    model::{DomainView, IdSet, JobState, JobView, Mode, NodeReadings, NodeView, Probe, Snapshot},
    sensors::{Background, clock, node},
};

/// A job is listed without a name only if its scheduler is slower than this.
const NAMELESS_AFTER: Duration = Duration::from_secs(10);
/// A burst of events makes one snapshot, not one each.
const AT_MOST_EVERY: Duration = Duration::from_millis(200);
const TICKS_BETWEEN_NODE_READINGS: usize = 3;

#[derive(Default)]
pub struct Outbox {
    pub snapshots: watch::Sender<Arc<Snapshot>>,
    pub is_stale: bool,
    changes: u64,
    published_at: Option<Instant>,
    readings: NodeReadings,
    /// The size and the free bytes of the scheduler's scratch volume.
    space: Background<Option<(u64, u64)>>,
}

impl Outbox {
    /// For what the relay should hear of at once.
    pub fn note_change(&mut self) {
        (self.is_stale, self.changes) = (true, self.changes + 1);
    }
}

impl Engine {
    pub(super) fn publish_if_due(&mut self, now: Instant, is_tick: bool) {
        if is_tick {
            self.read_node();
        }
        match self.outbox.published_at.map(|then| then + AT_MOST_EVERY) {
            _ if !self.outbox.is_stale => {}
            Some(earliest) if now < earliest && !is_tick => self.wake_at(earliest),
            _ => self.publish(now),
        }
    }

    fn read_node(&mut self) {
        let outbox = &mut self.outbox;
        let mut space = outbox.readings.scratch_size_bytes.zip(outbox.readings.scratch_free_bytes);
        space = outbox.space.collect().unwrap_or(space);
        if self.ticks % TICKS_BETWEEN_NODE_READINGS == 1 {
            outbox.readings = node::read();
            if let Some(directory) = self.schedulers.iter().find_map(|scheduler| scheduler.scratch_root()) {
                outbox.space.start(move || node::space(&directory));
            }
        }
        (outbox.readings.scratch_size_bytes, outbox.readings.scratch_free_bytes) = space.unzip();
    }

    pub(super) fn publish(&mut self, now: Instant) {
        (self.outbox.is_stale, self.outbox.published_at) = (false, Some(now));
        self.visitors.expire(now, self.config.scrape_interval);
        let running = self.jobs.values_mut().filter(|job| {
            job.started.is_some_and(|started| job.known_since.is_some() || now - started > NAMELESS_AFTER)
        });
        let ended = self.ended.iter_mut().rev().filter(|job| job.known_since.is_some());
        let mut views: Vec<_> = running.map(Box::as_mut).chain(ended).map(Job::shared_view).collect();
        views.extend(self.visitors.all().cloned().chain(self.unguarded()).map(Arc::new));
        let jobs = one_for_each_series(&views);

        self.outbox.snapshots.send_replace(Arc::new(Snapshot {
            node: self.node_view(&jobs),
            jobs,
            probes: self.probes.statuses.clone(),
            events_lost: self.events_lost.clone(),
            events_skipped: self.events_skipped.clone(),
            actions: self.node.actions.iter().copied().collect(),
        }));
    }

    fn node_view(&self, jobs: &[Arc<JobView>]) -> NodeView {
        let now = clock::uptime().as_secs();
        let running = || jobs.iter().filter(|job| job.state != JobState::Ended);
        let taken: IdSet = running().filter_map(|job| job.own_cpus.as_ref()).chain([&self.floor.set_aside]).collect();
        // Where some job has no CPUs of its own, nobody knows which are free.
        let is_all_placed = self.is_placing() && running().all(|job| job.placed);
        let domains = self.floor.topology.domains.iter().map(|domain| DomainView {
            mems: domain.mems.clone(),
            cpus: domain.cpus.clone(),
            free_cpus: is_all_placed.then(|| domain.cpus.without(&taken).len()),
        });
        let unused =
            |job: &Arc<JobView>| job.request.disk_bytes.unwrap_or(0).saturating_sub(job.sample.disk.bytes.unwrap_or(0));
        let is_failed = |status: &crate::model::ProbeStatus| {
            status.failure.is_some() && !self.config.probes.disable.contains(&status.probe)
        };
        let unprobed = self.jobs.values().filter(|job| !job.meter.is_probed && job.started.is_some());
        NodeView {
            mode: self.config.mode,
            domains: domains.collect(),
            readings: NodeReadings { restart_pending: node::is_restart_pending(), ..self.outbox.readings.clone() },
            unreserved_scratch_bytes: self
                .outbox
                .readings
                .scratch_free_bytes
                .map(|free| running().map(unused).fold(free, u64::saturating_sub)),
            healthy: !self.probes.statuses.iter().any(is_failed) && !running().any(|job| job.eviction_overdue),
            breaker_open: self.node.breaker.is_open(now),
            closed: self.config.mode == Mode::Enforce && self.node.hangs.close_the_node(&self.config.gate, now),
            unprobed_jobs: if self.probes.is_up(Probe::Jobs) { unprobed.count() as u64 } else { 0 },
            moves: self.node.moves,
            changes: self.outbox.changes,
            journal_errors: self.journal.errors(),
            reading_interval_seconds: TICK.as_secs_f64() * turns::ticks_between_usage_readings(self.jobs.len()) as f64,
        }
    }

    /// Jobs that a scheduler runs with no cgroup for us to guard.
    fn unguarded(&self) -> Vec<JobView> {
        if self.jobs.values().any(|job| job.known_since.is_none() && job.started.is_some()) {
            return Vec::new();
        }
        let all = self.jobs.values().map(|job| &**job).chain(&self.ended);
        let guarded = LazyCell::new(|| all.map(|job| &job.spec.identity.global_id).collect::<HashSet<_>>());
        let roster =
            self.schedulers.iter().flat_map(|scheduler| scheduler.roster(&|job| !guarded.contains(&job.global_id)));
        roster
            .map(|job| JobView {
                identity: job.identity,
                request: job.request,
                state: JobState::Unguarded,
                ..JobView::default()
            })
            .collect()
    }
}

/// The first wins, so a job that runs again on the same slot takes over the series of its earlier run.
fn one_for_each_series(views: &[Arc<JobView>]) -> Vec<Arc<JobView>> {
    let mut seen = HashSet::with_capacity(views.len());
    let firsts =
        views.iter().filter(|job| job.identity.id.is_none() || seen.insert((&job.identity.id, &job.identity.slot)));
    firsts.cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_named_jobs_share_a_series_whatever_their_state() {
        let job = |id: Option<&str>, state| {
            let mut job = JobView { state, ..JobView::default() };
            job.identity.id = id.map(String::from);
            Arc::new(job)
        };
        let (named, nameless) = (job(Some("a"), JobState::Running), job(None, JobState::Running));
        let [frozen, ended] = [JobState::Frozen, JobState::Ended].map(|state| job(Some("a"), state));
        let views = [named.clone(), frozen, nameless.clone(), nameless.clone(), ended];
        assert_eq!(one_for_each_series(&views), [named, nameless.clone(), nameless]);
    }
}
