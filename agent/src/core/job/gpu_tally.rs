//! Adds up a job's part of the GPUs' own readings.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The helper reads far more often. A longer gap is time of which nothing is known.
const FRESH_FOR: Duration = Duration::from_secs(10);
/// An average stands for the job's run if it is of this share of it.
const LEAST_MEASURED_SHARE: f64 = 0.8;

/// A job's part in one reading of its GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuPart {
    /// The mean over its GPUs.
    pub utilization: Option<f64>,
    /// The most on any one of them.
    pub memory_bytes: Option<u64>,
    /// Its GPUs' running total, if it has them to itself.
    pub energy_joules: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuTally {
    pub read_at: Option<Duration>,
    measured_seconds: f64,
    /// The seconds in which a GPU of the job's was busy, on average.
    busy_seconds: f64,
    /// Those two, when the timeline last took them.
    recorded: (f64, f64),
    latest: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    energy_joules: f64,
    last_energy_joules: Option<f64>,
    lacks_energy: bool,
}

impl GpuTally {
    pub fn take(&mut self, part: GpuPart, at: Duration) {
        let elapsed = self.read_at.replace(at).map(|then| at.saturating_sub(then)).filter(|&time| time <= FRESH_FOR);
        if let Some((seconds, utilization)) = elapsed.map(|time| time.as_secs_f64()).zip(part.utilization) {
            self.measured_seconds += seconds;
            self.busy_seconds += seconds * utilization;
        }
        self.latest = part.utilization;
        self.peak_memory_bytes = self.peak_memory_bytes.max(part.memory_bytes);
        let before = std::mem::replace(&mut self.last_energy_joules, part.energy_joules);
        // The total starts again when the driver is loaded anew.
        self.lacks_energy |= part.energy_joules.is_none() || part.energy_joules < before;
        self.energy_joules += part.energy_joules.zip(before).map_or(0.0, |(now, before)| now - before);
    }

    fn is_fresh(&self, now: Duration) -> bool {
        self.read_at.is_some_and(|then| now <= then + FRESH_FOR)
    }

    /// `None` unless the utilization is being measured now.
    pub fn busy_seconds(&self, now: Duration) -> Option<f64> {
        self.latest.filter(|_| self.is_fresh(now)).map(|_| self.busy_seconds)
    }

    /// The average of a job that has run for that many seconds.
    pub fn utilization(&self, run_seconds: f64) -> Option<f64> {
        let due = LEAST_MEASURED_SHARE * (run_seconds - FRESH_FOR.as_secs_f64());
        (self.measured_seconds > due.max(0.0)).then(|| self.busy_seconds / self.measured_seconds)
    }

    pub fn energy_joules(&self, now: Duration) -> Option<f64> {
        (self.is_fresh(now) && !self.lacks_energy).then(|| self.energy_joules.round())
    }

    /// The average since the last call.
    pub fn take_recent(&mut self, now: Duration) -> Option<f64> {
        let (seconds, busy) = std::mem::replace(&mut self.recorded, (self.measured_seconds, self.busy_seconds));
        let mean =
            (self.measured_seconds > seconds).then(|| (self.busy_seconds - busy) / (self.measured_seconds - seconds));
        mean.or(self.latest).filter(|_| self.is_fresh(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::at;

    fn part(utilization: f64, joules: Option<f64>) -> GpuPart {
        GpuPart {
            utilization: Some(utilization),
            memory_bytes: Some((100.0 * utilization) as u64),
            energy_joules: joules,
        }
    }

    #[test]
    fn a_silent_helper_is_no_idle_gpu() {
        let mut tally = GpuTally::default();
        for second in (0..=20).step_by(2) {
            tally.take(part(if second <= 10 { 1.0 } else { 0.5 }, Some(500.0 + second as f64)), at(second));
        }
        let known = |second| {
            (tally.busy_seconds(at(second)), tally.utilization(second as f64), tally.energy_joules(at(second)))
        };
        assert_eq!(
            [30, 31, 35].map(known),
            [(Some(15.0), Some(0.75), Some(20.0)), (None, Some(0.75), None), (None, None, None)]
        );
        assert_eq!([20, 21, 31].map(|second| tally.take_recent(at(second))), [Some(0.75), Some(0.5), None]);
        tally.take(part(0.0, Some(600.0)), at(60));
        assert_eq!(
            (tally.measured_seconds, tally.energy_joules(at(60)), tally.peak_memory_bytes),
            (20.0, Some(100.0), Some(100))
        );
    }

    #[test]
    fn energy_stays_unknown_once_a_gpu_was_shared_or_its_total_has_started_again() {
        for joules in [None, Some(1.0)] {
            let mut tally = GpuTally::default();
            [Some(50.0), joules, Some(70.0)]
                .into_iter()
                .zip(1..)
                .for_each(|(joules, second)| tally.take(part(0.5, joules), at(second)));
            assert_eq!(tally.energy_joules(at(3)), None);
        }
    }
}
