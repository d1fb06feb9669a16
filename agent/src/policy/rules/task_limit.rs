//! `task_limit`: forks refused at the job's cap, again and again, or once at the end of a chain.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;

use crate::{
    model::{Action, Chain, Check, Limits, Observation, Rule, Verdict},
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
        let limit = case.sample.forks.limit.unwrap_or(case.limits.tasks);
        let refusals = |span| Some((span, Span::change(span, |seen| seen.refused)?));
        let lasting = self.refused.lasting(settings.after).and_then(refusals);
        let lasting = lasting.filter(|(_, refused)| *refused >= settings.refusals.into());
        if let Some(Chain { length, may_be_longer, name }) = chain(case, limit) {
            let reason = format!(
                "task_limit: a chain of {length}{} processes, each started by the one before, reached the job's limit of \
                 {limit} tasks. The last was {name}. Look for a program that starts itself, or a wrapper with the name \
                 of what it wraps.",
                if *may_be_longer { " or more" } else { "" }
            );
            // A search for the limit, or a deep recursion that then unwinds, is refused once too.
            let action = if lasting.is_some() { settings.action } else { settings.action.short_of_eviction() };
            return Some(Verdict { rule: RULE, action, reason });
        }
        let (span, refused) = lasting?;
        let reason = format!(
            "task_limit: {refused} forks were refused in {}, at the job's limit of {limit} tasks. \
         Start fewer processes and threads at once, or request more CPUs.",
            in_words(span.seconds())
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

/// Deeper than scripts that call scripts, and a large part of what filled the job.
fn chain<'a>(case: &Case<'a>, limit: u64) -> Option<&'a Chain> {
    const SHORTEST: u64 = 16;
    let is_long = |chain: &&Chain| chain.may_be_longer || chain.length >= SHORTEST.max(limit / 2);
    case.sample.details.chain.as_ref().filter(is_long).filter(|_| case.sample.forks.peak >= Some(limit))
}

/// A sub-cgroup's cap refuses forks too, below the job's.
fn holds(span: &Span) -> Option<bool> {
    Some(span.change(|seen| seen.refused_at_a_cap)? > 0.0 && span.to.peak_tasks_share >= Some(1.0))
}
