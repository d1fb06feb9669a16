//! How a cgroup's time went between its readings: how many CPUs it used at once, and for how long it was frozen.

use std::time::Duration;

use crate::model::Sample;

/// Over a shorter time, the kernel's figure of CPU time is too coarse for a rate.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Pace {
    /// The last reading that began an interval: its time, its CPU time, and whether the cgroup was frozen.
    last: Option<(Duration, f64, bool)>,
}

impl Pace {
    pub fn take(&mut self, sample: &mut Sample, now: Duration) {
        let (Some(cpu_seconds), details) = (sample.cpu_seconds, &mut sample.details) else { return };
        if self.last.is_some_and(|(then, ..)| now < then + SHORTEST_INTERVAL) {
            return;
        }
        let Some((then, cpu_then, was_frozen)) = self.last.replace((now, cpu_seconds, details.is_frozen)) else {
            return;
        };
        let (seconds, used) = ((now - then).as_secs_f64(), cpu_seconds - cpu_then);
        *details.timed_cpu_seconds.get_or_insert(0.0) += used;
        *details.weighted_cpu_seconds.get_or_insert(0.0) += used * used / seconds;
        *details.frozen_seconds.get_or_insert(0.0) += if was_frozen || details.is_frozen { seconds } else { 0.0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_weighs_as_many_cpus_as_it_used_and_a_frozen_reading_counts_on_both_sides() {
        let (mut pace, mut sample) = (Pace::default(), Sample::default());
        for (second, cpu_seconds, is_frozen) in
            [(10, 50.0, false), (12, 66.0, false), (12, 66.0, false), (13, 66.0, true), (20, 66.0, false)]
        {
            sample.cpu_seconds = Some(cpu_seconds);
            sample.details.is_frozen = is_frozen;
            pace.take(&mut sample, Duration::from_secs(second));
        }
        let details = sample.details;
        assert_eq!(
            [details.timed_cpu_seconds, details.weighted_cpu_seconds, details.frozen_seconds],
            [16.0, 128.0, 8.0].map(Some)
        );
    }
}
