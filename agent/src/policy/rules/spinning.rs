//! `spinning`: CPU time burnt with no output, on processes that fail or in the kernel.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;

use super::thrashing::is_reading_back;
use crate::{
    model::{Action, Check, Limits, Observation, Rule, Verdict},
    policy::{
        detector::{Case, Detector, Throttle},
        streak::{Span, Streak, in_words, step},
    },
    units,
};

pub const RULE: Rule = Rule::named("spinning");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    #[serde(deserialize_with = "units::percentage")]
    pub system_time: f64,
    #[serde(deserialize_with = "units::percentage")]
    pub failed_processes: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { action: Action::Report, after: Duration::from_mins(30), system_time: 0.9, failed_processes: 0.9 }
    }
}

#[derive(Clone, Debug, Default)]
pub struct State {
    spinning: Streak,
}

impl Detector for State {
    type Settings = Settings;
    const IS_ABOUT_PROGRESS: bool = true;

    const OBEYS_BREAKER: bool = true;
    const THROTTLE: Throttle = Throttle::HalfACpu;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, limits: &Limits) {
        self.spinning.observe(seen, step(settings.after, 10), |span| holds(span, settings, limits));
    }

    /// Only crashes evict. A search with `grep -q` exits with 1 time after time, and `find` lives in system calls.
    fn judge(&self, settings: &Settings, _: &Case) -> Option<Verdict> {
        let span = self.spinning.lasting(settings.after)?;
        let mut action = settings.action.short_of_eviction();
        let finding = if mostly_end_in(|seen| seen.crashes, span, settings) == Some(true) {
            action = settings.action;
            let crashed = span.change(|seen| seen.crashes)?;
            format!("{crashed} of its processes started and crashed. Look for a loop that restarts a crashing program")
        } else if respawns(span, settings) == Some(true) || !is_in_kernel(span, settings)? {
            let failed = span.change(|seen| seen.failed_exits)?;
            format!(
                "{failed} of its processes started and failed. Look for a loop that retries a command without waiting"
            )
        } else {
            let share = 100.0 * span.change(|seen| seen.system_cpu)? / span.change(|seen| seen.cpu)?;
            format!("{share:.0}% of the time went to system calls. Look for a loop that retries one without waiting")
        };
        let reason = format!(
            "spinning: the job burnt CPU with no output for {}; the limit is {}. {finding}.",
            in_words(span.seconds()),
            in_words(settings.after.as_secs_f64())
        );
        Some(Verdict { rule: RULE, action, reason })
    }

    fn check(&self, settings: &Settings, _: &Case) -> Check {
        self.spinning.check(RULE, settings.action, "futile work", settings.after)
    }
}

/// The CPUs from which a job is burning time: less than a throttle leaves, so the verdict outlasts its own effect.
const BURNING: f64 = 0.25;

fn holds(span: &Span, settings: &Settings, limits: &Limits) -> Option<bool> {
    if span.has_output()? || span.rate(|seen| seen.cpu)? < BURNING || is_reading_back(span) == Some(true) {
        return Some(false);
    }
    // Starting a program reads files, so reads say nothing about a respawn loop.
    let is_reading = span.rate(|seen| seen.read)? > limits.read_floor as f64;
    let is_in_kernel = is_in_kernel(span, settings)?;
    Some(respawns(span, settings) == Some(true) || (is_in_kernel && !is_reading))
}

fn is_in_kernel(span: &Span, settings: &Settings) -> Option<bool> {
    Some(span.change(|seen| seen.system_cpu)? >= settings.system_time * span.change(|seen| seen.cpu)?)
}

fn respawns(span: &Span, settings: &Settings) -> Option<bool> {
    mostly_end_in(|seen| seen.failed_exits, span, settings)
}

fn mostly_end_in(failures: fn(&Observation) -> Option<f64>, span: &Span, settings: &Settings) -> Option<bool> {
    let (started, failed) = (span.change(|seen| seen.processes)?, span.change(failures)?);
    // One may be running at either end of the span.
    Some(failed >= (span.seconds() / 2.0).max(1.0) && failed + 1.0 >= settings.failed_processes * started)
}
