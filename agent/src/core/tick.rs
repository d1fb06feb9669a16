//! The work that the passing of time calls for, and the reload that does all of it at once.

use std::{sync::Arc, time::Duration};

use super::{
    cpus::lending,
    job::{Job, Phase},
    life::{
        discovery, leaving,
        turns::{self, TICK},
    },
    messages::{Alarm, Effect, Need},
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
    for job in jobs.iter() {
        match job.phase {
            Phase::Running => {}
            Phase::Ended { at } if now <= at + config.scrape_interval => {}
            // Every other phase has a time limit.
            _ => out.need(job.key, Need::Review),
        }
        turns::read(job, node.ticks, jobs.cgroup_count(), out);
    }
    cgroups.retry().filter_map(|cgroup| jobs.owner(cgroup)).for_each(|job| out.need(job.key, Need::Review));
    mounts.review(jobs, out);
    counting.tick(jobs, out);
    runs.expire(now, config.scrape_interval);
    if volumes.is_short_of_room() {
        volumes.make_room(jobs, config, out);
    }
    lending::read_loads(jobs, arrangement, node, config, out);
    let needs_sockets = |job: &Job| job.phase == Phase::Running && job.assessment.needs_sockets;
    out.push(Effect::WatchSockets(jobs.iter().any(needs_sockets)));
    out.push(Effect::MeasureScratch(config.clone()));
    out.is_tick = true;
}

pub fn reload(state: &mut State, config: Arc<Config>) {
    let has_new_patterns = state.config.patterns != config.patterns;
    state.config = config;
    let State { config, jobs, node, listings, cgroups, out, .. } = state;
    discovery::write_watches(node, config, out);
    for job in jobs.iter_mut().filter(|job| !job.has_ended()) {
        judging::switch_mode(job, config.mode, cgroups, out);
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
