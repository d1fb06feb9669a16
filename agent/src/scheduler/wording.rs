//! Has a job's scheduler put its advice into words. A job with no submit file of its own is advised in HTCondor's.

use super::{htcondor, slurm};
use crate::{
    advice,
    model::{Change, JobView, Request, Source},
};

/// What a scheduler's users call things.
pub struct Vocabulary {
    pub scheduler: &'static str,
    /// What the scheduler keeps of a job.
    pub record: &'static str,
    pub submit_file: &'static str,
    pub memory_request: &'static str,
    /// The jobs that were submitted together, at the start of a sentence.
    pub cluster: &'static str,
    /// The same, where they are known to be several that share an id.
    pub cluster_of_several: &'static str,
}

impl Vocabulary {
    pub fn of(source: Source) -> Self {
        match source {
            Source::Slurm => Self {
                scheduler: "Slurm",
                record: "accounting record",
                submit_file: "batch script",
                memory_request: "--mem",
                cluster: "Submission",
                cluster_of_several: "Array",
            },
            _ => Self {
                scheduler: "HTCondor",
                record: "ad",
                submit_file: "submit file",
                memory_request: "request_memory",
                cluster: "Cluster",
                cluster_of_several: "Cluster",
            },
        }
    }
}

/// Fills in the job's `advice`.
pub fn with_advice(job: JobView) -> JobView {
    let pieces = advice::of(&job);
    let advice = match job.identity.source {
        Source::Slurm => slurm::wording::in_words(&pieces, &job.request),
        _ => pieces.iter().map(htcondor::wording::in_words).collect(),
    };
    JobView { advice, ..job }
}

/// The lines that make all these changes to a job that asked for `request`.
pub fn submit_lines(source: Source, request: &Request, changes: &[Change]) -> Vec<String> {
    match source {
        Source::Slurm => slurm::wording::directives(changes, request),
        _ => changes.iter().copied().map(htcondor::wording::submit_line).collect(),
    }
}
