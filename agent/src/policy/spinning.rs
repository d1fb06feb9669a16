//! `spinning`: CPU time burnt with no output, on processes that fail or in the kernel.

use super::{Case, history::Span, in_words};
use crate::{
    config::Rules,
    model::{Check, Pulse, Rule, Verdict},
};

/// In CPUs. Under what the `throttle` action leaves a job, so that the verdict outlasts its own effect.
const BURNING: f64 = 0.25;

pub fn holds(span: &Span, rules: &Rules) -> Option<bool> {
    if span.has_output()? || span.rate(|pulse| pulse.cpu)? < BURNING {
        return Some(false);
    }
    // Starting a program reads files, so reads say nothing about a respawn loop.
    let is_reading = span.rate(|pulse| pulse.read)? > rules.hung.read_floor as f64;
    let is_in_kernel =
        span.change(|pulse| pulse.system_cpu)? >= rules.spinning.system_time * span.change(|pulse| pulse.cpu)?;
    Some(respawns(span, rules) == Some(true) || (is_in_kernel && !is_reading))
}

fn respawns(span: &Span, rules: &Rules) -> Option<bool> {
    mostly_end_in(|pulse| pulse.failed_exits, span, rules)
}

fn mostly_end_in(failures: fn(&Pulse) -> Option<f64>, span: &Span, rules: &Rules) -> Option<bool> {
    let (started, failed) = (span.change(|pulse| pulse.processes)?, span.change(failures)?);
    // One may be running at either end of the span.
    Some(failed >= (span.seconds() / 2.0).max(1.0) && failed + 1.0 >= rules.spinning.failed_processes * started)
}

/// Only crashes evict. A search with `grep -q` exits with 1 time after time, and `find` lives in system calls.
pub fn judge(case: &Case) -> Option<Verdict> {
    let span = case.history.spinning.lasting(case.rules.spinning.after)?;
    let mut action = case.rules.spinning.action.short_of_eviction();
    let finding = if mostly_end_in(|pulse| pulse.crashes, span, case.rules) == Some(true) {
        action = case.rules.spinning.action;
        let crashed = span.change(|pulse| pulse.crashes)?;
        format!("{crashed} of its processes started and crashed. Look for a loop that restarts a crashing program")
    } else if respawns(span, case.rules) == Some(true) {
        let failed = span.change(|pulse| pulse.failed_exits)?;
        format!("{failed} of its processes started and failed. Look for a loop that retries a command without waiting")
    } else {
        let share = 100.0 * span.change(|pulse| pulse.system_cpu)? / span.change(|pulse| pulse.cpu)?;
        format!("{share:.0}% of the time went to system calls. Look for a loop that retries one without waiting")
    };
    let reason = format!(
        "spinning: the job burnt CPU with no output for {}; the limit is {}. {finding}.",
        in_words(span.seconds()),
        in_words(case.rules.spinning.after.as_secs_f64())
    );
    Some(Verdict { rule: Rule::Spinning, action, reason })
}

pub fn check(case: &Case) -> Check {
    Check {
        rule: Rule::Spinning,
        action: case.rules.spinning.action,
        reading: case.history.spinning.describe("futile work"),
        threshold: in_words(case.rules.spinning.after.as_secs_f64()).to_string(),
    }
}
