//! `cpu_overuse`: far more runnable threads than CPUs.

use super::{Case, history::Span, in_words};
use crate::{
    config::Rules,
    model::{Check, Limits, Rule, Verdict},
};

/// Times the CPU time that it requested.
const TAKING_TOO_MUCH: f64 = 1.5;

pub fn most_threads(rules: &Rules, limits: &Limits) -> u64 {
    u64::from(rules.cpu_overuse.threads_per_cpu.get()) * u64::from(limits.cpus)
}

/// A job with too few tasks gets no census.
pub fn holds(span: &Span, rules: &Rules, limits: &Limits) -> Option<bool> {
    Some(span.to.waits.is_some_and(|waits| u64::from(waits.runnable) >= most_threads(rules, limits)))
}

/// Threads that crowd into the job's own share cost nobody else anything, so they evict only a job that takes more.
pub fn judge(case: &Case) -> Option<Verdict> {
    let span = case.history.crowded.lasting(case.rules.cpu_overuse.after)?;
    let reason = format!(
        "cpu_overuse: {} threads wanted to run at once for {}; the limit for a {}-CPU job is {}. \
         Request more CPUs, or start fewer threads.",
        span.to.waits?.runnable,
        in_words(span.seconds()),
        case.limits.cpus,
        most_threads(case.rules, case.limits)
    );
    let takes_more = span.rate(|pulse| pulse.cpu) >= Some(TAKING_TOO_MUCH * f64::from(case.limits.cpus));
    let action = case.rules.cpu_overuse.action;
    let action = if takes_more && !span.to.placed { action } else { action.short_of_eviction() };
    Some(Verdict { rule: Rule::CpuOveruse, action, reason })
}

pub fn check(case: &Case) -> Check {
    Check {
        rule: Rule::CpuOveruse,
        action: case.rules.cpu_overuse.action,
        reading: case.history.crowded.describe(&format!("{}+ runnable threads", most_threads(case.rules, case.limits))),
        threshold: in_words(case.rules.cpu_overuse.after.as_secs_f64()).to_string(),
    }
}
