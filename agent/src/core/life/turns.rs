//! On a full node the jobs take turns to be read, since reading them is most of the agent's cost.

use std::time::Duration;

use crate::{
    core::{
        job::{Job, Phase},
        messages::{Mark, Outbox},
    },
    model::Depth,
};

pub const TICK: Duration = Duration::from_secs(1);
/// Up to this many jobs are all read at each tick.
const FEW_JOBS: usize = 12;
const USAGE_READINGS_PER_TICK: usize = 5;
/// This divides a minute, so that rates between scrapes come out even.
const MOST_TICKS_BETWEEN_THEM: usize = 20;
/// Each depth is read this many times as often as the next.
const RATIO: usize = 4;

pub fn ticks_between_usage_readings(jobs: usize) -> usize {
    if jobs <= FEW_JOBS { 1 } else { jobs.div_ceil(USAGE_READINGS_PER_TICK).min(MOST_TICKS_BETWEEN_THEM) }
}

/// Asks for the readings that the job is due in this tick, on a node with this many `cgroups`.
pub fn read(job: &Job, ticks: usize, cgroups: usize, out: &mut Outbox) {
    let is_being_ended = job.eviction.wanted.is_some() || job.pilot.as_ref().is_some_and(|pilot| pilot.has_a_bomb());
    for member in &job.members {
        let due = match job.phase {
            _ if member.is_urgent() => Some(Depth::SetUp),
            Phase::Starting => Some(Depth::SetUp),
            _ if is_being_ended => Some(Depth::Everything),
            _ => depth(ticks + job.number, cgroups),
        };
        match due {
            Some(depth) => out.read(member.id(), depth),
            None => out.mark(Mark::JobsTakeTurns),
        }
    }
}

/// `turn` goes up by one with each tick, and differs from job to job.
fn depth(turn: usize, jobs: usize) -> Option<Depth> {
    let usage = ticks_between_usage_readings(jobs);
    let everything = if usage == 1 { 1 } else { usage * RATIO };
    let periods = [(everything, Depth::Everything), (usage, Depth::Usage), (usage.div_ceil(RATIO), Depth::Counters)];
    periods.into_iter().find(|(period, _)| turn.is_multiple_of(*period)).map(|(_, depth)| depth)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    #[test]
    fn the_longest_waits_are_those_in_the_manual() {
        for (jobs, waits) in
            [(12, [1, 1, 1]), (20, [1, 4, 16]), (48, [3, 10, 40]), (100, [5, 20, 80]), (8192, [5, 20, 80])]
        {
            let longest_wait = |least| {
                let turns: Vec<usize> = (0..200).filter(|&turn| depth(turn, jobs) >= Some(least)).collect();
                turns.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
            };
            assert_eq!([Depth::Counters, Depth::Usage, Depth::Everything].map(longest_wait), waits, "{jobs} jobs");
        }
    }

    #[test]
    fn on_a_full_node_a_job_waits_for_its_turn_unless_it_is_starting_unread_or_being_ended() {
        let due = |ticks, change: fn(&mut Job)| {
            let (mut job, mut out) = (job_with(1, change), outbox(20));
            job.number = 3;
            super::read(&job, ticks, 256, &mut out);
            out.reads.into_values().next()
        };
        assert_eq!(
            [1, 2, 17, 77].map(|ticks| due(ticks, |_| {})),
            [None, Some(Depth::Counters), Some(Depth::Usage), Some(Depth::Everything)]
        );
        assert_eq!(
            [due(1, |job| job.phase = Phase::Starting), due(1, |job| job.members = vec![unread_member(1)])],
            [Some(Depth::SetUp); 2]
        );
        assert_eq!(due(1, |job| job.eviction.wanted = Some(gentle_eviction())), Some(Depth::Everything));
    }
}
