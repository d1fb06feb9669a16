//! What the node as a whole concludes from its jobs' verdicts. Times are seconds since boot.

use serde::{Deserialize, Serialize};

use crate::config;

const HOUR: u64 = 3600;

/// Stops evictions for lack of progress when there are so many that the cause is probably not the jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Breaker {
    evictions: Vec<u64>,
    /// The breaker stays open while it spares further jobs, since their cause has not gone.
    open_until: u64,
}

impl Breaker {
    /// Counts one more eviction, or returns false and spares the job. A job that `was_spared` before asks at each review,
    /// and does not keep the breaker open.
    pub fn admit(&mut self, config: &config::Breaker, was_spared: bool, now: u64) -> bool {
        self.evictions.retain(|&at| at + HOUR > now);
        if self.is_open(now) || self.evictions.len() >= config.evictions_per_hour {
            if !was_spared {
                self.open_until = (now + HOUR).next_multiple_of(60);
            }
            return false;
        }
        self.evictions.push(now);
        true
    }

    pub fn is_open(&self, now: u64) -> bool {
        now < self.open_until
    }
}

/// The jobs that have hung since one last ran to its end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hangs {
    jobs: usize,
    latest: u64,
}

impl Hangs {
    pub fn note_hang(&mut self, now: u64) {
        *self = Self { jobs: self.jobs + 1, latest: now };
    }

    /// Notes a job that has ended with no verdict.
    pub fn note_completion(&mut self) {
        self.jobs = 0;
    }

    /// Whether the hangs close the node. After `reopen_after` the node tries again, and one more hang closes it.
    pub fn close_the_node(&self, closing: &config::Closing, now: u64) -> bool {
        closing.hung_jobs > 0 && self.jobs >= closing.hung_jobs && now < self.latest + closing.reopen_after.as_secs()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_breaker_stays_open_until_an_hour_after_the_last_job_it_spared() {
        let (mut breaker, config) = (Breaker::default(), config::Breaker { evictions_per_hour: 2 });
        let admitted = [0, 60, 3600, 3620, 7000, 10_000, 13_620].map(|now| breaker.admit(&config, false, now));
        assert_eq!(admitted, [true, true, true, false, false, false, true]);
    }

    #[test]
    fn a_spared_job_that_stays_hung_keeps_no_breaker_open() {
        for (evictions_per_hour, evicted_at) in [(0, None), (1, Some(3660))] {
            let (mut breaker, config) = (Breaker::default(), config::Breaker { evictions_per_hour });
            breaker.admit(&config, false, 0);
            assert!(!breaker.admit(&config, false, 60));
            assert_eq!((61..9000).find(|&now| breaker.admit(&config, true, now)), evicted_at);
            assert_eq!([3659, 3660].map(|now| breaker.is_open(now)), [true, false]);
        }
    }

    #[test]
    fn only_hangs_in_a_row_close_the_node() {
        let (mut hangs, closing) = (Hangs::default(), config::Closing { hung_jobs: 2, ..config::Closing::default() });
        hangs.note_hang(1);
        hangs.note_completion();
        hangs.note_hang(2);
        assert!(!hangs.close_the_node(&closing, 3));
        hangs.note_hang(4);
        assert_eq!([5, 3604].map(|now| hangs.close_the_node(&closing, now)), [true, false]);
        assert!(!hangs.close_the_node(&config::Closing::default(), 5));
    }
}
