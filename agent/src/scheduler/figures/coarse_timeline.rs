//! A job's timeline as it travels in the job's ad: half as many steps, and one character for each value.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::model::{Cause, MOST_STEPS, Timeline, Track};

const RADIX: u32 = 36;
const TOP: f32 = (RADIX - 1) as f32;
const MOST_COARSE_STEPS: usize = MOST_STEPS / 2;

#[derive(Serialize, Deserialize)]
pub struct CoarseTimeline {
    step: f64,
    /// Each track's highest value, and each value as a digit from `0` to `z`, which is the highest. `-` is unknown.
    tracks: BTreeMap<Track, (f32, String)>,
    /// Each cause's letter, or `.`.
    waiting: String,
}

impl CoarseTimeline {
    pub fn of(timeline: &Timeline) -> Self {
        let joined = timeline.steps().div_ceil(MOST_COARSE_STEPS).max(1);
        let encode = |(&track, values): (&Track, &Vec<Option<f32>>)| {
            let join = |part: &[Option<f32>]| {
                let known = || part.iter().flatten().copied();
                let sum = known().reduce(|a, b| if track.is_a_level() { a.max(b) } else { a + b })?;
                Some(if track.is_a_level() { sum } else { sum / known().count() as f32 })
            };
            let values: Vec<_> = values.chunks(joined).map(join).collect();
            let highest = values.iter().flatten().copied().fold(0.0, f32::max);
            let digit = |value: f32| char::from_digit((value / highest * TOP).round() as u32, RADIX);
            (track, (highest, values.iter().map(|value| value.and_then(digit).unwrap_or('-')).collect()))
        };
        let letter = |part: &[Option<Cause>]| part[0].map_or('.', Cause::letter);
        Self {
            step: timeline.step_seconds * joined as f64,
            tracks: timeline.tracks.iter().map(encode).collect(),
            waiting: timeline.waiting.chunks(joined).map(letter).collect(),
        }
    }

    /// A job can forge its own, so the result is made to be sound.
    pub fn timeline(&self) -> Option<Timeline> {
        let cause = |letter| Cause::VARIANTS.iter().copied().find(|cause| cause.letter() == letter);
        let waiting: Vec<_> = self.waiting.chars().take(MOST_STEPS).map(cause).collect();
        let decode = |(&track, (highest, digits)): (&Track, &(f32, String))| {
            let value = |digit: char| Some(digit.to_digit(RADIX)? as f32 / TOP * highest.clamp(0.0, 1e18));
            (track, digits.chars().map(value).chain(std::iter::repeat(None)).take(waiting.len()).collect())
        };
        let tracks = self.tracks.iter().map(decode).collect();
        ((1.0..1e9).contains(&self.step) && !waiting.is_empty()).then_some(Timeline {
            step_seconds: self.step,
            tracks,
            waiting,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_timeline_fits_the_size_in_the_manual_and_keeps_its_length_and_its_peak(
            values in proptest::collection::vec(proptest::option::of(0.0..1e15_f32), 1..=MOST_STEPS),
            doublings in 0..28,
        ) {
            let tracks = Track::VARIANTS.iter().map(|&track| (track, values.clone())).collect();
            let waiting = vec![Some(Cause::Network); values.len()];
            let timeline = Timeline { step_seconds: 2_f64.powi(doublings), tracks, waiting };
            let text = serde_json::to_string(&CoarseTimeline::of(&timeline)).unwrap();
            prop_assert!(text.len() <= 600, "{text}");
            let coarse = serde_json::from_str::<CoarseTimeline>(&text).unwrap().timeline().unwrap();
            let length = |it: &Timeline| it.steps() as f64 * it.step_seconds;
            prop_assert!((0.0..=timeline.step_seconds).contains(&(length(&coarse) - length(&timeline))));
            prop_assert_eq!(coarse.highest(Track::MemoryBytes), timeline.highest(Track::MemoryBytes));
            prop_assert!(coarse.waiting.iter().all(|&cause| cause == Some(Cause::Network)));
        }
    }

    #[test]
    fn the_stored_form_is_read_and_a_forged_one_is_made_sound() {
        let read = |text: &str| serde_json::from_str::<CoarseTimeline>(text).unwrap().timeline();
        let timeline =
            read(r#"{"step":16,"tracks":{"cpus":[3.5,"0z-"],"disk_bytes":[-1,"zzzzz"]},"waiting":"n.uz"}"#).unwrap();
        assert_eq!(timeline.tracks[&Track::Cpus], [Some(0.0), Some(3.5), None, None]);
        assert_eq!(timeline.tracks[&Track::DiskBytes], [Some(0.0); 4]);
        assert_eq!(timeline.waiting, [Some(Cause::Network), None, Some(Cause::Unused), Some(Cause::Suspended)]);
        assert_eq!(read(r#"{"step":-1,"tracks":{},"waiting":"n"}"#), None);
    }
}
