//! The work that the passing of time calls for, and the reload that does all of it at once.

use std::{sync::Arc, time::Duration};

use super::{
    cpus::lending,
    job::{LastDisk, Phase},
    life::{
        discovery, last_look, leaving,
        turns::{self, TICK},
    },
    messages::{Alarm, Effect, Need},
    shown::{gpus, profiles},
    state::State,
    verdicts::judging,
};
use crate::{
    config::Config,
    model::{Depth, Probe},
};

pub fn take_timer(state: &mut State) {
    let State { config, jobs, node, arrangement, publisher, out, .. } = state;
    let now = out.now.uptime;
    while let Some(alarm) = out.take_due_alarm() {
        match alarm {
            Alarm::Read(cgroup) => out.read(cgroup, Depth::SetUp),
            Alarm::Measure(cgroup) => out.read(cgroup, Depth::Usage),
            Alarm::LastDisk(job) => {
                jobs.get_mut(job).into_iter().for_each(|job| last_look::end_wait_for_disk(job, LastDisk::Missed, out));
            }
            Alarm::Lend => lending::read_loads(jobs, arrangement, node, config, out),
        }
    }
    if now >= node.next_tick {
        tick(state);
    } else if publisher.due_at().is_some_and(|due_at| due_at <= now) {
        publisher.publish_now();
    }
}

/// Runs once a second.
pub fn tick(state: &mut State) {
    let State { config, jobs, node, cgroups, arrangement, volumes, mounts, counting, runs, out, .. } = state;
    let now = out.now.uptime;
    node.next_tick = now + TICK;
    node.ticks += 1;
    if now >= node.next_scan || !node.is_up(Probe::Jobs) {
        discovery::scan(false, node, jobs, cgroups, out);
    }
    let cgroup_count = jobs.cgroup_count();
    for job in jobs.iter_mut() {
        match job.phase {
            Phase::Running => {}
            Phase::Ended { at } if now <= at + config.scrape_interval => {}
            // Every other phase has a time limit.
            _ => out.need(job.key, Need::Review),
        }
        turns::read(job, node.ticks, cgroup_count, out);
    }
    cgroups.retry().filter_map(|cgroup| jobs.owner(cgroup)).for_each(|job| out.need(job.key, Need::Review));
    mounts.review(jobs, out);
    counting.tick(jobs, out);
    runs.expire(now, config.scrape_interval);
    if volumes.is_short_of_room() {
        volumes.make_room(jobs, config, out);
    }
    lending::read_loads(jobs, arrangement, node, config, out);
    profiles::find_slow_peers(jobs, &mut node.slow_peers, out);
    out.push(Effect::ReadGpus(gpus::are_wanted(jobs)));
    out.push(Effect::MeasureScratch(config.clone()));
    out.is_tick = true;
}

pub fn reload(state: &mut State, config: Arc<Config>) {
    let has_new_patterns = state.config.patterns != config.patterns;
    state.config = config;
    let State { config, jobs, node, listings, cgroups, out, .. } = state;
    discovery::write_watches(node, config, out);
    for job in jobs.iter_mut().filter(|job| !job.has_ended()) {
        judging::switch_mode(job, config.mode_for(&job.spec.identity), cgroups, out);
        job.reconfigure(config);
        for member in &job.members {
            out.read(member.id(), Depth::SetUp);
            if has_new_patterns {
                out.push(member.describe());
            }
        }
        out.need(job.key, Need::Review);
    }
    for cgroup in cgroups.vacant().collect::<Vec<_>>() {
        leaving::review_vacant(cgroup, cgroups, listings, config.mode, out.now.uptime);
    }
    out.must_arrange = true;
    node.next_scan = Duration::ZERO;
    tick(state);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    #[test]
    fn cgroups_are_looked_for_every_five_seconds_or_at_each_tick_without_the_probe() {
        let scanned_at = |failure| {
            let mut state = node_with("", 20, []);
            state.node.probes = vec![ProbeStatus { probe: Probe::Jobs, failure }];
            let scans = |&second: &u64| {
                state.out = outbox(second);
                tick(&mut state);
                assert_eq!(state.wake_at(), at(second + 1));
                take_effects(&mut state.out).contains(&"Scan".into())
            };
            (20..=25).filter(scans).collect::<Vec<_>>()
        };
        assert_eq!([None, Some("refused".into())].map(scanned_at), [vec![20, 25], (20..=25).collect()]);
    }

    #[test]
    fn a_tick_reviews_only_jobs_with_a_time_limit_and_reads_gpus_only_for_a_job_that_has_cgroups() {
        let ended = |number, second| job_in(number, Phase::Ended { at: at(second) });
        for (holder, is_read) in [(1, true), (3, false)] {
            let mut state = node_with("scrape_interval = '5s'", 20, [job(1), unnamed(2), ended(3, 15), ended(4, 14)]);
            state.jobs.get_mut(JobKey(holder)).unwrap().spec.gpus = vec!["gpu".into()];
            tick(&mut state);
            assert_eq!(take_needs(&mut state.out), [(2, Need::Review), (4, Need::Review)]);
            assert!(
                state
                    .out
                    .effects
                    .iter()
                    .any(|effect| matches!(effect, Effect::ReadGpus(is_wanted) if *is_wanted == is_read))
            );
        }
    }

    #[test]
    fn a_reload_has_the_cgroups_described_again_only_if_the_patterns_are_new() {
        let is_described = |keys| {
            let mut state = node_with("", 20, [job(1)]);
            reload(&mut state, enforcing(keys).into());
            take_effects(&mut state.out).contains(&"Describe".into())
        };
        assert_eq!(["tasks.max = 99", "[[patterns]]\npath = 'batch/*'"].map(is_described), [false, true]);
    }
}
