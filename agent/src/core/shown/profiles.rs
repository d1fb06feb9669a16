//! Keeps each job's profile up to date, and finds the peers that many jobs wait for.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use crate::{
    core::{
        job::{Job, Jobs},
        life::turns::TICK,
        messages::{Effect, Level, Need, Now, Outbox},
    },
    model::SlowPeer,
};

/// A crash of the agent leaves up to this much of a job's idle time unknown.
const SAVED_EVERY: Duration = Duration::from_secs(600);
const FEWEST_WAITING_JOBS: usize = 3;

/// The time over which the job's totals have added up.
pub fn run_seconds(job: &Job, now: Now) -> Option<f64> {
    let start = if job.past.is_adopted {
        let age = now.epoch_seconds.saturating_sub(job.spec.identity.started_at?);
        now.uptime.saturating_sub(Duration::from_secs(age))
    } else {
        // The job's first process is seen up to a tick late.
        job.past.began?.saturating_sub(TICK).max(job.past.found_at)
    };
    Some(job.read_at?.saturating_sub(start).as_millis() as f64 / 1000.0)
}

/// Runs after each review of the job.
pub fn follow(job: &mut Job, is_stopping: bool, out: &mut Outbox) {
    let (cpus, now) = (job.spec.request.cpus.unwrap_or(1), out.now.uptime);
    let (sampled_cpus, sampled_cgroups) = &job.profile.sampled_as;
    let has_the_same_cgroups = job.members.iter().map(|member| member.id()).eq(sampled_cgroups.iter().copied());
    if !has_the_same_cgroups || (*sampled_cpus != cpus && !job.members.is_empty()) {
        job.profile.sampled_as = (cpus, job.cgroups());
        out.push(Effect::SampleThreads { job: job.key, cgroups: job.cgroups(), cpus });
    }
    if job.members.is_empty() {
        job.profile.end_waits();
    }
    if let Some(seconds) = run_seconds(job, out.now).filter(|_| job.is_read() || job.members.is_empty()) {
        job.profile.record(&job.sample, seconds, !job.past.is_adopted, now);
        job.show_gpu_use(seconds);
    }
    let profile = &mut job.profile;
    if is_stopping || now >= *profile.checkpoint_at.get_or_insert(now) + SAVED_EVERY {
        profile.checkpoint = Some(profile.record.clone().into());
        profile.checkpoint_at = Some(now);
    }
}

/// Runs once a tick. `slow` is the last tick's list, and becomes this one's.
pub fn find_slow_peers(jobs: &mut Jobs, slow: &mut Vec<SlowPeer>, out: &mut Outbox) {
    let mut waiting = BTreeMap::<SocketAddr, usize>::new();
    jobs.iter().filter_map(|job| job.profile.awaited_peer).for_each(|peer| *waiting.entry(peer).or_default() += 1);
    waiting.retain(|_, jobs| *jobs >= FEWEST_WAITING_JOBS);
    let earlier = std::mem::take(slow);
    for (peer, waiting_jobs) in waiting {
        let latest = SlowPeer { peer, waiting_jobs };
        if earlier.iter().all(|known| known.peer != peer) {
            out.log(Level::Warning, None, None, latest.slowness());
        }
        for job in jobs.iter_mut().filter(|job| job.profile.awaited_peer == Some(peer)) {
            if job.profile.note_slow_peer(peer) {
                out.need(job.key, Need::Show);
            }
        }
        slow.push(latest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        core::fixtures::*,
        model::{Cause, Holdups, Network, Target, Track},
    };

    fn waiting(number: u64, port: u16, seconds: f64) -> Job {
        let targets = vec![(Target::Peer(([10, 0, 0, 7], port).into()), seconds)];
        let holdups = Holdups { sampled_seconds: 10.0, seconds: [(Cause::Network, seconds)].into(), targets };
        job_with(number, |job| job.profile.take_holdups(&holdups))
    }

    #[test]
    fn a_peer_is_slow_while_three_jobs_mostly_wait_for_it_and_is_logged_once() {
        let (mut slow, mut out) = (Vec::new(), outbox(20));
        let mut jobs = table([waiting(1, 80, 5.0), waiting(2, 80, 9.0), waiting(3, 80, 4.9), waiting(4, 81, 9.0)]);
        find_slow_peers(&mut jobs, &mut slow, &mut out);
        assert_eq!(slow, []);
        jobs.get_mut(JobKey(3)).unwrap().profile = waiting(3, 80, 9.0).profile;
        (0..2).for_each(|_| find_slow_peers(&mut jobs, &mut slow, &mut out));
        assert_eq!((slow[0].waiting_jobs, slow.len(), take_effects(&mut out).len()), (3, 1, 1));

        jobs.get_mut(JobKey(1)).unwrap().profile.end_waits();
        find_slow_peers(&mut jobs, &mut slow, &mut out);
        let was_slow = |job: &Job| {
            let mut network = Network::default();
            job.profile.add_waits_to(&mut network);
            network.peers[0].slow
        };
        assert_eq!((slow, jobs.iter().map(was_slow).collect()), (vec![], vec![true, true, true, false]));
    }

    #[test]
    fn the_sampler_hears_of_each_change_to_a_jobs_cpus_and_cgroups() {
        let mut job = job(1);
        let changes: [fn(&mut Job); 5] = [
            |_| {},
            |_| {},
            |job| job.spec.request.cpus = Some(9),
            |job| job.attach(member(2)),
            |job| job.members.clear(),
        ];
        let told = changes.map(|change| {
            let mut out = outbox(20);
            change(&mut job);
            follow(&mut job, false, &mut out);
            out.effects.iter().find_map(|effect| match effect {
                Effect::SampleThreads { cgroups, cpus, .. } => Some((cgroups.len(), *cpus == 9)),
                _ => None,
            })
        });
        assert_eq!(told, [Some((1, false)), None, Some((1, true)), Some((2, true)), Some((0, true))]);
    }

    #[test]
    fn a_profile_is_saved_every_ten_minutes_and_when_the_agent_stops() {
        let mut job = job(1);
        let saved =
            [(20, false), (619, false), (620, false), (630, false), (640, true)].map(|(second, is_stopping)| {
                follow(&mut job, is_stopping, &mut outbox(second));
                job.profile.checkpoint.take().is_some()
            });
        assert_eq!(saved, [false, false, true, false, true]);
    }

    #[test]
    fn what_a_job_had_used_before_the_agent_saw_it_is_not_drawn_as_an_even_rate() {
        let first_and_last = |is_adopted| {
            let mut job = job_with(1, |job| job.past.is_adopted = is_adopted);
            job.spec.identity.started_at = Some(outbox(START).now.epoch_seconds);
            for second in [20, 30] {
                read(&mut job, second, |reading| reading.sample.cpu_seconds = Some((second - START) as f64));
                follow(&mut job, false, &mut outbox(second));
            }
            let cpus = &job.profile.timeline().unwrap().tracks[&Track::Cpus];
            (cpus[0].is_some(), cpus[cpus.len() - 1])
        };
        assert_eq!([false, true].map(first_and_last), [(true, Some(1.0)), (false, Some(1.0))]);
    }
}
