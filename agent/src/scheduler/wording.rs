//! Has a job's scheduler put its advice into words.

use super::htcondor;
use crate::{
    advice,
    model::{Change, JobView},
};

/// Fills in the job's `advice`. A job with no submit file of its own is advised in HTCondor's words.
pub fn with_advice(job: JobView) -> JobView {
    JobView { advice: advice::of(&job).iter().map(htcondor::wording::in_words).collect(), ..job }
}

pub fn submit_line(change: Change) -> String {
    htcondor::wording::submit_line(change)
}
