//! `gpu_idle`: GPUs that the job holds and does not use.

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

pub const RULE: Rule = Rule::named("gpu_idle");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    /// A share of the time of the job's GPUs.
    #[serde(deserialize_with = "units::percentage")]
    pub floor: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { action: Action::Report, after: Duration::from_mins(30), floor: 0.05 }
    }
}

/// Bytes in a second, from which a job is taken to be loading its data.
const LOADING: f64 = (1 << 20) as f64;
/// A job may load its data for this many times `after`.
const LOADING_LASTS: u32 = 4;
/// Longer than the monitor takes between its reports.
const SHORTEST_STEP: f64 = 14.0;

#[derive(Clone, Debug, Default)]
pub struct State {
    read_at: Option<f64>,
    idle: Streak,
    /// The GPUs are idle, and the job is not loading data.
    idle_for_no_reason: Streak,
}

impl Detector for State {
    type Settings = Settings;
    const IS_ABOUT_PROGRESS: bool = true;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, _: &Limits) {
        // Between two answers of the scheduler, the GPUs' total stands still whatever they do.
        if std::mem::replace(&mut self.read_at, seen.gpu_read_at) == seen.gpu_read_at && !seen.is_excused() {
            return;
        }
        let step = step(settings.after, 4).max(SHORTEST_STEP);
        let is_idle = |span: &Span| Some(utilization(span)? < settings.floor);
        self.idle.observe(seen, step, is_idle);
        self.idle_for_no_reason
            .observe(seen, step, |span| Some(is_idle(span)? && span.rate(|seen| seen.read)? < LOADING));
    }

    /// A job that works on its CPUs between two phases on its GPUs looks the same, so this only ever reports.
    fn judge(&self, settings: &Settings, case: &Case) -> Option<Verdict> {
        let span =
            self.idle_for_no_reason.lasting(settings.after).or(self.idle.lasting(settings.after * LOADING_LASTS))?;
        let reason = format!(
            "gpu_idle: the job used {:.0}% of its {} for {}; the limit is {:.0}%. \
             Check that the program finds the GPU, or request none.",
            100.0 * utilization(span)?.max(0.0),
            if case.sample.gpu?.count == 1 { "GPU" } else { "GPUs" },
            in_words(span.seconds()),
            100.0 * settings.floor
        );
        Some(Verdict { rule: RULE, action: settings.action.min(Action::Report), reason })
    }

    fn check(&self, settings: &Settings, case: &Case) -> Check {
        let check = self.idle.check(RULE, settings.action.min(Action::Report), "idle GPUs", settings.after);
        if case.sample.gpu.is_some() { check } else { Check { reading: "no GPU".into(), ..check } }
    }
}

fn utilization(span: &Span) -> Option<f64> {
    Some(span.change(|seen| seen.gpu_busy)? / span.change(|seen| seen.gpu_read_at).filter(|&seconds| seconds > 0.0)?)
}
