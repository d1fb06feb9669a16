//! Which scratch directories are followed, and who must make room on a nearly full volume.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    effect::Effect,
    job::{Job, Phase},
    outbox::{Need, Outbox},
};
use crate::{
    model::{CgroupId, Disk, JobKey, Scratch, Space},
    policy::disk_limit::{self, DiskUser},
};

/// The time that a scheduler gets to delete an evicted job's files.
const CLEANED_UP_WITHIN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Disks {
    followed: BTreeMap<JobKey, Followed>,
    /// The latest reading of each nearly full file system that holds a scratch directory.
    volumes: BTreeMap<u32, Space>,
    making_room: BTreeSet<JobKey>,
}

struct Followed {
    cgroup: CgroupId,
    scratch: Scratch,
    since: Duration,
    limit_bytes: Option<u64>,
    /// The counts of a new meter start from zero.
    earlier_walks: u64,
    earlier_drift_bytes: u64,
}

impl Disks {
    /// A job's scratch is followed through its oldest cgroup.
    pub fn follow(&mut self, job: &mut Job, limit_bytes: Option<u64>, out: &mut Outbox) {
        job.sample.disk.limit_bytes = limit_bytes;
        let Some((member, scratch)) = job.members.first().zip(job.spec.scratch.as_ref()) else {
            return self.forget(job.key, out);
        };
        let (cgroup, disk) = (member.id(), &job.sample.disk);
        if self.followed.get(&job.key).is_none_or(|known| (known.cgroup, &known.scratch) != (cgroup, scratch)) {
            let (source, first_pid, scratch) = (job.source(), job.past.first_pid, scratch.clone());
            out.push(Effect::FollowScratch { job: job.key, source, cgroup, first_pid, scratch: scratch.clone() });
            let (earlier_walks, earlier_drift_bytes) = (disk.walks.unwrap_or(0), disk.drift_bytes.unwrap_or(0));
            self.followed.insert(
                job.key,
                Followed {
                    cgroup,
                    scratch,
                    since: out.now.uptime,
                    limit_bytes: None,
                    earlier_walks,
                    earlier_drift_bytes,
                },
            );
        }
        if let Some(known) = self.followed.get_mut(&job.key).filter(|known| known.limit_bytes != limit_bytes) {
            known.limit_bytes = limit_bytes;
            out.push(Effect::SetDiskLimit { job: job.key, bytes: limit_bytes });
        }
    }

    pub fn forget(&mut self, key: JobKey, out: &mut Outbox) {
        if self.followed.remove(&key).is_some() {
            out.push(Effect::ForgetScratch(key));
        }
    }

    pub fn follows(&self, key: JobKey) -> bool {
        self.followed.contains_key(&key)
    }

    pub fn followed_since(&self, key: JobKey) -> Option<Duration> {
        self.followed.get(&key).map(|followed| followed.since)
    }

    pub fn take_reading(&mut self, job: &mut Job, reading: Disk, out: &mut Outbox) {
        let Some(followed) = self.followed.get(&job.key) else { return };
        self.volumes.extend(reading.space.map(|space| (space.device, space)));
        let disk = &mut job.sample.disk;
        let reading = Disk {
            limit_bytes: disk.limit_bytes,
            // A job takes no space for holes or clones, and has written none of their bytes.
            sure_bytes: if reading.upper_bound {
                reading.sure_bytes.min(job.sample.io.write_bytes)
            } else {
                reading.sure_bytes
            },
            peak_bytes: reading.peak_bytes.max(disk.peak_bytes),
            walks: reading.walks.map(|walks| followed.earlier_walks + walks).max(disk.walks),
            drift_bytes: reading.drift_bytes.map(|bytes| followed.earlier_drift_bytes + bytes).max(disk.drift_bytes),
            ..reading
        };
        if std::mem::replace(disk, reading) != *disk {
            out.need(job.key, Need::Review);
        }
    }

    pub fn must_make_room(&self, key: JobKey) -> bool {
        self.making_room.contains(&key)
    }

    pub fn is_short_of_room(&self) -> bool {
        !self.making_room.is_empty()
    }

    /// Chooses, on each nearly full volume, the job that must go.
    pub fn make_room<'a>(
        &mut self,
        users: impl Iterator<Item = (&'a Job, DiskUser<'a>)>,
        nearly_full: f64,
        out: &mut Outbox,
    ) {
        self.volumes.retain(|_, &mut space| disk_limit::is_nearly_full(space, nearly_full));
        if self.volumes.is_empty() {
            return self.making_room.clear();
        }
        let mut by_volume = BTreeMap::<u32, Vec<DiskUser>>::new();
        for (job, user) in users {
            let still_holds_files = match job.phase {
                Phase::Empty { since: at } | Phase::Over { since: at } | Phase::Ended { at } => {
                    user.is_leaving && out.now.uptime < at + CLEANED_UP_WITHIN
                }
                _ => true,
            };
            if let Some(space) = user.disk.space.filter(|_| still_holds_files) {
                by_volume.entry(space.device).or_default().push(user);
            }
        }
        self.volumes.retain(|device, _| by_volume.contains_key(device));
        let chosen = |&space: &Space| disk_limit::must_make_room(space, nearly_full, &by_volume[&space.device]);
        self.making_room = self.volumes.values().filter_map(chosen).collect();
        self.making_room.iter().for_each(|&key| out.need(key, Need::Review));
    }
}
