//! What one job has lately done on one watched mount.

use std::time::Duration;

/// Rates are measured over at least this long: three ticks, less their jitter.
const WINDOW: Duration = Duration::from_millis(2900);
/// A job that waits for this share of its time is held up by the mount.
const WAITING: f64 = 0.5;

#[derive(Clone, Copy, Default)]
pub struct MountLoad {
    /// The totals at the start of the present window.
    pub read_at: Duration,
    pub operations: u64,
    pub wait_seconds: f64,
    /// Operations a second in the last window.
    pub rate: f64,
    /// The share of the last window that the job spent waiting.
    pub waiting: f64,
    pub is_storm: bool,
}

impl MountLoad {
    pub fn is_waiting(&self) -> bool {
        self.waiting >= WAITING
    }

    pub fn is_in_use(&self) -> bool {
        self.rate > 0.0 || self.waiting > 0.0
    }

    /// Ends the window if it is long enough. `storm_rate` is the job's threshold for `io_storm`.
    pub fn advance(&mut self, latest: Self, storm_rate: f64) {
        if latest.read_at >= self.read_at + WINDOW {
            let seconds = (latest.read_at - self.read_at).as_secs_f64();
            let rate = latest.operations.saturating_sub(self.operations) as f64 / seconds;
            let waiting = (latest.wait_seconds - self.wait_seconds) / seconds;
            *self = Self { rate, waiting, is_storm: rate >= storm_rate, ..latest };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_is_the_rates_of_the_last_whole_window() {
        let totals = |second, operations, wait_seconds| MountLoad {
            read_at: Duration::from_secs(second),
            operations,
            wait_seconds,
            ..MountLoad::default()
        };
        let mut load = totals(10, 100, 1.0);
        load.advance(totals(12, 900, 2.0), 500.0);
        assert!(!load.is_in_use());
        load.advance(totals(14, 2100, 3.0), 500.0);
        assert_eq!((load.rate, load.waiting, load.is_storm, load.is_waiting()), (500.0, 0.5, true, true));
    }

    #[test]
    fn a_mount_is_in_use_while_the_job_works_or_waits_on_it() {
        let is_in_use = |(rate, waiting)| MountLoad { rate, waiting, ..MountLoad::default() }.is_in_use();
        assert_eq!([(0.0, 0.0), (1.0, 0.0), (0.0, 0.1)].map(is_in_use), [false, true, true]);
    }
}
