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
}

impl Detector for State {
    type Settings = Settings;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, _: &Limits) {
        self.thrashing.observe(seen, step(settings.after, 10), |span| holds(span, settings));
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
        Check {
            rule: RULE,
            action: settings.action,
            reading: self.thrashing.describe("thrashing"),
            threshold: in_words(settings.after.as_secs_f64()).to_string(),
        }
    }
}

/// Below this share of the limit, a stall is down to page cache or to the machine.
const FULL: f64 = 0.9;

fn holds(span: &Span, settings: &Settings) -> Option<bool> {
    Some(span.to.memory_share >= Some(FULL) && span.rate(|seen| seen.thrashed)? >= settings.stalled)
}
