//! `task_limit`: forks refused at the job's cap, again and again.

use super::{Case, history::Span, in_words};
use crate::model::{Check, Rule, Verdict};

/// A sub-cgroup's cap refuses forks too, below the job's.
pub fn holds(span: &Span) -> Option<bool> {
    Some(span.change(|pulse| pulse.refused_at_a_cap)? > 0.0 && span.to.peak_tasks_share >= Some(1.0))
}

pub fn judge(case: &Case) -> Option<Verdict> {
    let rule = &case.rules.task_limit;
    let span = case.history.refused.lasting(rule.after)?;
    let refused = span.change(|pulse| pulse.refused).filter(|&refused| refused >= rule.refusals.into())?;
    let reason = format!(
        "task_limit: {refused} forks were refused in {}, at the job's limit of {} tasks. \
         Start fewer processes and threads at once, or request more CPUs.",
        in_words(span.seconds()),
        case.sample.forks.limit.unwrap_or(case.limits.tasks)
    );
    Some(Verdict { rule: Rule::TaskLimit, action: rule.action, reason })
}

pub fn check(case: &Case) -> Check {
    let rule = &case.rules.task_limit;
    Check {
        rule: Rule::TaskLimit,
        action: rule.action,
        reading: case.history.refused.describe("forks refused"),
        threshold: format!("{}, {} forks", in_words(rule.after.as_secs_f64()), rule.refusals),
    }
}
