//! `crash_loop`: one command that fails and is started again, whatever the job writes meanwhile.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;

use crate::{
    model::{Action, Check, Limits, Observation, Rule, Verdict},
    policy::{
        detector::{Case, Detector, Throttle},
        streak::{Span, Streak, in_words, long_step},
    },
    units,
};

pub const RULE: Rule = Rule::named("crash_loop");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { action: Action::Report, after: Duration::from_mins(10) }
    }
}

/// A share of the processes that the job starts.
const NEARLY_ALL: f64 = 0.9;
/// A share of the job's time. A script that polls spends more than the rest of it asleep between its tries.
const MOST: f64 = 0.75;
/// The CPUs below which a job is idle. With more, the crashes may be a helper's, beside the job's real work.
const IDLE: f64 = 0.25;

#[derive(Clone, Debug, Default)]
pub struct State {
    looping: Streak,
}

impl Detector for State {
    type Settings = Settings;
    const IS_ABOUT_PROGRESS: bool = true;
    const OBEYS_BREAKER: bool = true;
    const THROTTLE: Throttle = Throttle::HalfACpu;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, _: &Limits) {
        // A step must be long enough for a slow program to fail in it.
        self.looping.observe(seen, long_step(settings.after, 3), holds);
    }

    /// Only quick crashes evict. A program that restarts from a checkpoint gets on, and a search may fail for hours.
    fn judge(&self, settings: &Settings, _: &Case) -> Option<Verdict> {
        let span = self.looping.lasting(settings.after)?;
        let crashes = span.change(|seen| seen.repeated_crashes)?;
        let is_futile = crashes >= span.seconds() / 2.0 && is_all_that_it_starts(span)?;
        let finding = match crashes > 0.0 {
            true => format!("crashed {crashes} times"),
            false => format!("failed {} times", span.change(|seen| seen.repeated_failures)?),
        };
        let reason = format!(
            "crash_loop: the same command {finding} in {}, and was started again each time; the limit is {}. \
             Read its error output, and make the loop give up.",
            in_words(span.seconds()),
            in_words(settings.after.as_secs_f64())
        );
        Some(Verdict {
            rule: RULE,
            action: if is_futile { settings.action } else { settings.action.short_of_eviction() },
            reason,
        })
    }

    fn check(&self, settings: &Settings, _: &Case) -> Check {
        self.looping.check(RULE, settings.action, "one command failing", settings.after)
    }
}

fn is_all_that_it_starts(span: &Span) -> Option<bool> {
    // One may be running at either end of the span.
    Some(span.change(|seen| seen.repeated_failures)? + 1.0 >= NEARLY_ALL * span.change(|seen| seen.processes)?)
}

fn holds(span: &Span) -> Option<bool> {
    let failures = span.change(|seen| seen.repeated_failures)?;
    let is_busy = span.rate(|seen| seen.cpu)? + span.rate(|seen| seen.cpu_stall).unwrap_or(0.0) >= IDLE;
    let is_quick = failures >= span.seconds().max(3.0) && is_all_that_it_starts(span)?;
    let fills_its_time = span.rate(|seen| seen.repeated_seconds)? >= MOST;
    let only_crashes = !is_busy && span.change(|seen| seen.repeated_crashes)? > 0.0;
    Some(failures > 0.0 && ((is_busy && (is_quick || fills_its_time)) || only_crashes))
}
