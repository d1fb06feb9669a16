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
pub fn read(job: &mut Job, ticks: usize, cgroups: usize, out: &mut Outbox) {
    let turn = ticks + job.number;
    let in_turn = take_turn(job.last_turns.get_or_insert([turn; 3]), turn, cgroups);
    let is_being_ended = job.eviction.wanted.is_some() || job.pilot.as_ref().is_some_and(|pilot| pilot.has_a_bomb());
    for member in &job.members {
        let due = match job.phase {
            _ if member.is_urgent() => Some(Depth::SetUp),
            Phase::Starting => Some(Depth::SetUp),
            _ if is_being_ended => Some(Depth::Everything),
            _ => in_turn,
        };
        match due {
            Some(depth) => out.read(member.id(), depth),
            None => out.mark(Mark::JobsTakeTurns),
        }
    }
}

/// Returns the depth that is due, and notes it in `last_turns`. `turn` goes up by one with each tick, and differs from job
/// to job.
fn take_turn(last_turns: &mut [usize; 3], turn: usize, jobs: usize) -> Option<Depth> {
    let usage = ticks_between_usage_readings(jobs);
    let everything = if usage == 1 { 1 } else { usage * RATIO };
    let periods = [(everything, Depth::Everything), (usage, Depth::Usage), (usage.div_ceil(RATIO), Depth::Counters)];
    // The periods change as jobs come and go, so a job can miss the multiples of one after another.
    let is_due = |((period, _), last): (&(usize, Depth), &usize)| turn.is_multiple_of(*period) || turn >= last + period;
    let deepest = periods.iter().zip(&*last_turns).position(is_due)?;
    last_turns[deepest..].fill(turn);
    Some(periods[deepest].1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::core::fixtures::*;

    /// A job's longest waits for each depth, the shallowest first. `jobs` has the node's jobs in each tick.
    fn longest_waits(jobs: &[usize]) -> [usize; 3] {
        [Depth::Counters, Depth::Usage, Depth::Everything].map(|least| {
            let mut last_turns = [0; 3];
            let is_read = |turn: &usize| take_turn(&mut last_turns, *turn, jobs[*turn]) >= Some(least);
            let turns: Vec<usize> = (0..jobs.len()).filter(is_read).chain([jobs.len()]).collect();
            turns.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
        })
    }

    #[test]
    fn the_longest_waits_are_those_in_the_manual() {
        for (jobs, waits) in
            [(12, [1, 1, 1]), (20, [1, 4, 16]), (48, [3, 10, 40]), (100, [5, 20, 80]), (8192, [5, 20, 80])]
        {
            assert_eq!(longest_waits(&[jobs; 200]), waits, "{jobs} jobs");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_wait_is_longer_while_jobs_come_and_go(jobs in proptest::collection::vec(0..120_usize, 200)) {
            prop_assert!(longest_waits(&jobs).into_iter().zip([5, 20, 80]).all(|(wait, most)| wait <= most));
        }
    }

    #[test]
    fn on_a_full_node_a_job_waits_for_its_turn_unless_it_is_starting_unread_or_being_ended() {
        let due = |ticks, change: fn(&mut Job)| {
            let (mut job, mut out) = (job_with(1, change), outbox(20));
            job.number = 3;
            super::read(&mut job, ticks, 256, &mut out);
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
