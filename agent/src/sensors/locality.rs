//! How much of a job's recent CPU time was spent where its memory is.

use std::time::Duration;

const HALF_LIFE: Duration = Duration::from_secs(3);

/// CPU samples by node, with older ones fading.
#[derive(Debug, Default)]
pub struct RecentCpu {
    counts: Vec<u32>,
    weights: Vec<f64>,
    /// Samples since the job began, which outlast the kernel's wrapping counts.
    pub totals: Vec<u64>,
}

impl RecentCpu {
    /// An idle job keeps the shares that it last had.
    pub fn update(&mut self, counts: &[u32], elapsed: Duration) {
        self.counts.resize(counts.len(), 0);
        self.weights.resize(counts.len(), 0.0);
        self.totals.resize(counts.len(), 0);
        if self.counts == counts {
            return;
        }
        let fade = 0.5_f64.powf(elapsed.div_duration_f64(HALF_LIFE));
        for (node, &count) in counts.iter().enumerate() {
            let new = count.wrapping_sub(self.counts[node]);
            self.counts[node] = count;
            self.totals[node] += u64::from(new);
            self.weights[node] = self.weights[node] * fade + f64::from(new);
        }
    }

    pub fn locality(&self, resident_by_node: &[u64]) -> Option<f64> {
        let cpu: f64 = self.weights.iter().sum();
        let memory = resident_by_node.iter().sum::<u64>() as f64;
        let shares = self.weights.iter().zip(resident_by_node);
        let overlap: f64 = shares.map(|(weight, &bytes)| (weight / cpu).min(bytes as f64 / memory)).sum();
        (cpu > 0.0 && memory > 0.0).then(|| (overlap * 1000.0).round() / 1000.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn after(readings: &[[u32; 2]]) -> RecentCpu {
        let mut recent = RecentCpu::default();
        readings.iter().for_each(|counts| recent.update(counts, Duration::from_secs(1)));
        recent
    }

    #[test]
    fn is_the_overlap_of_the_two_shares() {
        assert_eq!(after(&[[10, 0]]).locality(&[5, 0]), Some(1.0));
        assert_eq!(after(&[[10, 0]]).locality(&[0, 5]), Some(0.0));
        assert_eq!(after(&[[10, 10]]).locality(&[3, 1]), Some(0.75));
        assert_eq!(after(&[[0, 0]]).locality(&[3, 1]), None);
        assert_eq!(after(&[[10, 0]]).locality(&[0, 0]), None);
    }

    #[test]
    fn forgets_where_a_job_used_to_run() {
        let readings: Vec<_> =
            (1..=60_u32).map(|second| [19 * second.min(45), 19 * second.saturating_sub(45)]).collect();
        assert!(after(&readings).locality(&[0, 1]).unwrap() > 0.95);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn stays_a_ratio(readings in prop::collection::vec(any::<[u32; 2]>(), 1..5), memory in any::<[u32; 2]>()) {
            let locality = after(&readings).locality(&memory.map(u64::from)).unwrap();
            prop_assert!((0.0..=1.0).contains(&locality));
        }
    }
}
