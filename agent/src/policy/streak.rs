//! For how long a rule's condition has held without a break.

use std::{sync::Arc, time::Duration};

use crate::model::{Action, Check, Observation, Rule};

/// Two observations of a job, and what happened between them. The rules share them.
#[derive(Clone, Debug)]
pub struct Span {
    pub from: Arc<Observation>,
    pub to: Arc<Observation>,
}

impl Span {
    pub fn seconds(&self) -> f64 {
        self.to.at - self.from.at
    }

    pub fn change(&self, total: fn(&Observation) -> Option<f64>) -> Option<f64> {
        Some(total(&self.to)? - total(&self.from)?)
    }

    pub fn rate(&self, total: fn(&Observation) -> Option<f64>) -> Option<f64> {
        Some(self.change(total)? / self.seconds())
    }

    /// Whether the job barely computed or read. A job that is kept from running is not at rest.
    pub fn is_at_rest(&self, cpu_floor: f64, read_floor: u64) -> Option<bool> {
        let stalls = [self.rate(|seen| seen.cpu_stall), self.rate(|seen| seen.thrashed)];
        let wanted_cpu = self.rate(|seen| seen.cpu)? + stalls.into_iter().flatten().sum::<f64>();
        Some(self.rate(|seen| seen.read)? <= read_floor as f64 && wanted_cpu <= cpu_floor)
    }

    /// Whether the job wrote a file or used a socket.
    pub fn has_output(&self) -> Option<bool> {
        Some(self.change(|seen| seen.written)? != 0.0 || self.change(|seen| seen.socket_mark)? != 0.0)
    }
}

/// A condition is tested over each step of time. One failed or unknown step starts the streak again.
#[derive(Clone, Debug, Default)]
pub struct Streak {
    span: Option<Span>,
    /// The last step lacked a reading.
    is_blind: bool,
}

impl Streak {
    pub fn observe(&mut self, seen: &Arc<Observation>, step: f64, holds: impl FnOnce(&Span) -> Option<bool>) {
        let afresh = || Span { from: seen.clone(), to: seen.clone() };
        let span = self.span.get_or_insert_with(afresh);
        let latest = Span { from: span.to.clone(), to: seen.clone() };
        if seen.is_excused() || latest.from.is_excused() {
            *span = afresh();
        } else if latest.seconds() >= step {
            let holds = holds(&latest);
            self.is_blind = holds.is_none();
            if holds == Some(true) { span.to = latest.to } else { *span = afresh() }
        }
    }

    pub fn seconds(&self) -> f64 {
        self.span.as_ref().map_or(0.0, Span::seconds)
    }

    pub fn lasting(&self, time: Duration) -> Option<&Span> {
        self.span.as_ref().filter(|span| span.seconds() >= time.as_secs_f64())
    }

    pub fn describe(&self, what: &str) -> String {
        if self.is_blind { UNKNOWN.into() } else { format!("{what} for {}", in_words(self.seconds())) }
    }

    pub fn check(&self, rule: Rule, action: Action, what: &str, after: Duration) -> Check {
        Check { rule, action, reading: self.describe(what), threshold: in_words(after.as_secs_f64()).to_string() }
    }
}

/// A `steps`th of `after`, a little under a whole number of seconds, because observations come about once a second.
pub fn long_step(after: Duration, steps: u32) -> f64 {
    (after / steps).as_secs_f64().max(1.0) - 0.1
}

/// A [`long_step`] of at most a minute.
pub fn step(after: Duration, steps: u32) -> f64 {
    long_step(after.min(Duration::from_mins(steps.into())), steps)
}

pub fn in_words(seconds: f64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(seconds as u64))
}

pub const UNKNOWN: &str = "unknown";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_a_little_under_its_share_of_the_time_from_a_second_to_a_minute() {
        let steps = [5, 40, 6000].map(|seconds| [step, long_step].map(|of| of(Duration::from_secs(seconds), 10)));
        assert_eq!(steps, [[0.9, 0.9], [3.9, 3.9], [59.9, 599.9]]);
    }

    #[test]
    fn a_streak_grows_by_whole_steps_and_starts_again_after_a_failure_a_gap_or_an_excuse() {
        let mut streak = Streak::default();
        let mut after = |at: f64, paused, holds| {
            streak.observe(&Observation { at, paused, ..Observation::default() }.into(), 2.0, |_| holds);
            streak.describe("idle")
        };
        let (yes, no) = (Some(true), Some(false));
        assert_eq!(
            [after(10.0, false, yes), after(11.0, false, no), after(12.0, false, yes), after(15.0, false, yes)],
            ["idle for 0s", "idle for 0s", "idle for 2s", "idle for 5s"]
        );
        assert_eq!(
            [after(17.0, false, no), after(19.0, false, None), after(21.0, false, yes)],
            ["idle for 0s", UNKNOWN, "idle for 2s"]
        );
        assert_eq!(
            [after(22.0, true, yes), after(30.0, false, yes), after(32.0, false, yes)],
            ["idle for 0s", "idle for 0s", "idle for 2s"]
        );
    }
}
