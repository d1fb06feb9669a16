//! `memory_limit`: sustained thrashing at `memory.high`.

use super::{Case, history::Span, in_words};
use crate::{
    config::Rules,
    model::{Check, Rule, Verdict},
};

/// Below this share of the limit, a stall is down to page cache or to the machine.
const FULL: f64 = 0.9;

pub fn holds(span: &Span, rules: &Rules) -> Option<bool> {
    Some(span.to.memory_share >= Some(FULL) && span.rate(|pulse| pulse.thrashed)? >= rules.memory_limit.stalled)
}

pub fn judge(case: &Case) -> Option<Verdict> {
    let rule = &case.rules.memory_limit;
    let span = case.history.thrashing.lasting(rule.after)?;
    let reason = format!(
        "memory_limit: the job filled {:.0}% of its memory, page cache aside, and stood still for {:.0}% of {}; \
         the limit is {:.0}%. Request more memory.",
        100.0 * span.to.memory_share?,
        100.0 * span.rate(|pulse| pulse.thrashed)?,
        in_words(span.seconds()),
        100.0 * rule.stalled
    );
    Some(Verdict { rule: Rule::MemoryLimit, action: rule.action, reason })
}

pub fn check(case: &Case) -> Check {
    Check {
        rule: Rule::MemoryLimit,
        action: case.rules.memory_limit.action,
        reading: case.history.thrashing.describe("thrashing"),
        threshold: in_words(case.rules.memory_limit.after.as_secs_f64()).to_string(),
    }
}
