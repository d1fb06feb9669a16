//! What holds a job's start until its limits are in force, whether the keeper does that or `condor wrap`.

use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Error, Result, anyhow};
use tokio::time::{sleep, timeout};

use super::ad::Ad;
use crate::{
    control::{self, Refusal, Request},
    model::{Answer, Hints},
};

const RETRY_AFTER: Duration = Duration::from_millis(100);
/// What a start needs of the slot's ad and the job's.
const ATTRIBUTES: [&str; 7] = [
    "AssignedGPUs",
    "BackfillSlot",
    "Cpus",
    "SlotguardFailClosed",
    "SlotguardPlacement",
    "SlotguardSiteWrapper",
    "SlotguardWrapperWait",
];

/// Reads an ad file of the starter's. The job could forge it, and would gain nothing: the agent sets the limits regardless.
pub fn ad_in(path: impl AsRef<Path>) -> Ad {
    Ad::in_file(path.as_ref(), |name| ATTRIBUTES.iter().any(|wanted| wanted.eq_ignore_ascii_case(name)))
}

pub fn hints(slot: &Ad, job: &Ad) -> Hints {
    Hints {
        cpus: slot.number("Cpus").and_then(|cpus| cpus.try_into().ok()),
        has_preferences: slot.text("AssignedGPUs").is_some_and(|gpus| !gpus.is_empty())
            || job.get("SlotguardPlacement").is_some()
            || slot.is("BackfillSlot"),
    }
}

/// Returns once the job's limits are in force, or after `wait`. An agent that is restarting or busy is asked again.
pub async fn await_limits(request: impl Future<Output = Result<Request>>, wait: Duration) -> Result<()> {
    let ask = async {
        let request = request.await?;
        loop {
            match control::call::<Answer>(&request).await {
                Err(error) if !error.is::<Refusal>() => sleep(RETRY_AFTER).await,
                outcome => return outcome.map(drop),
            }
        }
    };
    timeout(wait, ask).await.unwrap_or_else(|_| Err(anyhow!("the agent gave no answer in {wait:?}")))
}

/// When the job's process ends, the starter takes this file in its scratch directory for a failure to start. It then
/// sends the job back to the queue, with the file's text in its log.
pub fn report_failure(file: &Path, error: &Error) -> Result<()> {
    let mut report = File::create_new(file)?;
    writeln!(report, "slotguard cannot guard the job, and this node fails closed: {error:#}")?;
    report.set_permissions(Permissions::from_mode(0o644))?;
    // The starter looks for the file as the condor user, whom scratch keeps out. Scratch is deleted next.
    Ok(fs::set_permissions(file.with_file_name(""), Permissions::from_mode(0o711))?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn other_attributes_never_hide_or_imitate_one(other in "[A-Za-z_]{5,9}", text in "[A-Za-z =\"0-9]*") {
            let slot = Ad::of_lines(&format!("CPUs = 2\n{other} = \"{text} Cpus = 9\"\nAssignedGPUs = \"\"\n"), |_| true);
            prop_assert_eq!(hints(&slot, &Ad::default()), Hints { cpus: Some(2), has_preferences: false });
        }
    }
}
