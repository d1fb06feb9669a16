//! `memory_limit`: sustained thrashing at `memory.high`.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;

use crate::{
    model::{Action, Check, Limits, Observation, Rule, Verdict},
    policy::{
        detector::{Case, Detector},
        streak::{Span, Streak, in_words, step},
    },
    units,
};

pub const RULE: Rule = Rule::named("memory_limit");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    /// The share of the time in which no task can run for lack of memory.
    #[serde(deserialize_with = "units::percentage")]
    pub stalled: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { action: Action::Hold, after: Duration::from_mins(2), stalled: 0.5 }
    }
}

#[derive(Clone, Debug, Default)]
pub struct State {
    thrashing: Streak,
    /// For a kernel that keeps no pressure figures, while the job is full: what looks at its threads add up to.
    sampled: Option<Sampled>,
}

#[derive(Clone, Copy, Debug)]
struct Sampled {
    at: f64,
    thrashed_seconds: f64,
}

impl State {
    fn with_samples(&mut self, seen: &Arc<Observation>) -> Arc<Observation> {
        if seen.thrashed.is_some() {
            return seen.clone();
        }
        let is_stalled = seen.waits.is_some_and(|waits| waits.memory > 0 && waits.runnable == 0);
        let added = |earlier: Sampled| earlier.thrashed_seconds + if is_stalled { seen.at - earlier.at } else { 0.0 };
        let sampled = Sampled { at: seen.at, thrashed_seconds: self.sampled.map_or(0.0, added) };
        self.sampled = (seen.memory_share >= Some(FULL)).then_some(sampled);
        Observation { thrashed: Some(sampled.thrashed_seconds), ..**seen }.into()
    }
}

impl Detector for State {
    type Settings = Settings;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, _: &Limits) {
        let seen = self.with_samples(seen);
        self.thrashing.observe(&seen, step(settings.after, 10), |span| holds(span, settings));
    }

    fn census_interval(&self, _: &Settings, _: &Case) -> Option<f64> {
        self.sampled.map(|_| 0.9)
    }

    fn judge(&self, settings: &Settings, _: &Case) -> Option<Verdict> {
        let span = self.thrashing.lasting(settings.after)?;
        let reason = format!(
            "memory_limit: the job filled {:.0}% of its memory, page cache aside, and stood still for {:.0}% of {}; \
         the limit is {:.0}%. Request more memory.",
            100.0 * span.to.memory_share?,
            100.0 * span.rate(|seen| seen.thrashed)?,
            in_words(span.seconds()),
            100.0 * settings.stalled
        );
        Some(Verdict { rule: RULE, action: settings.action, reason })
    }

    fn check(&self, settings: &Settings, _: &Case) -> Check {
        self.thrashing.check(RULE, settings.action, "thrashing", settings.after)
    }
}

/// Below this share of the limit, a stall is down to page cache or to the machine.
const FULL: f64 = 0.9;

fn holds(span: &Span, settings: &Settings) -> Option<bool> {
    Some(span.to.memory_share >= Some(FULL) && span.rate(|seen| seen.thrashed)? >= settings.stalled)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::Config,
        core::limits_of,
        model::{JobSpec, Sample, Waits},
    };

    /// After five minutes with no pressure figures, in which `waits` gives each second's census.
    fn is_convicted(memory_share: f64, waits: impl Fn(u32) -> Waits) -> bool {
        let (mut state, settings) = (State::default(), Settings::default());
        let limits = limits_of(&Config::default(), &JobSpec::default(), Default::default(), 1, false);
        for second in 0..300 {
            let (memory_share, waits) = (Some(memory_share), Some(waits(second)));
            let seen = Observation { at: second.into(), memory_share, waits, ..Observation::default() };
            state.observe(&seen.into(), &settings, &limits);
        }
        state.judge(&settings, &Case::of(&Sample::default(), &limits)).is_some()
    }

    #[test]
    fn without_pressure_figures_only_a_full_job_that_the_kernel_keeps_waiting_is_convicted() {
        let stalled = Waits { uninterruptible: 1, memory: 1, ..Waits::default() };
        assert!(is_convicted(1.05, |_| stalled));
        assert!(!is_convicted(0.5, |_| stalled));
        assert!(!is_convicted(1.05, |_| Waits { runnable: 1, ..stalled }));
        assert!(!is_convicted(1.05, |_| Waits { memory: 0, ..stalled }));
        assert!(!is_convicted(1.05, |second| if second % 4 == 0 {
            stalled
        } else {
            Waits { timer: 1, ..Waits::default() }
        }));
    }
}
