//! What the scheduler's GPU monitor has reported on a job. A dead monitor leaves the same totals as an idle GPU.

use std::time::Duration;

use crate::model::GpuUse;

/// The time of several of the monitor's reports.
const HEARD_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub struct GpuMonitor {
    pub latest: Option<GpuUse>,
    pub listed_at: Option<Duration>,
    average: Option<f64>,
    heard_at: Option<Duration>,
}

impl GpuMonitor {
    /// The scheduler drops the monitor's figures as the job ends, so the last known utilization is kept.
    pub fn take(&mut self, gpu: GpuUse, at: Duration) {
        self.take_average(gpu.utilization, at);
        let utilization = gpu.utilization.or(self.latest.and_then(|last| last.utilization));
        let busy_seconds = gpu.busy_seconds.filter(|_| self.is_alive(at));
        self.latest = Some(GpuUse { utilization, busy_seconds, ..gpu });
        self.listed_at = Some(at);
    }

    /// Takes the job's average use from a listing. Each report of an idle GPU lowers the average, unless it is zero already.
    fn take_average(&mut self, average: Option<f64>, at: Duration) {
        if average.is_some() && (average != self.average || average == Some(0.0)) {
            self.heard_at = Some(at);
        }
        self.average = average;
    }

    fn is_alive(&self, at: Duration) -> bool {
        self.heard_at.is_some_and(|then| at < then + HEARD_WITHIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_average_that_stands_still_above_zero_is_that_of_a_dead_monitor() {
        let is_alive_after = |averages: [Option<f64>; 2]| {
            let mut monitor = GpuMonitor::default();
            monitor.take_average(averages[0], Duration::ZERO);
            monitor.take_average(averages[1], HEARD_WITHIN);
            monitor.is_alive(HEARD_WITHIN)
        };
        assert_eq!([[Some(0.9), Some(0.8)], [Some(0.0), Some(0.0)]].map(is_alive_after), [true; 2]);
        assert_eq!([[Some(0.9), Some(0.9)], [None, None], [Some(0.0), None]].map(is_alive_after), [false; 3]);
    }
}
