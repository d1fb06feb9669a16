//! `cpu_overuse`: far more runnable threads than CPUs.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use serde::Deserialize;

use crate::{
    model::{Action, Check, Limits, Observation, Rule, Verdict},
    policy::{
        detector::{Case, Detector, Throttle},
        streak::{Span, Streak, in_words, step},
    },
    units,
};

pub const RULE: Rule = Rule::named("cpu_overuse");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    pub threads_per_cpu: NonZeroU32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            action: Action::Report,
            after: Duration::from_mins(30),
            threads_per_cpu: const { NonZeroU32::new(4).unwrap() },
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct State {
    crowded: Streak,
}

impl Detector for State {
    type Settings = Settings;

    const THROTTLE: Throttle = Throttle::RequestedCpus;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, limits: &Limits) {
        self.crowded.observe(seen, step(settings.after, 10), |span| holds(span, settings, limits));
    }

    fn census_interval(&self, settings: &Settings, case: &Case) -> Option<f64> {
        (case.sample.forks.live >= Some(most_threads(settings, case.limits))).then(|| step(settings.after, 10))
    }

    /// Threads that crowd into the job's own share cost nobody else anything, so they evict only a job that takes more.
    fn judge(&self, settings: &Settings, case: &Case) -> Option<Verdict> {
        let span = self.crowded.lasting(settings.after)?;
        let reason = format!(
            "cpu_overuse: {} threads wanted to run at once for {}; the limit for a {}-CPU job is {}. \
         Request more CPUs, or start fewer threads.",
            span.to.waits?.runnable,
            in_words(span.seconds()),
            case.limits.cpus,
            most_threads(settings, case.limits)
        );
        let takes_more = span.rate(|seen| seen.cpu) >= Some(TAKING_TOO_MUCH * f64::from(case.limits.cpus));
        let action = settings.action;
        let action = if takes_more && !span.to.placed { action } else { action.short_of_eviction() };
        Some(Verdict { rule: RULE, action, reason })
    }

    fn check(&self, settings: &Settings, case: &Case) -> Check {
        let what = format!("{}+ runnable threads", most_threads(settings, case.limits));
        self.crowded.check(RULE, settings.action, &what, settings.after)
    }
}

/// A job takes too much from this multiple of the CPU time that it requested.
const TAKING_TOO_MUCH: f64 = 1.5;

fn most_threads(settings: &Settings, limits: &Limits) -> u64 {
    u64::from(settings.threads_per_cpu.get()) * u64::from(limits.cpus)
}

/// A job with too few tasks gets no census.
fn holds(span: &Span, settings: &Settings, limits: &Limits) -> Option<bool> {
    Some(span.to.waits.is_some_and(|waits| u64::from(waits.runnable) >= most_threads(settings, limits)))
}
