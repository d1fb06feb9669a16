//! Keeps a job's timeline in a fixed number of steps. When they are full, each two become one.

use serde::{Deserialize, Serialize};
use strum::{EnumCount, VariantArray};

use crate::model::{Cause, MOST_STEPS, Timeline, Track, main_cause};

type ByTrack<T> = [Option<T>; Track::COUNT];

/// What happened between two readings.
#[derive(Default)]
pub struct Interval {
    /// A level as it is at the end, and for any other track the amount in all.
    pub values: ByTrack<f64>,
    pub idle_seconds: [f64; Cause::COUNT],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Step {
    /// The highest level, or else the amount.
    values: ByTrack<f32>,
    /// The seconds that each amount is of.
    seconds: [f32; Track::COUNT],
    idle_seconds: [f32; Cause::COUNT],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recorder {
    /// A step lasts two to the power of this many seconds.
    doublings: u8,
    /// The time that has been recorded, from the job's start.
    seconds: f64,
    steps: Vec<Step>,
    levels: ByTrack<f32>,
}

impl Step {
    fn add(&mut self, other: &Self) {
        for (index, track) in Track::VARIANTS.iter().enumerate() {
            let join = |own: f32, other: f32| if track.is_a_level() { own.max(other) } else { own + other };
            self.values[index] = self.values[index].into_iter().chain(other.values[index]).reduce(join);
            self.seconds[index] += other.seconds[index];
        }
        self.idle_seconds.iter_mut().zip(other.idle_seconds).for_each(|(own, other)| *own += other);
    }
}

impl Recorder {
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    fn step_seconds(&self) -> f64 {
        2_f64.powi(self.doublings.into())
    }

    /// Spreads the interval evenly over the time from the last one to `until`, which must be later. `peaks` are levels that
    /// were reached within it.
    pub fn record(&mut self, until: f64, interval: &Interval, peaks: ByTrack<f64>) {
        while until > MOST_STEPS as f64 * self.step_seconds() {
            let joined = |pair: &[Step]| {
                let mut step = pair[0];
                pair[1..].iter().for_each(|later| step.add(later));
                step
            };
            self.steps = self.steps.chunks(2).map(joined).collect();
            self.doublings += 1;
        }
        let (width, from) = (self.step_seconds(), std::mem::replace(&mut self.seconds, until));
        let count = (until / width).ceil() as usize;
        self.steps.reserve_exact(count.saturating_sub(self.steps.len()));
        self.steps.resize(count, Step::default());
        for (position, step) in self.steps.iter_mut().enumerate().skip((from / width) as usize) {
            let seconds = until.min((position + 1) as f64 * width) - from.max(position as f64 * width);
            let (share, is_last) = (seconds / (until - from), position + 1 == count);
            let mut part =
                Step { idle_seconds: interval.idle_seconds.map(|all| (all * share) as f32), ..Step::default() };
            for (index, track) in Track::VARIANTS.iter().enumerate() {
                let value = interval.values[index];
                part.values[index] = match track.is_a_level() {
                    true if is_last => value.into_iter().chain(peaks[index]).reduce(f64::max).map(|level| level as f32),
                    true => self.levels[index],
                    false => value.map(|amount| (amount * share) as f32),
                };
                part.seconds[index] = value.map_or(0.0, |_| seconds as f32);
            }
            step.add(&part);
        }
        self.levels = interval.values.map(|value| value.map(|level| level as f32));
    }

    /// `None` before the first interval.
    pub fn timeline(&self) -> Option<Timeline> {
        let (width, mut steps) = (self.step_seconds(), self.steps.clone());
        // A sliver of a step has rates that mean little.
        if steps.len() > 1 && self.seconds < (steps.len() as f64 - 0.5) * width {
            let sliver = steps.pop()?;
            steps.last_mut()?.add(&sliver);
        }
        let last = steps.len().checked_sub(1)?;
        let values = |(index, &track): (usize, &Track)| {
            let value =
                |step: &Step| Some(step.values[index]? / if track.is_a_level() { 1.0 } else { step.seconds[index] });
            let values: Vec<_> =
                steps.iter().map(|step| value(step).filter(|value| value.is_finite()).map(rounded)).collect();
            values.iter().any(Option::is_some).then_some((track, values))
        };
        let waiting = |(position, step): (usize, &Step)| {
            let seconds = if position == last { self.seconds - last as f64 * width } else { width };
            main_cause(Cause::VARIANTS.iter().copied().zip(step.idle_seconds.map(f64::from)), seconds)
        };
        Some(Timeline {
            step_seconds: width,
            tracks: Track::VARIANTS.iter().enumerate().filter_map(values).collect(),
            waiting: steps.iter().enumerate().map(waiting).collect(),
        })
    }
}

/// Keeps the journal short.
fn rounded(value: f32) -> f32 {
    if value < 1000.0 { (value * 100.0).round() / 100.0 } else { value.round() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn interval(cpu_seconds: Option<f64>, memory: f64, asleep: f64) -> Interval {
        let mut interval = Interval::default();
        interval.values[Track::Cpus as usize] = cpu_seconds;
        interval.values[Track::MemoryBytes as usize] = Some(memory);
        interval.idle_seconds[Cause::Sleep as usize] = asleep;
        interval
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_run_of_any_length_keeps_its_size_its_rate_and_its_peak(
            readings in proptest::collection::vec((prop_oneof![0.01..30.0, 1e3..1e6], 0..1000_u32), 1..300),
        ) {
            let mut recorder = Recorder::default();
            for &(seconds, bytes) in &readings {
                let until = recorder.seconds() + seconds;
                recorder.record(until, &interval(Some(2.0 * seconds), bytes.into(), seconds), ByTrack::default());
                prop_assert!(recorder.steps.capacity() <= MOST_STEPS);
            }
            let timeline = recorder.timeline().unwrap();
            prop_assert!(timeline.step_seconds == 1.0 || timeline.steps() >= MOST_STEPS / 2);
            prop_assert!(timeline.tracks[&Track::Cpus].iter().all(|&cpus| cpus == Some(2.0)));
            prop_assert!(timeline.waiting.iter().all(|&cause| cause == Some(Cause::Sleep)));
            prop_assert_eq!(timeline.highest(Track::MemoryBytes), readings.iter().map(|it| it.1).max().map(|most| most as f32));
        }
    }

    #[test]
    fn each_step_has_what_happened_in_it_and_an_unknown_one_has_nothing() {
        let (mut recorder, mut peaks) = (Recorder::default(), ByTrack::default());
        assert_eq!(recorder.timeline(), None);
        recorder.record(1.0, &interval(None, 5.0, 0.0), peaks);
        recorder.record(3.0, &interval(Some(0.0), 7.0, 2.0), peaks);
        peaks[Track::MemoryBytes as usize] = Some(9.0);
        recorder.record(4.25, &interval(Some(5.0), 1.0, 0.2), peaks);
        let tracks = [
            (Track::Cpus, vec![None, Some(0.0), Some(0.0), Some(4.0)]),
            (Track::MemoryBytes, [5.0, 5.0, 7.0, 9.0].map(Some).into()),
        ];
        let waiting = vec![None, Some(Cause::Sleep), Some(Cause::Sleep), None];
        assert_eq!(recorder.timeline(), Some(Timeline { step_seconds: 1.0, tracks: tracks.into(), waiting }));
    }
}
