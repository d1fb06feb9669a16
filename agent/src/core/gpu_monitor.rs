//! Whether the scheduler's GPU monitor still reports on a job. A dead one leaves the same totals as an idle GPU.

use std::time::Duration;

/// Several of the monitor's reports.
const HEARD_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub struct GpuMonitor {
    average: Option<f64>,
    heard_at: Option<Duration>,
}

impl GpuMonitor {
    /// Takes the job's average use from an answer. Each report of an idle GPU lowers that, unless it is zero already.
    pub fn is_alive(&mut self, average: Option<f64>, at: Duration) -> bool {
        let last = std::mem::replace(&mut self.average, average);
        if average.is_some() && (average != last || average == Some(0.0)) {
            self.heard_at = Some(at);
        }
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
            monitor.is_alive(averages[0], Duration::ZERO);
            monitor.is_alive(averages[1], HEARD_WITHIN)
        };
        assert_eq!([[Some(0.9), Some(0.8)], [Some(0.0), Some(0.0)]].map(is_alive_after), [true; 2]);
        assert_eq!([[Some(0.9), Some(0.9)], [None, None], [Some(0.0), None]].map(is_alive_after), [false; 3]);
    }
}
