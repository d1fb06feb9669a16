//! `hung`: no file write, no network traffic, and next to no CPU time or reading.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;

use crate::{
    model::{Action, Check, Kind, Limits, Observation, Rule, Verdict, Waits},
    policy::{
        detector::{Case, Detector, Throttle},
        streak::{Span, Streak, in_words, step},
    },
    units,
};

pub const RULE: Rule = Rule::named("hung");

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
    pub read_floor: u64,
    pub exempt: Vec<Kind>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            action: Action::Report,
            after: Duration::from_mins(30),
            cpu_floor: 0.05,
            read_floor: 16 << 10,
            exempt: vec![Kind::Interactive, Kind::Gpu, Kind::Parallel, Kind::Pilot],
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct State {
    idle: Streak,
    /// The job is idle, and none of its tasks has even woken.
    still: Streak,
    /// A job on a slow mount gets no verdict, but its time counts towards closing the node.
    pub on_slow_mount: bool,
}

impl State {
    /// `None` for a job that wakes now and then, or will wake by itself.
    pub fn stuck_on(&self, settings: &Settings) -> Option<Waits> {
        self.idle.lasting(settings.after)?;
        let waits = self.still.lasting(settings.after / 2)?.to.waits?;
        (waits.timer + waits.runnable == 0 && waits != Waits::default()).then_some(waits)
    }
}

impl Detector for State {
    type Settings = Settings;
    const IS_ABOUT_PROGRESS: bool = true;

    const OBEYS_BREAKER: bool = true;
    const THROTTLE: Throttle = Throttle::HalfACpu;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, _: &Limits) {
        self.on_slow_mount = seen.on_slow_mount;
        let seen =
            &if seen.on_slow_mount { Arc::new(Observation { on_slow_mount: false, ..**seen }) } else { seen.clone() };
        self.idle.observe(seen, step(settings.after, 4), |span| is_idle(span, settings));
        self.still.observe(seen, step(settings.after, 10), is_still);
    }

    fn census_interval(&self, settings: &Settings, _: &Case) -> Option<f64> {
        self.idle.lasting(settings.after / 4).map(|_| step(settings.after, 10))
    }

    fn judge(&self, settings: &Settings, case: &Case) -> Option<Verdict> {
        let idle = self.idle.lasting(settings.after).filter(|_| !case.limits.may_look_hung && !self.on_slow_mount)?;
        let (action, finding) = match self.stuck_on(settings) {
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
            "hung: no file write, network traffic or work for {}; the limit is {}. {finding}.",
            in_words(self.idle.seconds()),
            in_words(settings.after.as_secs_f64())
        );
        Some(Verdict { rule: RULE, action: action.min(settings.action), reason })
    }

    fn check(&self, settings: &Settings, case: &Case) -> Check {
        let action = if case.limits.may_look_hung { Action::Off } else { settings.action };
        self.idle.check(RULE, action, "no progress", settings.after)
    }
}

fn is_idle(span: &Span, settings: &Settings) -> Option<bool> {
    let is_at_rest = span.is_at_rest(settings.cpu_floor, settings.read_floor)?;
    Some(!span.has_output()? && is_at_rest)
}

fn is_still(span: &Span) -> Option<bool> {
    Some(span.change(|seen| seen.cpu)? == 0.0)
}

/// The tasks wait only for each other. One that waits for a server, a peer or an admin looks the same whether or not
/// the answer will come.
fn is_deadlock(waits: Waits) -> bool {
    waits.lock + waits.pipe > 0 && waits.outside + waits.uninterruptible + waits.stopped == 0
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
