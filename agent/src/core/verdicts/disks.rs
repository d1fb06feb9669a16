//! Which scratch directories are measured, and which job must make room on a nearly full volume.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    config::Config,
    core::{
        job::{FollowedScratch, Job, Jobs, Phase},
        messages::{Effect, Need, Outbox},
    },
    model::{Disk, JobKey, Space},
    policy::disk_limit::{self, DiskUser},
};

/// The time that a scheduler gets to delete an evicted job's files.
const CLEANED_UP_WITHIN: Duration = Duration::from_secs(60);

/// Has the job's scratch measured. The directory is found through the job's oldest cgroup.
pub fn follow_scratch(job: &mut Job, limit_bytes: Option<u64>, out: &mut Outbox) {
    job.sample.disk.limit_bytes = limit_bytes;
    let Some((member, scratch)) = job.members.first().zip(job.spec.scratch.as_ref()) else {
        return forget_scratch(job, out);
    };
    let cgroup = member.id();
    let (source, first_pid) = (job.source(), job.past.first_pid);
    job.scratch.take_if(|known| known.cgroup != cgroup || known.scratch != *scratch);
    let followed = job.scratch.get_or_insert_with(|| {
        out.push(Effect::FollowScratch { job: job.key, source, cgroup, first_pid, scratch: scratch.clone() });
        FollowedScratch {
            cgroup,
            scratch: scratch.clone(),
            since: out.now.uptime,
            limit_bytes: None,
            earlier_walks: job.sample.disk.walks.unwrap_or(0),
            earlier_drift_bytes: job.sample.disk.drift_bytes.unwrap_or(0),
        }
    });
    if followed.limit_bytes != limit_bytes {
        followed.limit_bytes = limit_bytes;
        out.push(Effect::SetDiskLimit { job: job.key, bytes: limit_bytes });
    }
}

pub fn forget_scratch(job: &mut Job, out: &mut Outbox) {
    if job.scratch.take().is_some() {
        out.push(Effect::ForgetScratch(job.key));
    }
}

/// The file systems that hold scratch directories.
#[derive(Default)]
pub struct Volumes {
    /// The latest reading of each that is nearly full, by device.
    nearly_full: BTreeMap<u32, Space>,
    is_short_of_room: bool,
}

impl Volumes {
    /// Whether some job has been chosen to make room.
    pub fn is_short_of_room(&self) -> bool {
        self.is_short_of_room
    }

    pub fn take_readings(&mut self, readings: Vec<(JobKey, Disk)>, jobs: &mut Jobs, config: &Config, out: &mut Outbox) {
        for (key, reading) in readings {
            let Some(Job { scratch: Some(followed), sample, .. }) = jobs.get_mut(key) else { continue };
            self.nearly_full.extend(reading.space.map(|space| (space.device, space)));
            let last = &sample.disk;
            // A job takes no space for holes or clones, and has written none of their bytes.
            let sure_bytes =
                if reading.upper_bound { reading.sure_bytes.min(sample.io.write_bytes) } else { reading.sure_bytes };
            let disk = Disk {
                limit_bytes: last.limit_bytes,
                sure_bytes,
                peak_bytes: reading.peak_bytes.max(last.peak_bytes),
                walks: reading.walks.map(|walks| followed.earlier_walks + walks).max(last.walks),
                drift_bytes: reading
                    .drift_bytes
                    .map(|bytes| followed.earlier_drift_bytes + bytes)
                    .max(last.drift_bytes),
                ..reading
            };
            if sample.disk != disk {
                sample.disk = disk;
                out.need(key, Need::Review);
            }
        }
        self.make_room(jobs, config, out);
    }

