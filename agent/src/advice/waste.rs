//! What one job held, and left unused. Time in which it could not run is neither.

use super::{
    needs::possible_memory,
    recommendation::{CORES_PER_GPU, GIBIBYTE, GIBIBYTES_OF_MEMORY_PER_CORE},
};
use crate::model::JobView;

/// Of one resource. Memory is in gibibytes.
#[derive(Clone, Copy, Default)]
pub struct Hours {
    pub held: Option<f64>,
    pub wasted: Option<f64>,
}

/// Of the job's CPUs, its memory and its GPUs. The use of its earlier runs is unknown, so they add no waste.
pub fn hours(job: &JobView) -> [Hours; 3] {
    let (seconds, ad) = (job.runnable_seconds().unwrap_or(0.0), job.from_ad.as_deref());
    let all_seconds = seconds + ad.filter(|ad| !ad.is_of_one_run).map_or(0.0, |ad| ad.earlier_seconds);
    if all_seconds <= 0.0 {
        return [Hours::default(); 3];
    }
    let hosts = f64::from(ad.and_then(|ad| ad.hosts).unwrap_or(1));
    let count = |asked: Option<f64>, used: Option<f64>, seconds: f64| Hours {
        held: asked.map(|asked| hosts * asked * all_seconds / 3600.0),
        wasted: asked.zip(used).map(|(asked, used)| hosts * (asked - used).max(0.0) * seconds / 3600.0),
    };
    let [memory, peak] = [job.request.memory_bytes, possible_memory(job)].map(|bytes| Some(bytes? as f64 / GIBIBYTE));
    let gpus = job.sample.gpu.map(|gpu| f64::from(gpu.count));
    [
        count(job.request.cpus.map(f64::from), job.average_cpus(), job.cpu_measured_seconds().unwrap_or(0.0)),
        count(memory, peak, seconds),
        count(gpus, job.sample.gpu.and_then(|gpu| Some(gpu.utilization? * gpus?)), seconds),
    ]
}

/// Hours of CPUs, of gibibytes and of GPUs as one figure, in core-hours.
pub fn in_cores([cores, memory, gpus]: [f64; 3]) -> f64 {
    cores + memory / GIBIBYTES_OF_MEMORY_PER_CORE + gpus * CORES_PER_GPU
}
