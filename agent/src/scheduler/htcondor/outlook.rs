//! What `explain` says of a job that HTCondor is ending, or should be.

use crate::model::JobView;

pub fn outlook(job: &JobView) -> Option<&'static str> {
    Some(match job.eviction {
        Some(_) if job.eviction_at_once => "It is frozen. Waiting for the startd to end it.",
        Some(_) if job.eviction_retired => {
            "Its retirement is over (eviction.max_retirement). Waiting for the soft kill."
        }
        Some(_) if job.retiring => "Waiting for its retirement time (MaxJobRetirementTime) and soft kill to pass.",
        Some(_) => "Waiting for the startd to begin its retirement.",
        None if job.retiring => "HTCondor is retiring it, and not at slotguard's request.",
        None => return None,
    })
}
