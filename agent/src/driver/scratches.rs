//! Takes the probes' file events to each job's disk meter, and its readings to the core.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use slotguard_common::file_event::ANYWHERE;
use tracing::warn;

use crate::{
    config::Config,
    model::{CgroupId, Disk, JobKey, Probe},
    sensors::{DiskMeter, Probes, mounts},
};

/// Most rounds end within this time of their start.
const FIRST_LOOK: Duration = Duration::from_millis(50);
const LATER_LOOKS: Duration = Duration::from_millis(200);
/// The core has given up by then.
const HURRIED_FOR: Duration = Duration::from_secs(1);
const HURRIED_LOOKS: Duration = Duration::from_millis(3);
/// A job that outruns the agent must not keep the loop from the others.
const CHANGES_AT_ONCE: usize = 100_000;
/// In one tick. Jobs that started together would otherwise each need a thread in the same moment, every minute.
const JOBS_FOR_EACH_IDLE_ROUND: usize = 50;
const LAST_READING_WITHIN: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Scratches {
    config: Arc<Config>,
    /// The probes name a scratch directory by the cgroup that it is followed for.
    followed: BTreeMap<CgroupId, Followed>,
    cgroups: BTreeMap<JobKey, CgroupId>,
    hurried: BTreeMap<JobKey, Hurry>,
    events_lost: u64,
    /// When to look for ended rounds. `None` while no meter is busy.
    pub next_look: Option<Instant>,
}

struct Followed {
    job: JobKey,
    meter: DiskMeter,
    limit_bytes: Option<u64>,
}

/// A job whose scratch is wanted as it is now, at once.
struct Hurry {
    deadline: Instant,
    /// A round that began earlier may lack the job's last changes.
    has_begun: bool,
}

impl Scratches {
    pub fn follow(&mut self, job: JobKey, cgroup: CgroupId, meter: DiskMeter, probes: &mut Probes) {
        self.forget(job, probes);
        self.cgroups.insert(job, cgroup);
        self.followed.insert(cgroup, Followed { job, meter, limit_bytes: None });
        self.next_look.get_or_insert(Instant::now() + FIRST_LOOK);
    }

    pub fn forget(&mut self, job: JobKey, probes: &mut Probes) {
        if let Some(cgroup) = self.cgroups.remove(&job) {
            self.followed.remove(&cgroup);
            probes.forget_scratch(cgroup);
        }
    }

    pub fn is_opening(&self) -> bool {
        self.followed.values().any(|followed| followed.meter.is_opening())
    }

    pub fn set_limit(&mut self, job: JobKey, bytes: Option<u64>) {
        if let Some(followed) = self.cgroups.get(&job).and_then(|cgroup| self.followed.get_mut(cgroup)) {
            followed.limit_bytes = bytes;
        }
    }

    pub fn route_changes(&mut self, probes: &mut Probes) {
        for change in std::iter::from_fn(|| probes.next_change()).take(CHANGES_AT_ONCE) {
            if change.is(ANYWHERE) {
                let meters = self.followed.values_mut().map(|followed| &mut followed.meter);
                meters
                    .filter(|meter| meter.devices.contains(&change.event.device))
                    .for_each(|meter| meter.note(change.clone()));
            } else if let Some(followed) = self.followed.get_mut(&CgroupId(change.event.job)) {
                followed.meter.note(change);
            }
        }
    }

    /// The readings of the rounds that have ended.
    pub fn collect(&mut self, probes: &mut Probes) -> Vec<(JobKey, Disk)> {
        if self.next_look.is_none() {
            return Vec::new();
        }
        let collect =
            |followed: &mut Followed| Some((followed.job, followed.meter.collect(probes, &self.config.disk)?));
        let readings = self.followed.values_mut().filter_map(collect).collect();
        self.look_again_after(LATER_LOOKS);
        readings
    }

    /// Asks for a reading of all that the job has written so far. [`Self::hurry_on`] must follow.
    pub fn hurry(&mut self, job: JobKey) {
        self.hurried.insert(job, Hurry { deadline: Instant::now() + HURRIED_FOR, has_begun: false });
        self.next_look = Some(Instant::now());
    }

    /// Starts the rounds that [`Self::hurry`] has asked for. Returns the jobs whose last readings have been collected.
    pub fn hurry_on(&mut self, probes: &mut Probes) -> Vec<JobKey> {
        let (mut done, now) = (Vec::new(), Instant::now());
        self.hurried.retain(|job, hurry| {
            let followed = self.cgroups.get(job).and_then(|cgroup| self.followed.get_mut(cgroup));
            let Some(followed) = followed.filter(|_| now < hurry.deadline) else { return false };
            if hurry.has_begun && followed.meter.is_idle() && followed.meter.is_complete() {
                done.push(*job);
                return false;
            }
            if followed.meter.is_idle() {
                // If this fails, the next tick says so.
                let _ = probes.start_epoch(probes.shared_volumes.clone());
                followed.meter.start_round(now, followed.limit_bytes, true);
                hurry.has_begun = true;
            }
            followed.meter.is_busy()
        });
        if !self.hurried.is_empty() {
            self.next_look = Some(now + HURRIED_LOOKS);
        }
        done
    }

    fn look_again_after(&mut self, pause: Duration) {
        let (is_busy, now) = (self.followed.values().any(|followed| followed.meter.is_busy()), Instant::now());
        let planned = self.next_look.filter(|&look| look > now);
        self.next_look = is_busy.then(|| planned.map_or(now + pause, |look| look.min(now + pause)));
    }

    pub fn start_rounds(&mut self, config: Arc<Config>, probes: &mut Probes, is_last: bool) {
        self.config = config;
        let table = std::cell::LazyCell::new(|| mounts::of("self"));
        let volumes = self.config.volumes.iter();
        let volumes =
            volumes.filter_map(|volume| Some((volume.name.0.clone(), mounts::device_at(&table, &volume.path.0)?)));
        if let Err(error) = probes.start_epoch(volumes.collect()) {
            warn!("the probes will miss changes to files: {error:#}");
        }
        let lost = probes.lost().get(Probe::Files.name()).copied().unwrap_or(0);
        let has_lost_more = std::mem::replace(&mut self.events_lost, lost) != lost;
        let (mut devices, now) = (BTreeSet::new(), Instant::now());
        let mut turns = 0..=self.followed.len() / JOBS_FOR_EACH_IDLE_ROUND;
        for Followed { meter, limit_bytes, .. } in self.followed.values_mut() {
            if has_lost_more {
                meter.note_lost_events();
            }
            let is_prompt = devices.insert(meter.devices.first().copied());
            if is_last || meter.has_news() || (meter.is_stale(now, is_prompt) && (is_prompt || turns.next().is_some()))
            {
                meter.start_round(now, *limit_bytes, is_last);
            }
        }
        self.look_again_after(FIRST_LOOK);
    }

    /// Takes the final readings of jobs whose processes have all gone.
    pub async fn read_a_last_time(&mut self, probes: &mut Probes) -> Vec<(JobKey, Disk)> {
        let (deadline, mut has_started, mut readings) = (Instant::now() + LAST_READING_WITHIN, false, Vec::new());
        while Instant::now() < deadline {
            self.route_changes(probes);
            readings.extend(self.collect(probes));
            let meters = || self.followed.values().map(|followed| &followed.meter);
            if !meters().any(DiskMeter::is_busy) {
                if !meters().any(DiskMeter::is_idle) || (has_started && meters().all(DiskMeter::is_complete)) {
                    break;
                }
                self.start_rounds(self.config.clone(), probes, true);
                has_started = true;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        readings
    }
}
