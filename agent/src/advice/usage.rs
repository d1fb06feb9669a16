//! Sums jobs up as they stream by, in bounded memory.

use std::collections::BTreeMap;

use super::{
    recommendation::{CORES_PER_GPU, GIBIBYTE, GIBIBYTES_OF_MEMORY_PER_CORE, Recommendation},
    requests::peak_memory,
};
use crate::model::{Grouping, JobView, Sign, UsageRow};

/// The jobs of any further key share one row.
const MOST_ROWS: usize = 20_000;
const LONGEST_KEY: usize = 256;
const OTHERS: &str = "(others)";

pub struct Tally {
    by: Grouping,
    rows: BTreeMap<Option<String>, UsageRow>,
}

impl Tally {
    pub fn new(by: Grouping) -> Self {
        Self { by, rows: BTreeMap::new() }
    }

    pub fn add(&mut self, job: &JobView, advice: &[Recommendation]) {
        let key = match self.by {
            Grouping::Owner => &job.identity.owner,
            Grouping::Group => &job.identity.group,
            Grouping::Program => &job.program,
        };
        let mut key = key.as_ref().map(|key| key.chars().take(LONGEST_KEY).collect());
        if self.rows.len() >= MOST_ROWS && !self.rows.contains_key(&key) {
            key = Some(OTHERS.into());
        }
        let (row, sample) = (self.rows.entry(key).or_default(), &job.sample);
        row.jobs += 1;
        row.measured_jobs += u64::from(sample.memory.peak_used_bytes.is_some());
        advice.iter().for_each(|piece| *row.advice.entry(piece.finding.topic()).or_default() += 1);
        Sign::Plus.merge(&mut row.oom_kills, sample.memory.oom_kills);
        for volume in sample.io.volumes.iter().flatten() {
            Sign::Plus.merge(&mut row.mount_operations, volume.operations);
            Sign::Plus.merge(&mut row.mount_wait_hours, volume.wait_seconds.map(|seconds| seconds / 3600.0));
        }

        let Some(seconds) = job.run_seconds.filter(|&seconds| seconds > 0.0) else { return };
        let count = |held: &mut _, wasted: &mut _, asked: Option<f64>, used: Option<f64>| {
            Sign::Plus.merge(held, asked.map(|asked| asked * seconds / 3600.0));
            Sign::Plus.merge(wasted, asked.zip(used).map(|(asked, used)| (asked - used).max(0.0) * seconds / 3600.0));
        };
        let gibibytes = |bytes: Option<u64>| bytes.map(|bytes| bytes as f64 / GIBIBYTE);
        let (cpus, busy_cpus) = (job.request.cpus.map(f64::from), sample.cpu_seconds.map(|cpu| cpu / seconds));
        count(&mut row.core_hours, &mut row.wasted_core_hours, cpus, busy_cpus);
        let [memory, peak] = [job.request.memory_bytes, peak_memory(job)].map(gibibytes);
        count(&mut row.memory_gib_hours, &mut row.wasted_memory_gib_hours, memory, peak);
        let gpus = sample.gpu.map(|gpu| f64::from(gpu.count));
        let busy_gpus = sample.gpu.and_then(|gpu| Some(gpu.utilization? * gpus?));
        count(&mut row.gpu_hours, &mut row.wasted_gpu_hours, gpus, busy_gpus);
    }

    pub fn rows(self) -> Vec<UsageRow> {
        self.rows.into_iter().map(|(key, row)| UsageRow { key, ..row }).collect()
    }
}

/// A row's three kinds of waste as one figure, in core-hours.
pub fn wasted_cores(row: &UsageRow) -> f64 {
    let [cores, memory, gpus] =
        [row.wasted_core_hours, row.wasted_memory_gib_hours, row.wasted_gpu_hours].map(Option::unwrap_or_default);
    cores + memory / GIBIBYTES_OF_MEMORY_PER_CORE + gpus * CORES_PER_GPU
}
