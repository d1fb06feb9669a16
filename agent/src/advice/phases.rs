//! The stretches of a job's timeline that its owner should know of.

use std::ops::Range;

use crate::model::{Cause, JobView, Timeline, Track};

/// A shorter stretch, by its share of the run or by its steps, says little.
const LEAST_SHARE: f64 = 0.1;
const FEWEST_STEPS: usize = 3;
const SERIAL_CPUS: Range<f32> = 0.5..1.2;
const IDLE_GPU: f32 = 0.05;
const LEAST_PEAK_BYTES: f32 = (64 << 20) as f32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// It used one CPU, and had no work for its others.
    Serial,
    Waiting(Cause),
    IdleGpus,
    /// It needed more than half of its peak of memory only then.
    NearItsPeak,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Phase {
    pub kind: Kind,
    pub seconds: Range<f64>,
    pub is_first: bool,
    pub is_last: bool,
}

/// The longest stretch of each kind, in the order of their starts.
pub fn of(job: &JobView) -> Vec<Phase> {
    let Some(timeline) = job.timeline.as_deref() else { return Vec::new() };
    let steps = timeline.steps();
    let value = |track, step: usize| *timeline.tracks.get(&track)?.get(step)?;
    let holds = |kind, step| match kind {
        Kind::Serial => {
            timeline.waiting[step] == Some(Cause::Unused)
                && value(Track::Cpus, step).is_some_and(|cpus| SERIAL_CPUS.contains(&cpus))
        }
        Kind::Waiting(cause) => timeline.waiting[step] == Some(cause) && is_mostly_idle(job, value(Track::Cpus, step)),
        Kind::IdleGpus => value(Track::GpuUtilization, step).is_some_and(|share| share < IDLE_GPU),
        Kind::NearItsPeak => false,
    };
    let waits = [Cause::Sleep, Cause::Network, Cause::Lock, Cause::Pipe, Cause::Suspended, Cause::Storage];
    let kinds = [Kind::Serial, Kind::IdleGpus].into_iter().chain(waits.map(Kind::Waiting));
    let is_long =
        |range: &Range<usize>| range.len() >= FEWEST_STEPS && range.len() as f64 >= LEAST_SHARE * steps as f64;
    let stretches = kinds.filter_map(|kind| Some((kind, longest(steps, |step| holds(kind, step)).filter(is_long)?)));
    let phase = |(kind, range): (Kind, Range<usize>)| {
        let [start, end] = [range.start, range.end].map(|step| step as f64 * timeline.step_seconds);
        let end = if range.end == steps { job.run_seconds.unwrap_or(end).max(start) } else { end };
        // A job's first and last steps take in its start and its end.
        Phase { kind, seconds: start..end, is_first: range.start <= 1, is_last: range.end + 1 >= steps }
    };
    let mut phases: Vec<_> =
        stretches.chain(near_its_peak(timeline).map(|range| (Kind::NearItsPeak, range))).map(phase).collect();
    phases.sort_by(|a, b| a.seconds.start.total_cmp(&b.seconds.start));
    phases
}

fn is_mostly_idle(job: &JobView, cpus: Option<f32>) -> bool {
    cpus.is_none_or(|cpus| cpus < 0.5 * job.request.cpus.unwrap_or(1) as f32)
}

fn longest(steps: usize, holds: impl Fn(usize) -> bool) -> Option<Range<usize>> {
    let steps: Vec<_> = (0..steps).collect();
    let stretches = steps.chunk_by(|&a, &b| holds(a) == holds(b)).filter(|stretch| holds(stretch[0]));
    stretches.map(|stretch| stretch[0]..stretch[0] + stretch.len()).rev().max_by_key(Range::len)
}

/// From the first step above half of the peak to the last, if that is half of the run at most and all of it is known.
fn near_its_peak(timeline: &Timeline) -> Option<Range<usize>> {
    let peak = timeline.highest(Track::MemoryBytes).filter(|&peak| peak >= LEAST_PEAK_BYTES)?;
    let bytes = timeline.tracks.get(&Track::MemoryBytes).filter(|bytes| bytes.iter().skip(1).all(Option::is_some))?;
    let is_high = |bytes: &Option<f32>| *bytes > Some(peak / 2.0);
    let range = bytes.iter().position(is_high)?..bytes.iter().rposition(is_high)? + 1;
    (2 * range.len() <= timeline.steps()).then_some(range)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a minute of a job of four CPUs: parallel, serial, short of CPUs, asleep, or parallel with much memory.
    fn phases(minutes: &str) -> Vec<(Kind, u32, u32, bool, bool)> {
        let steps = || {
            minutes.chars().map(|letter| match letter {
                'P' => (4.0, 1e8, None),
                'S' => (1.0, 1e8, Some(Cause::Unused)),
                'C' => (1.0, 1e8, None),
                'z' => (0.0, 1e8, Some(Cause::Sleep)),
                _ => (4.0, 1e9, None),
            })
        };
        let tracks = [
            (Track::Cpus, steps().map(|step| Some(step.0)).collect()),
            (Track::MemoryBytes, steps().map(|step| Some(step.1)).collect()),
        ];
        let timeline =
            Timeline { step_seconds: 60.0, tracks: tracks.into(), waiting: steps().map(|step| step.2).collect() };
        let mut job = JobView {
            timeline: Some(timeline.into()),
            run_seconds: Some(60.0 * minutes.len() as f64),
            ..JobView::default()
        };
        job.request.cpus = Some(4);
        let brief =
            |it: Phase| (it.kind, it.seconds.start as u32 / 60, it.seconds.end as u32 / 60, it.is_first, it.is_last);
        of(&job).into_iter().map(brief).collect()
    }

    #[test]
    fn the_longest_stretch_of_each_kind_is_named_if_it_is_long() {
        let expected = [
            (Kind::Serial, 0, 5, true, false),
            (Kind::NearItsPeak, 10, 13, false, false),
            (Kind::Waiting(Cause::Sleep), 16, 20, false, true),
        ];
        assert_eq!(phases("SSSSSPSSSPMPMPPPzzzz"), expected);
        assert_eq!(phases("SSPPPPPPzz"), []);
        assert_eq!(phases(&format!("SSS{}", "P".repeat(28))), []);
    }

    #[test]
    fn a_job_that_is_kept_from_its_cpus_is_not_serial_and_a_peak_that_comes_back_is_no_phase() {
        assert_eq!([phases("CCCCCCPPPP"), phases("MPPPPPPPPM")], [[], []]);
    }
}
