//! Takes the probes' file events to each job's disk meter, and its readings back to the job.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use slotguard_common::file_event::ANYWHERE;
use tracing::warn;

use super::{Engine, job::Job};
use crate::{
    model::{Disk, Probe},
    policy::{self, Tenant},
    sensors::{DiskMeter, mounts},
};

/// After a tick, by when most rounds have ended.
const FIRST_LOOK: Duration = Duration::from_millis(50);
const LATER_LOOKS: Duration = Duration::from_millis(200);
/// A job that outruns the agent must not keep the loop from the others.
const CHANGES_PER_PASS: usize = 100_000;
/// The time that a scheduler gets to delete an evicted job's files.
const CLEANED_UP_WITHIN: Duration = Duration::from_secs(60);
const LAST_READING_WITHIN: Duration = Duration::from_secs(120);

impl Engine {
    /// Gives the jobs that have a new reading.
    pub(super) fn follow_scratch(&mut self, now: Instant, is_tick: bool) -> Vec<u64> {
        self.route_changes();
        let fresh = self.collect_readings();
        if is_tick {
            self.start_rounds(now, false);
        }
        if std::mem::take(&mut self.has_new_space) || (is_tick && !self.crowded_out.is_empty()) {
            self.make_room(now);
        }
        let is_busy = self.jobs.values().filter_map(|job| job.disk.as_ref()).any(DiskMeter::is_busy);
        if is_busy {
            self.wake_at(now + if is_tick { FIRST_LOOK } else { LATER_LOOKS });
        }
        fresh
    }

    /// For jobs whose processes have all gone.
    pub(super) async fn read_scratch_a_last_time(&mut self) {
        let deadline = Instant::now() + LAST_READING_WITHIN;
        let mut has_started = false;
        while Instant::now() < deadline {
            self.route_changes();
            self.collect_readings();
            let meters = || self.jobs.values().filter_map(|job| job.disk.as_ref());
            if !meters().any(DiskMeter::is_busy) {
                if !meters().any(DiskMeter::is_idle) || (has_started && meters().all(DiskMeter::is_complete)) {
                    return;
                }
                self.start_rounds(Instant::now(), true);
                has_started = true;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    fn route_changes(&mut self) {
        for change in std::iter::from_fn(|| self.probes.next_change()).take(CHANGES_PER_PASS) {
            if change.is(ANYWHERE) {
                let meters = self.jobs.values_mut().filter_map(|job| job.disk.as_mut());
                meters
                    .filter(|meter| meter.device == Some(change.event.device))
                    .for_each(|meter| meter.note(change.clone()));
            } else if let Some(meter) = self.jobs.get_mut(&change.event.job).and_then(|job| job.disk.as_mut()) {
                meter.note(change);
            }
        }
    }

    fn start_rounds(&mut self, now: Instant, is_last: bool) {
        if let Err(error) = self.probes.start_epoch(self.shared_volumes()) {
            warn!("the probes will miss changes to files: {error:#}");
        }
        let lost = self.probes.lost().get(Probe::Files.name()).copied().unwrap_or(0);
        let has_lost_more = std::mem::replace(&mut self.file_events_lost, lost) != lost;
        let mut devices = BTreeSet::new();
        for job in self.jobs.values_mut() {
            let Some(meter) = &mut job.disk else { continue };
            if has_lost_more {
                meter.note_lost_events();
            }
            meter.start_round(now, job.meter.sample.disk.limit_bytes, devices.insert(meter.device), is_last);
        }
    }

    fn shared_volumes(&self) -> BTreeMap<String, u32> {
        let table = std::cell::LazyCell::new(|| mounts::of("self"));
        let volumes = self.config.volumes.iter();
        volumes.filter_map(|volume| Some((volume.name.0.clone(), mounts::device_at(&table, &volume.path.0)?))).collect()
    }

    fn collect_readings(&mut self) -> Vec<u64> {
        let mut fresh = Vec::new();
        for job in self.jobs.values_mut() {
            let Some(reading) = job.disk.as_mut().and_then(|meter| meter.collect(&mut self.probes, &self.config.disk))
            else {
                continue;
            };
            self.scratch_volumes.extend(reading.space.map(|space| (space.device, space)));
            self.has_new_space = true;
            let disk = &mut job.meter.sample.disk;
            let peak_bytes = reading.peak_bytes.max(job.record.peak_disk_bytes);
            let reading = Disk { limit_bytes: disk.limit_bytes, peak_bytes, ..reading };
            job.record.peak_disk_bytes = peak_bytes;
            if std::mem::replace(disk, reading) != *disk {
                fresh.push(job.id);
            }
        }
        fresh
    }

    /// Marks, on each nearly full volume, the job that must go.
    fn make_room(&mut self, now: Instant) {
        let was_just_evicted =
            |job: &&Job| job.is_condemned() && job.ended.is_some_and(|ended| now - ended < CLEANED_UP_WITHIN);
        let mut tenants = BTreeMap::<u32, Vec<Tenant>>::new();
        for job in self.jobs.values().map(|job| &**job).chain(self.ended.iter().filter(was_just_evicted)) {
            let (disk, limit) = (&job.meter.sample.disk, job.limits.as_ref().and_then(|limits| limits.disk));
            let tenant = Tenant { job: job.id, disk, limit, is_leaving: job.is_condemned() };
            if let Some(space) = disk.space {
                tenants.entry(space.device).or_default().push(tenant);
            }
        }
        self.scratch_volumes.retain(|device, _| tenants.contains_key(device));
        let nearly_full = self.config.rules.disk_limit.nearly_full;
        let volumes = self.scratch_volumes.values();
        self.crowded_out =
            volumes.filter_map(|&space| policy::crowded_out(space, nearly_full, &tenants[&space.device])).collect();
    }
}
