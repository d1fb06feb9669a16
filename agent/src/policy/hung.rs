//! `hung`: no file write, no socket traffic, and next to no CPU time or reading.

use super::{Case, History, history::Span, in_words};
use crate::{
    config::Rules,
    model::{Action, Check, Rule, Verdict, Waits},
};

pub fn is_idle(span: &Span, rules: &Rules) -> Option<bool> {
    // A job that is kept from running is not hung.
    let stalls = [span.rate(|pulse| pulse.cpu_stall), span.rate(|pulse| pulse.thrashed)];
    let wanted_cpu = span.rate(|pulse| pulse.cpu)? + stalls.into_iter().flatten().sum::<f64>();
    let is_reading = span.rate(|pulse| pulse.read)? > rules.hung.read_floor as f64;
    Some(!span.has_output()? && wanted_cpu <= rules.hung.cpu_floor && !is_reading)
}

pub fn is_still(span: &Span) -> Option<bool> {
    Some(span.change(|pulse| pulse.cpu)? == 0.0)
}

/// `None` for a job that wakes now and then, or will wake by itself.
pub fn stuck_on(history: &History, rules: &Rules) -> Option<Waits> {
    history.idle.lasting(rules.hung.after)?;
    let waits = history.still.lasting(rules.hung.after / 2)?.to.waits?;
    (waits.timer + waits.runnable == 0 && waits != Waits::default()).then_some(waits)
}

/// The tasks wait only for each other. One that waits for a server, a peer or an admin looks the same whether or not
/// the answer will come.
fn is_deadlock(waits: Waits) -> bool {
    waits.lock + waits.pipe > 0 && waits.outside + waits.uninterruptible + waits.stopped == 0
}

pub fn judge(case: &Case) -> Option<Verdict> {
    let idle = case.history.idle.lasting(case.rules.hung.after).filter(|_| !case.limits.may_look_hung)?;
    let (action, finding) = match stuck_on(case.history, case.rules) {
        Some(waits) if is_deadlock(waits) => {
            (Action::Hold, format!("Its tasks wait on {}. Look for a deadlock", describe(waits)))
        }
        Some(waits) => (
            Action::Report,
            format!(
                "Its tasks wait on {}. Something outside the job may yet wake it, so it is left to run",
                describe(waits)
            ),
        ),
        None => idle.to.waits.map(|_| (Action::Report, "It sleeps or polls, so it is left to run".into()))?,
    };
    let reason = format!(
        "hung: no file write, socket traffic or work for {}; the limit is {}. {finding}.",
        in_words(idle.seconds()),
        in_words(case.rules.hung.after.as_secs_f64())
    );
    Some(Verdict { rule: Rule::Hung, action: action.min(case.rules.hung.action), reason })
}

fn describe(waits: Waits) -> String {
    let kinds = [
        (waits.uninterruptible, "uninterruptible I/O"),
        (waits.lock, "a lock"),
        (waits.pipe, "a pipe"),
        (waits.stopped, "a signal to continue, being stopped"),
        (waits.child, "a child"),
        (waits.other, "a signal"),
        (waits.outside, "a socket, or a lock, pipe or event from outside"),
    ];
    let present = kinds.iter().filter(|(tasks, _)| *tasks > 0).map(|(tasks, what)| format!("{what} ({tasks})"));
    present.collect::<Vec<_>>().join(", ")
}

pub fn check(case: &Case) -> Check {
    Check {
        rule: Rule::Hung,
        action: if case.limits.may_look_hung { Action::Off } else { case.rules.hung.action },
        reading: case.history.idle.describe("no progress"),
        threshold: in_words(case.rules.hung.after.as_secs_f64()).to_string(),
    }
}
