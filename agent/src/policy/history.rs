//! For how long each rule's condition has held without a break.

use std::time::Duration;

use super::{cpu_overuse, fork_bomb::Suspicion, hung, memory_limit, spinning, task_limit};
use crate::{
    config::Rules,
    model::{Limits, Pulse},
};

/// Two pulses of a job, and what happened between them.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub from: Pulse,
    pub to: Pulse,
}

impl Span {
    pub fn seconds(&self) -> f64 {
        self.to.at - self.from.at
    }

    pub fn change(&self, total: fn(&Pulse) -> Option<f64>) -> Option<f64> {
        Some(total(&self.to)? - total(&self.from)?)
    }

    pub fn rate(&self, total: fn(&Pulse) -> Option<f64>) -> Option<f64> {
        Some(self.change(total)? / self.seconds())
    }

    /// Whether it wrote a file or used a socket.
    pub fn has_output(&self) -> Option<bool> {
        Some(self.change(|pulse| pulse.written)? != 0.0 || self.change(|pulse| pulse.socket_mark)? != 0.0)
    }
}

/// A condition is tested over each step of time. One failed or unknown step starts the streak again.
#[derive(Clone, Debug, Default)]
pub struct Streak {
    span: Option<Span>,
    /// The last step lacked a reading.
    pub is_blind: bool,
}

impl Streak {
    fn observe(&mut self, pulse: &Pulse, step: f64, holds: impl FnOnce(&Span) -> Option<bool>) {
        let span = self.span.get_or_insert(Span { from: *pulse, to: *pulse });
        let latest = Span { from: span.to, to: *pulse };
        if pulse.paused || latest.from.paused {
            *span = Span { from: *pulse, to: *pulse };
        } else if latest.seconds() >= step {
            let holds = holds(&latest);
            self.is_blind = holds.is_none();
            *span = Span { from: if holds == Some(true) { span.from } else { *pulse }, to: *pulse };
        }
    }

    pub fn seconds(&self) -> f64 {
        self.span.as_ref().map_or(0.0, Span::seconds)
    }

    pub fn lasting(&self, time: Duration) -> Option<&Span> {
        self.span.as_ref().filter(|span| span.seconds() >= time.as_secs_f64())
    }

    pub fn describe(&self, what: &str) -> String {
        if self.is_blind { super::UNKNOWN.into() } else { format!("{what} for {}", super::in_words(self.seconds())) }
    }
}

#[derive(Clone, Debug, Default)]
pub struct History {
    pub(super) idle: Streak,
    /// Idle, and no task even woke.
    pub(super) still: Streak,
    pub(super) spinning: Streak,
    pub(super) crowded: Streak,
    pub(super) refused: Streak,
    pub(super) thrashing: Streak,
    suspicion: Suspicion,
}

/// A little under a whole number of seconds, because pulses come about once a second.
fn step(after: Duration, steps: u32) -> f64 {
    (after / steps).as_secs_f64().clamp(1.0, 60.0) - 0.1
}

impl History {
    pub fn observe(&mut self, pulse: &Pulse, rules: &Rules, limits: &Limits) {
        let Rules { hung, spinning, cpu_overuse, task_limit, memory_limit, .. } = rules;
        self.idle.observe(pulse, step(hung.after, 4), |span| hung::is_idle(span, rules));
        self.still.observe(pulse, step(hung.after, 10), hung::is_still);
        self.spinning.observe(pulse, step(spinning.after, 10), |span| spinning::holds(span, rules));
        self.crowded.observe(pulse, step(cpu_overuse.after, 10), |span| cpu_overuse::holds(span, rules, limits));
        // A shell that is refused a fork waits for up to 8 s before it tries again.
        self.refused.observe(pulse, step(task_limit.after, 3), task_limit::holds);
        self.thrashing.observe(pulse, step(memory_limit.after, 10), |span| memory_limit::holds(span, rules));
        self.suspicion.observe(pulse, limits);
    }

    pub fn is_swarming(&self) -> bool {
        self.suspicion.stands()
    }

    /// How often the job's threads should be looked at, which costs too much to do for every job.
    pub fn census_interval(&self, tasks: u64, rules: &Rules, limits: &Limits) -> Option<Duration> {
        let may_hang = self.idle.lasting(rules.hung.after / 4).map(|_| rules.hung.after);
        let may_crowd = (tasks >= cpu_overuse::most_threads(rules, limits)).then_some(rules.cpu_overuse.after);
        may_hang.into_iter().chain(may_crowd).min().map(|after| Duration::from_secs_f64(step(after, 10)))
    }

    /// Whether it has made no progress for this long, without so much as waking.
    pub fn is_stuck(&self, rules: &Rules) -> bool {
        hung::stuck_on(self, rules).is_some()
    }
}
