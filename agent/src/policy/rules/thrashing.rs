//! `thrashing`: time spent on reading back what the kernel has just taken from the job.

use std::{sync::Arc, time::Duration};

use bytesize::ByteSize;
use serde::Deserialize;

use crate::{
    model::{Action, Check, Limits, Observation, Rule, Sample, Verdict},
    policy::{
        detector::{Case, Detector},
        streak::{Span, Streak, in_words, step},
    },
    units,
};

pub const RULE: Rule = Rule::named("thrashing");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    /// A share of the time in which the job wants to run.
    #[serde(deserialize_with = "units::percentage")]
    pub lost: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { action: Action::Report, after: Duration::from_mins(5), lost: 0.5 }
    }
}

/// Bytes in a second. Less comes of any job's libraries on a busy node.
const LEAST_REFAULTED: f64 = (1 << 20) as f64;
/// A job further below its limit loses its pages to the node, and a larger request would not help it.
const FULL: f64 = 0.8;
/// A job that loses this share of its time has next to nothing left for work.
const HOPELESS: f64 = 0.9;

#[derive(Clone, Debug, Default)]
pub struct State {
    thrashing: Streak,
}

impl State {
    /// Estimates the memory that the job needs: its own, and as much of its files as it has had or has read back.
    /// The estimate is at least half as much again as the job has.
    pub fn needed_bytes(&self, settings: &Settings, sample: &Sample) -> Option<u64> {
        let read_back = self.thrashing.lasting(settings.after)?.change(|seen| seen.refaulted)? as u64;
        let (used, cache) =
            (sample.memory.used_bytes? + sample.memory.swap_bytes.unwrap_or(0), sample.memory.cache_bytes?);
        let files = sample.details.file_bytes?.min(cache + read_back);
        Some((used + files).max((used + cache) * 3 / 2)).filter(|&bytes| bytes > 0)
    }
}

impl Detector for State {
    type Settings = Settings;

    fn observe(&mut self, seen: &Arc<Observation>, settings: &Settings, _: &Limits) {
        self.thrashing.observe(seen, step(settings.after, 10), |span| holds(span, settings));
    }

    /// A program that is made to work out of core looks the same, unless it gets next to nothing done.
    fn judge(&self, settings: &Settings, case: &Case) -> Option<Verdict> {
        let span = self.thrashing.lasting(settings.after)?;
        let need =
            self.needed_bytes(settings, case.sample).map(|bytes| format!(": it needs about {}", ByteSize(bytes)));
        let lost = lost_share(span)?;
        let reason = format!(
            "thrashing: the job spent {:.0}% of {} reading back {} that did not fit in its memory; the limit is {:.0}%. \
             Request more memory{}.",
            100.0 * lost,
            in_words(span.seconds()),
            ByteSize(span.change(|seen| seen.refaulted)? as u64),
            100.0 * settings.lost,
            need.unwrap_or_default()
        );
        let may_evict = lost >= HOPELESS && span.to.memory_fill.is_some();
        Some(Verdict {
            rule: RULE,
            action: if may_evict { settings.action } else { settings.action.short_of_eviction() },
            reason,
        })
    }

    fn check(&self, settings: &Settings, _: &Case) -> Check {
        self.thrashing.check(RULE, settings.action, "reading back what it lost", settings.after)
    }
}

/// Whether most of what the job moves is what it has had before.
pub fn is_reading_back(span: &Span) -> Option<bool> {
    Some(span.rate(|seen| seen.refaulted)? >= span.rate(|seen| seen.written).unwrap_or(0.0).max(LEAST_REFAULTED))
}

/// The kernel counts only some of such reading as a stall for memory. The rest is system time, and waits for the disk.
fn lost_seconds(span: &Span) -> Option<f64> {
    let reading = span.change(|seen| seen.system_cpu)? + span.change(|seen| seen.io_stall).unwrap_or(0.0);
    Some(reading.max(span.change(|seen| seen.memory_stall).unwrap_or(0.0)))
}

fn lost_share(span: &Span) -> Option<f64> {
    let (lost, work) = (lost_seconds(span)?, span.change(|seen| seen.cpu)? - span.change(|seen| seen.system_cpu)?);
    Some(lost / (lost + work.max(0.0)))
}

fn holds(span: &Span, settings: &Settings) -> Option<bool> {
    let is_full = span.to.memory_fill.is_none_or(|fill| fill >= FULL);
    let is_busy = lost_seconds(span)? + span.change(|seen| seen.cpu_stall).unwrap_or(0.0) >= span.seconds() / 4.0;
    Some(is_reading_back(span)? && is_full && is_busy && lost_share(span)? >= settings.lost)
}
