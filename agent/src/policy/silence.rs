//! A streak that includes "no socket traffic".
//!
//! Every process on the node pays while sockets are watched, so they are only for a job that seems to be breaking a rule
//! and still runs now and then. One that does not run at all uses no socket.

use std::{sync::Arc, time::Duration};

use super::streak::{Span, Streak};
use crate::model::Observation;

#[derive(Clone, Debug, Default)]
pub struct SilentStreak {
    /// The streak as far as the probes saw, which leaves out sockets while they are not watched.
    pub seeming: Streak,
    last: Option<Arc<Observation>>,
    /// When the job last ran with sockets unwatched.
    unwatched_at: Option<f64>,
    pub needs_sockets: bool,
}

impl SilentStreak {
    pub fn observe(
        &mut self,
        seen: &Arc<Observation>,
        after: Duration,
        step: f64,
        holds: impl FnOnce(&Span) -> Option<bool>,
    ) {
        self.seeming.observe(seen, step, holds);
        let ran_unwatched =
            self.last.replace(seen.clone()).is_some_and(|last| last.unwatched_runs != seen.unwatched_runs);
        if ran_unwatched {
            self.unwatched_at = Some(seen.at);
        }
        // Traffic ends the watch at once, not at the end of the step.
        let is_suspect = self.seeming.lasting(after / 4).is_some_and(|span| span.to.socket_mark == seen.socket_mark);
        self.needs_sockets = is_suspect && (self.needs_sockets || ran_unwatched);
    }

    /// The seconds for which the silence is certain.
    pub fn seconds(&self) -> f64 {
        let since = |span: &Span| span.to.at - self.unwatched_at.map_or(span.from.at, |at| at.max(span.from.at));
        self.seeming.lasting(Duration::ZERO).map_or(0.0, since)
    }

    pub fn lasting(&self, time: Duration) -> Option<&Span> {
        self.seeming.lasting(time).filter(|_| self.seconds() >= time.as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const AFTER: u32 = 200;

    /// Of a job that runs, and uses a socket, in the seconds for which those hold. Gives for each second whether the
    /// sockets were watched, and whether the job was taken for silent.
    fn live(runs: impl Fn(u32) -> bool, sends: impl Fn(u32) -> bool) -> Vec<(bool, bool)> {
        let (mut streak, after) = (SilentStreak::default(), Duration::from_secs(AFTER.into()));
        let (mut mark, mut unwatched_runs) = (0.0, 0.0);
        let second = |second| {
            let is_watched = streak.needs_sockets;
            mark += f64::from(is_watched && sends(second));
            unwatched_runs += f64::from(!is_watched && (runs(second) || sends(second)));
            let seen = Observation {
                at: second.into(),
                written: Some(0.0),
                socket_mark: Some(mark),
                unwatched_runs: Some(unwatched_runs),
                ..Observation::default()
            };
            streak.observe(&seen.into(), after, 9.9, |span| Some(!span.has_output()?));
            (is_watched, streak.lasting(after).is_some())
        };
        (0..10 * AFTER).map(second).collect()
    }

    #[test]
    fn a_deadlock_needs_no_watch_a_talker_a_short_one_and_a_silent_poller_is_found_a_quarter_later() {
        let summary = |seconds: Vec<(bool, bool)>| {
            (seconds.iter().filter(|second| second.0).count(), seconds.iter().position(|second| second.1))
        };
        assert_eq!(summary(live(|second| second < 5, |_| false)), (0, Some(210)));
        assert_eq!(summary(live(|_| true, |_| true)), (33, None));
        assert_eq!(summary(live(|_| true, |_| false)), (1949, Some(250)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_job_that_has_used_a_socket_in_time_is_never_silent(
            wakes_every in 1..500_u32,
            sent_at in prop::collection::btree_set(0..10 * AFTER, 0..20),
        ) {
            let seconds = live(|second| second % wakes_every == 0, |second| sent_at.contains(&second));
            for (now, _) in (0_u32..).zip(seconds).filter(|(_, (_, is_silent))| *is_silent) {
                // The step that is under way has not been judged.
                prop_assert_eq!(sent_at.range(now + 1 - AFTER..now - 9).next(), None);
            }
        }
    }
}
