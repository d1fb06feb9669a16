//! Turns the site's config and a job's request into the job's limits.

use crate::{
    config::{Config, JobConfig},
    model::{Abilities, Action, DiskLimit, JobSpec, Limits},
    policy::disk_limit,
};

/// The kernel refuses a larger `pids.max`.
const MAX_TASKS: u64 = 4 << 20;
/// A swarm of this size is larger than three levels of worker pools, or a recursive `make`, give a 1-CPU job.
const SUSPECT_SWARM: u32 = 132;

/// `usable_cpus` stands in for the request of a job that made none.
pub fn limits(config: &Config, job: &JobSpec, abilities: Abilities, usable_cpus: u32, is_pardoned: bool) -> Limits {
    let JobConfig { tasks, rules, .. } = config.for_job(&job.identity);
    let cpus = job.request.cpus.unwrap_or(usable_cpus).max(1);
    let guards_payloads = job.pilot && config.pilots.kill_payloads && !is_pardoned;
    let scaled = |first: u32, each: u32| (u64::from(first) + u64::from(each) * u64::from(cpus - 1)).min(MAX_TASKS);
    let hardest = match job.pilot && !config.pilots.evict {
        _ if is_pardoned => Action::Off,
        true => Action::Report,
        false => Action::Hold,
    };
    let bomb = &rules.fork_bomb;
    Limits {
        cpus: cpus.saturating_mul(job.threads_per_cpu.unwrap_or(1)),
        tasks: job.request.tasks.unwrap_or(scaled(tasks.max.get(), tasks.per_extra_cpu)).min(MAX_TASKS),
        swarm: scaled(bomb.swarm.map_or(SUSPECT_SWARM, u32::from), bomb.swarm_per_extra_cpu) as u32,
        swarm_is_a_bomb: bomb.swarm.is_some(),
        on_fork_bomb: bomb.action.min(hardest),
        on_payload_bomb: if guards_payloads { bomb.action } else { Action::Off },
        disk: of_disk(&rules.disk_limit, job, abilities, hardest),
        hardest,
        may_look_hung: job.is_partial || rules.hung.exempt.iter().any(|&kind| job.is(kind)),
        read_floor: rules.hung.read_floor,
    }
}

fn of_disk(rule: &disk_limit::Settings, job: &JobSpec, abilities: Abilities, hardest: Action) -> Option<DiskLimit> {
    let requested_bytes = job.request.disk_bytes?;
    // A submitter estimates; whoever writes `--disk` or a pattern means the figure.
    let margin = match abilities.takes_estimates {
        true => ((requested_bytes as f64 * rule.margin) as u64).max(rule.min_margin),
        false => 0,
    };
    let action = rule.action.min(hardest);
    Some(DiskLimit {
        requested_bytes,
        bytes: requested_bytes.saturating_add(margin),
        action: if job.request.disk_stated { action } else { action.min(rule.unstated_action) },
        action_when_crowded: action,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Request;

    fn job(cpus: Option<u32>) -> JobSpec {
        JobSpec { request: Request { cpus, ..Request::default() }, ..JobSpec::default() }
    }

    #[test]
    fn thresholds_grow_with_cpus() {
        let of = |cpus| limits(&Config::default(), &job(cpus), Abilities::default(), 3, false);
        assert_eq!([Some(1), Some(8), None].map(|cpus| of(cpus).tasks), [4096, 7680, 5120]);
        assert!(of(Some(8)).swarm > of(Some(1)).swarm);
        assert_eq!(of(Some(u32::MAX)).tasks, MAX_TASKS);
    }

    #[test]
    fn a_disk_limit_has_a_margin_and_holds_only_a_stated_request() {
        let of = |bytes, disk_stated, takes_estimates| {
            let mut job = job(None);
            job.request = Request { disk_bytes: Some(bytes), disk_stated, ..job.request };
            let abilities = Abilities { takes_estimates, ..Abilities::default() };
            let limit = limits(&Config::default(), &job, abilities, 1, false).disk.unwrap();
            (limit.bytes >> 20, limit.action, limit.action_when_crowded)
        };
        assert_eq!(of(50 << 20, false, true), (150, Action::Report, Action::Hold));
        assert_eq!(of(2000 << 20, true, true), (2200, Action::Hold, Action::Hold));
        assert_eq!(of(50 << 20, true, false), (50, Action::Hold, Action::Hold));
    }

    #[test]
    fn no_config_lets_a_part_of_a_job_be_taken_for_hung() {
        let config = Config::parse("rules.hung.exempt = []").unwrap();
        let may_rest = |is_partial| {
            limits(&config, &JobSpec { is_partial, ..job(None) }, Abilities::default(), 1, false).may_look_hung
        };
        assert_eq!([true, false].map(may_rest), [true, false]);
    }

    #[test]
    fn a_pilot_is_capped_and_only_reported() {
        let pilot = JobSpec { pilot: true, ..job(Some(1)) };
        let by_default = limits(&Config::default(), &pilot, Abilities::default(), 1, false);
        assert_eq!((by_default.tasks, by_default.on_fork_bomb), (4096, Action::Report));
        let strict = Config::parse("pilots.evict = true").unwrap();
        assert_eq!(limits(&strict, &pilot, Abilities::default(), 1, false).on_fork_bomb, Action::Hold);
    }

    #[test]
    fn a_pardon_turns_every_rule_off_and_a_swarm_grows_by_a_fixed_step() {
        let pilot = JobSpec { pilot: true, threads_per_cpu: Some(2), ..job(Some(3)) };
        let of = |is_pardoned| limits(&Config::default(), &pilot, Abilities::default(), 1, is_pardoned);
        assert_eq!(
            [false, true].map(|it| (of(it).hardest, of(it).on_payload_bomb)),
            [(Action::Report, Action::Hold), (Action::Off, Action::Off)]
        );
        assert_eq!((of(false).cpus, of(false).swarm, of(false).may_look_hung), (6, 196, true));
        assert_eq!(limits(&Config::default(), &job(Some(u32::MAX)), Abilities::default(), 1, false).tasks, 4_194_304);
    }
}