    /// Chooses, on each nearly full volume, the job that must go.
    pub fn make_room(&mut self, jobs: &mut Jobs, config: &Config, out: &mut Outbox) {
        let threshold = config.rules.disk_limit.nearly_full;
        self.nearly_full.retain(|_, &mut space| disk_limit::is_nearly_full(space, threshold));
        if self.nearly_full.is_empty() && !self.is_short_of_room {
            return;
        }
        let mut users = BTreeMap::<u32, Vec<DiskUser>>::new();
        for job in jobs.iter() {
            let is_leaving = job.assessment.is_condemned();
            let still_holds_files = match job.phase {
                Phase::Empty { since: at } | Phase::Over { since: at } | Phase::Ended { at } => {
                    is_leaving && out.now.uptime < at + CLEANED_UP_WITHIN
                }
                _ => true,
            };
            if let Some(space) = job.sample.disk.space.filter(|_| still_holds_files) {
                let limit = job.assessment.limits.as_ref().and_then(|limits| limits.disk);
                let user = DiskUser { job: job.key, disk: &job.sample.disk, limit, is_leaving };
                users.entry(space.device).or_default().push(user);
            }
        }
        self.nearly_full.retain(|device, _| users.contains_key(device));
        let choose = |&space: &Space| disk_limit::must_make_room(space, threshold, users.get(&space.device)?);
        let chosen: BTreeSet<JobKey> = self.nearly_full.values().filter_map(choose).collect();

        self.is_short_of_room = !chosen.is_empty();
        jobs.iter_mut().for_each(|job| job.must_make_room = chosen.contains(&job.key));
        chosen.into_iter().for_each(|key| out.need(key, Need::Review));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn with_scratch(number: u64) -> Job {
        job_with(number, |job| {
            job.spec.scratch = Some(Scratch::AskScheduler);
            follow_scratch(job, Some(20), &mut outbox(START));
        })
    }

    #[test]
    fn the_meter_hears_only_of_a_new_directory_cgroup_or_limit() {
        let effects = |change: fn(&mut Job), limit| {
            let (mut job, mut out) = (with_scratch(1), outbox(20));
            change(&mut job);
            follow_scratch(&mut job, Some(limit), &mut out);
            take_effects(&mut out).join(" ")
        };
        assert_eq!(
            [effects(|_| {}, 20), effects(|_| {}, 30), effects(|job| job.spec.scratch = None, 20)],
            ["", "SetDiskLimit", "ForgetScratch"]
        );
        assert_eq!(effects(|job| job.members = vec![member(2)], 20), "FollowScratch SetDiskLimit");
        assert_eq!(
            effects(|job| job.spec.scratch = Some(Scratch::Path("/new".into())), 20),
            "FollowScratch SetDiskLimit"
        );
    }

    #[test]
    fn a_new_meters_counts_add_to_the_last_meters_and_only_a_change_needs_a_review() {
        let mut job = with_scratch(1);
        job.sample.disk = Disk { walks: Some(5), drift_bytes: Some(50), peak_bytes: Some(99), ..Disk::default() };
        job.scratch = None;
        follow_scratch(&mut job, Some(20), &mut outbox(START));
        let State { mut jobs, mut volumes, config, mut out, .. } = node_with("", 20, [job]);
        let reading = Disk { walks: Some(2), drift_bytes: Some(3), peak_bytes: Some(9), ..Disk::default() };
        let reviews = [(); 2].map(|()| {
            volumes.take_readings(vec![(JobKey(1), reading.clone())], &mut jobs, &config, &mut out);
            take_needs(&mut out).len()
        });
        let expected = Disk {
            walks: Some(7),
            drift_bytes: Some(53),
            peak_bytes: Some(99),
            limit_bytes: Some(20),
            ..Disk::default()
        };
        assert_eq!((&jobs.get(JobKey(1)).unwrap().sample.disk, reviews), (&expected, [1, 0]));
    }

    #[test]
    fn no_second_job_goes_until_the_scheduler_has_had_a_minute_to_delete_the_firsts_files() {
        let holding = |number, bytes| {
            let space = Some(Space { device: 1, size_bytes: 1000, free_bytes: 0 });
            (JobKey(number), Disk { bytes: Some(bytes), sure_bytes: Some(bytes), space, ..Disk::default() })
        };
        let limit =
            DiskLimit { requested_bytes: 10, bytes: 20, action: Action::Report, action_when_crowded: Action::Hold };
        let State { mut jobs, mut volumes, config, .. } = node_with("", 20, [1, 2].map(with_scratch));
        for job in jobs.iter_mut() {
            job.assessment.limits = Some(Limits { disk: Some(limit), ..limits_for(&config, &job.spec) });
        }
        volumes.take_readings(vec![holding(1, 600), holding(2, 400)], &mut jobs, &config, &mut outbox(20));
        let mut chosen = |second, change: fn(&mut Job)| {
            change(jobs.get_mut(JobKey(1)).unwrap());
            volumes.make_room(&mut jobs, &config, &mut outbox(second));
            let chosen = jobs.iter().find(|job| job.must_make_room).map(|job| job.key.0);
            assert_eq!(volumes.is_short_of_room(), chosen.is_some());
            chosen
        };
        assert_eq!([chosen(20, |_| {}), chosen(20, |job| job.phase = Phase::Ended { at: at(20) })], [Some(1), Some(2)]);
        assert_eq!(chosen(79, |job| job.assessment.impose(verdict("disk_limit", Action::Hold))), None);
        assert_eq!(chosen(80, |_| {}), Some(2));

        let roomy = Disk { space: Some(Space { device: 1, size_bytes: 1000, free_bytes: 600 }), ..holding(2, 400).1 };
        volumes.take_readings(vec![(JobKey(2), roomy)], &mut jobs, &config, &mut outbox(81));
        assert!(!volumes.is_short_of_room() && jobs.iter().all(|job| !job.must_make_room));
    }
}
