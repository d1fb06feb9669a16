//! `task_limit`: forks refused at the job's cap, again and again.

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

pub const RULE: Rule = Rule::named("task_limit");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    pub refusals: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self { action: Action::Report, after: Duration::from_mins(1), refusals: 10 }
    }
}

#[derive(Clone, Debug, Default)]
pub struct State {
    refused: Streak,
}

impl Detector for State {
    type Settings = Settings;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, _: &Limits) {
        // A shell that is refused a fork waits for up to 8 s before it tries again.
        self.refused.observe(seen, step(settings.after, 3), holds);
    }

    fn judge(&self, settings: &Settings, case: &Case) -> Option<Verdict> {
        let span = self.refused.lasting(settings.after)?;
        let refused = span.change(|seen| seen.refused).filter(|&refused| refused >= settings.refusals.into())?;
        let reason = format!(
            "task_limit: {refused} forks were refused in {}, at the job's limit of {} tasks. \
         Start fewer processes and threads at once, or request more CPUs.",
            in_words(span.seconds()),
            case.sample.forks.limit.unwrap_or(case.limits.tasks)
        );
        Some(Verdict { rule: RULE, action: settings.action, reason })
    }

    fn check(&self, settings: &Settings, _: &Case) -> Check {
        Check {
            rule: RULE,
            action: settings.action,
            reading: self.refused.describe("forks refused"),
            threshold: format!("{}, {} forks", in_words(settings.after.as_secs_f64()), settings.refusals),
        }
    }
}

/// A sub-cgroup's cap refuses forks too, below the job's.
fn holds(span: &Span) -> Option<bool> {
    Some(span.change(|seen| seen.refused_at_a_cap)? > 0.0 && span.to.peak_tasks_share >= Some(1.0))
}
