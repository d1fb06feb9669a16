//! The advice on each of one job's requests.

use super::{
    needs::{Basis, Need, Resource, peak_memory, possible_memory, proven_memory, ran_out_of},
    recommendation::{Finding, Recommendation, VITAL},
};
use crate::model::{JobView, Topic};

/// Less than this beside a peak, or than a quarter of it, is not worth a mention.
const NOTABLE_BYTES: u64 = 32 << 20;

/// The need for a resource, if the job lacked it or could do with far less.
fn worth_changing(resource: Resource, job: &JobView) -> Option<Need> {
    resource.need(job).filter(|need| match need.basis {
        Basis::Lack => true,
        Basis::WholeRun => {
            job.runnable_seconds() >= Some(resource.shortest_seconds())
                && resource.is_worth_lowering(need.asked, need.enough)
        }
        Basis::PartOfARun => false,
    })
}

fn advise(resource: Resource, need: Need, finding: Finding) -> Recommendation {
    let worth = if need.basis == Basis::Lack { VITAL } else { resource.in_cores(need.asked - need.enough) };
    finding.calls_for(resource.request(need.enough), worth)
}

/// The most memory that the job may have used, where that is notably more than it is known to have.
pub fn doubt_about_memory(job: &JobView) -> Option<u64> {
    let peak = peak_memory(job)?;
    possible_memory(job).filter(|&possible| possible - peak > NOTABLE_BYTES.max(peak / 4))
}

pub fn memory(job: &JobView) -> Option<Recommendation> {
    let (need, memory) = (worth_changing(Resource::Memory, job)?, &job.sample.memory);
    let asked = need.asked;
    let finding = match (need.basis, memory.needed_bytes) {
        (_, Some(needed)) => Finding::Thrashed { needed },
        (Basis::Lack, _) if ran_out_of(job) == Some(Topic::Memory) => Finding::RanOutOfMemory {
            asked: memory.limit_bytes.unwrap_or(asked),
            victim: memory.oom_victim.as_ref().map(|victim| victim.name.clone()),
        },
        (Basis::Lack, _) => Finding::TooLittleMemory { asked, peak: proven_memory(job)? },
        _ => {
            let peak = peak_memory(job)?;
            let reused_files = memory.peak_reused_cache_bytes.filter(|&bytes| bytes > NOTABLE_BYTES.max(peak / 4));
            Finding::TooMuchMemory { asked, peak, possible: doubt_about_memory(job), reused_files }
        }
    };
    Some(advise(Resource::Memory, need, finding))
}

pub fn disk(job: &JobView) -> Option<Recommendation> {
    let need = worth_changing(Resource::Disk, job)?;
    let (asked, peak) = (need.asked, job.sample.disk.peak_bytes);
    let finding = match need.basis {
        Basis::Lack if ran_out_of(job) == Some(Topic::Disk) => Finding::RanOutOfDisk { asked },
        Basis::Lack => Finding::TooLittleDisk { asked, peak: peak? },
        _ => Finding::TooMuchDisk { asked, peak: peak? },
    };
    Some(advise(Resource::Disk, need, finding))
}

pub fn cpus(job: &JobView) -> Option<Recommendation> {
    let (asked, used) = (job.request.cpus?, job.average_cpus()?);
    let has_too_many_threads = job.verdicts.iter().any(|verdict| verdict.rule.name() == "cpu_overuse");
    match worth_changing(Resource::Cpus, job) {
        Some(need) if need.basis == Basis::Lack => Some(Recommendation {
            worth: used - f64::from(asked),
            ..advise(Resource::Cpus, need, Finding::TooFewCpus { asked, used })
        }),
        _ if has_too_many_threads => Some(Recommendation {
            finding: Finding::TooManyThreads { cpus: asked },
            change: None,
            worth: f64::from(asked) / 4.0,
        }),
        need => Some(advise(Resource::Cpus, need?, Finding::TooManyCpus { asked, used })),
    }
}

pub fn gpus(job: &JobView) -> Option<Recommendation> {
    let (need, gpu) = (worth_changing(Resource::Gpus, job)?, job.sample.gpu?);
    Some(advise(Resource::Gpus, need, Finding::IdleGpus { count: gpu.count, utilization: gpu.utilization? }))
}
