//! `stalled`: threads that stay blocked on locks, in a job whose only output is a trickle, such as a heartbeat.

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

pub const RULE: Rule = Rule::named("stalled");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    /// A share of one CPU.
    #[serde(deserialize_with = "units::percentage")]
    pub cpu_floor: f64,
    #[serde(deserialize_with = "units::rate")]
    pub write_floor: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { action: Action::Report, after: Duration::from_mins(30), cpu_floor: 0.05, write_floor: 16 << 10 }
    }
}

/// A single blocked thread is a main thread that waits for its worker.
const FEWEST_BLOCKED: u32 = 2;

#[derive(Clone, Debug, Default)]
pub struct State {
    quiet: Streak,
    blocked: Streak,
}

impl Detector for State {
    type Settings = Settings;
    const IS_ABOUT_PROGRESS: bool = true;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, limits: &Limits) {
        self.quiet.observe(seen, step(settings.after, 4), |span| is_quiet(span, settings, limits));
        self.blocked.observe(seen, step(settings.after, 10), is_blocked);
    }

    fn census_interval(&self, settings: &Settings, case: &Case) -> Option<f64> {
        let has_threads = case.sample.forks.live > Some(FEWEST_BLOCKED.into()) && !case.limits.may_look_hung;
        self.quiet.lasting(settings.after / 4).filter(|_| has_threads).map(|_| step(settings.after, 10))
    }

    /// An idle pool of workers beside a thread that polls looks the same, so this only ever reports.
    fn judge(&self, settings: &Settings, case: &Case) -> Option<Verdict> {
        // With no output at all, the job is `hung`.
        let quiet = self.quiet.lasting(settings.after).filter(|span| span.has_output() == Some(true))?;
        let blocked = self.blocked.lasting(settings.after / 2).filter(|_| !case.limits.may_look_hung)?;
        let reason = format!(
            "stalled: the job has done next to no work for {}; the limit is {}. It still gives signs of life, but {} of \
             its threads have not left their locks for {}. Look for a deadlock.",
            in_words(quiet.seconds()),
            in_words(settings.after.as_secs_f64()),
            blocked.to.waits?.lock,
            in_words(blocked.seconds())
        );
        Some(Verdict { rule: RULE, action: settings.action.min(Action::Report), reason })
    }

    fn check(&self, settings: &Settings, case: &Case) -> Check {
        let action = if case.limits.may_look_hung { Action::Off } else { settings.action.min(Action::Report) };
        self.quiet.check(RULE, action, "next to no work", settings.after)
    }
}

fn is_quiet(span: &Span, settings: &Settings, limits: &Limits) -> Option<bool> {
    let is_writing = span.rate(|seen| seen.written)? > settings.write_floor as f64;
    Some(!is_writing && span.is_at_rest(settings.cpu_floor, limits.read_floor)?)
}

fn is_blocked(span: &Span) -> Option<bool> {
    let [before, now] = [span.from.waits?, span.to.waits?].map(|waits| (waits.lock, waits.lock_mark));
    Some(now.0 >= FEWEST_BLOCKED && before == now)
}
