//! `disk_limit`: more in scratch than the job was given.

use bytesize::ByteSize;
use serde::Deserialize;

use crate::{
    model::{Action, Check, Disk, DiskLimit, JobKey, Rule, Space, Verdict},
    policy::{
        detector::{Case, Detector, Throttle},
        streak::UNKNOWN,
    },
    units,
};

pub const RULE: Rule = Rule::named("disk_limit");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    /// For a job that stated no request, while its volume has room. Never harder than `action`.
    pub unstated_action: Action,
    #[serde(deserialize_with = "units::percentage")]
    pub margin: f64,
    #[serde(deserialize_with = "units::size")]
    pub min_margin: u64,
    #[serde(deserialize_with = "units::percentage")]
    pub nearly_full: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            action: Action::Hold,
            unstated_action: Action::Report,
            margin: 0.1,
            min_margin: 100 << 20,
            nearly_full: 0.95,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct State;

impl Detector for State {
    type Settings = Settings;

    const IS_URGENT: bool = true;
    const THROTTLE: Throttle = Throttle::Io;

    fn judge(&self, _: &Settings, case: &Case) -> Option<Verdict> {
        let Case { sample, limits, must_make_room, .. } = *case;
        let limit = limits.disk?;
        let used = excess(&sample.disk, &limit)? + limit.requested_bytes;
        let (action, urgency) = match must_make_room && limit.action_when_crowded > limit.action {
            true => (limit.action_when_crowded, ", the volume is nearly full, and no job is further over its request"),
            false => (limit.action, ""),
        };
        let [used, most, requested] = [used, limit.bytes, limit.requested_bytes].map(ByteSize);
        let origin = if most == requested { String::new() } else { format!(" ({requested} and a margin)") };
        let reason = format!(
            "disk_limit: the job holds {used} in its scratch directory, its limit is {most}{origin}{urgency}. \
         Request more disk, or delete files as the job goes; deleted files count while they are open."
        );
        Some(Verdict { rule: RULE, action, reason })
    }

    fn check(&self, _: &Settings, case: &Case) -> Check {
        Check {
            rule: RULE,
            action: case.limits.disk.map_or(Action::Off, |limit| limit.action),
            reading: case.sample.disk.bytes.map_or(UNKNOWN.into(), |bytes| format!("{} in scratch", ByteSize(bytes))),
            threshold: case.limits.disk.map_or("none".into(), |limit| ByteSize(limit.bytes).to_string()),
        }
    }
}

/// How far a job that has passed its limit is over its request.
fn excess(disk: &Disk, limit: &DiskLimit) -> Option<u64> {
    disk.sure_bytes.filter(|&bytes| bytes > limit.bytes).map(|bytes| bytes - limit.requested_bytes)
}

/// A job with its scratch directory on the volume in question.
pub struct DiskUser<'a> {
    pub job: JobKey,
    pub disk: &'a Disk,
    pub limit: Option<DiskLimit>,
    /// The job is being evicted, so its space will come free.
    pub is_leaving: bool,
}

pub fn is_nearly_full(space: Space, nearly_full: f64) -> bool {
    space.size_bytes.saturating_sub(space.free_bytes) as f64 >= nearly_full * space.size_bytes as f64
}

/// The job that must go if the volume is nearly full, and would be so even after those that are leaving.
pub fn must_make_room(space: Space, nearly_full: f64, users: &[DiskUser]) -> Option<JobKey> {
    let coming_free: u64 = users.iter().filter(|user| user.is_leaving).filter_map(|user| user.disk.bytes).sum();
    if !is_nearly_full(Space { free_bytes: space.free_bytes.saturating_add(coming_free), ..space }, nearly_full) {
        return None;
    }
    let overuse = |user: &DiskUser| {
        let limit = user.limit.filter(|limit| limit.action_when_crowded.evicts() && !user.is_leaving)?;
        Some((excess(user.disk, &limit)?, user.job))
    };
    users.iter().filter_map(overuse).max().map(|(_, job)| job)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::Config,
        model::{JobSpec, Limits, Sample},
    };

    const UNSTATED: DiskLimit =
        DiskLimit { requested_bytes: 10, bytes: 20, action: Action::Report, action_when_crowded: Action::Hold };

    fn holding(bytes: u64) -> Disk {
        Disk { bytes: Some(bytes), sure_bytes: Some(bytes), ..Disk::default() }
    }

    #[test]
    fn the_first_byte_past_the_limit_gives_the_verdict() {
        let limits = Limits {
            disk: Some(UNSTATED),
            ..crate::core::limits_of(&Config::default(), &JobSpec::default(), Default::default(), 1, false)
        };
        let action = |disk, must_make_room| {
            let case = Case {
                sample: &Sample { disk, ..Sample::default() },
                limits: &limits,
                must_make_room,
                payload_bombs: None,
                busiest_mount: None,
            };
            Some(State.judge(&Settings::default(), &case)?.action)
        };
        assert_eq!(action(holding(20), true), None);
        assert_eq!(action(holding(21), false), Some(Action::Report));
        assert_eq!(action(holding(21), true), Some(Action::Hold));
        assert_eq!(action(Disk { sure_bytes: None, ..holding(99) }, true), None);
    }

    #[test]
    fn on_a_nearly_full_volume_only_the_furthest_over_goes() {
        let disks = [holding(100), holding(300), holding(350), holding(200)];
        let large = DiskLimit { requested_bytes: 200, bytes: 220, ..UNSTATED };
        let pilot = DiskLimit { action_when_crowded: Action::Report, ..UNSTATED };
        let choose = |free_bytes, second: DiskLimit, leaving| {
            let limits = [UNSTATED, second, large, DiskLimit { bytes: 200, ..UNSTATED }];
            let user = |job: usize| DiskUser {
                job: JobKey(job as u64),
                disk: &disks[job],
                limit: Some(limits[job]),
                is_leaving: Some(job) == leaving,
            };
            must_make_room(Space { device: 1, size_bytes: 1000, free_bytes }, 0.95, &[0, 1, 2, 3].map(user))
                .map(|job| job.0)
        };
        assert_eq!(choose(51, UNSTATED, None), None);
        assert_eq!(choose(50, UNSTATED, None), Some(1));
        assert_eq!(choose(0, UNSTATED, Some(1)), None);
        assert_eq!(choose(0, pilot, None), Some(2));
    }
}
