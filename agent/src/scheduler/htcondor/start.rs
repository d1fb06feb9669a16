//! What holds a job's start until its limits are in force, whether the keeper does that or `condor wrap`.

use std::{
    fs::{self, File, Permissions},
    io::{Read, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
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
const LARGEST_AD_BYTES: u64 = 1 << 20;

/// An ad file of the starter's. The job could forge it, and would gain nothing: the agent sets the limits regardless.
#[derive(Default)]
pub struct AdFile(String);

impl AdFile {
    /// Empty if it cannot be read. The job may have left a link or a FIFO in its place.
    pub fn at(path: impl AsRef<Path>) -> Self {
        let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
        let mut bytes = Vec::new();
        let outcome = file.and_then(|file| file.take(LARGEST_AD_BYTES).read_to_end(&mut bytes));
        outcome.map(|_| Self(String::from_utf8_lossy(&bytes).into())).unwrap_or_default()
    }

    #[cfg(test)]
    pub fn with(text: String) -> Self {
        Self(text)
    }

    pub fn ad(&self) -> Ad {
        let mut ad = Ad::default();
        self.0.lines().for_each(|line| _ = ad.take_line(line, |_| true));
        ad
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        let mut pairs = self.0.lines().filter_map(|line| line.split_once(" = "));
        let value = pairs.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.trim().trim_matches('"');
        Some(value).filter(|value| !value.is_empty() && *value != "undefined")
    }
}

pub fn hints(slot: &AdFile, job: &AdFile) -> Hints {
    Hints {
        cpus: slot.get("Cpus").and_then(|cpus| cpus.parse().ok()),
        has_preferences: slot.get("AssignedGPUs").or(job.get("SlotguardPlacement")).is_some()
            || slot.get("BackfillSlot") == Some("true"),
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
            let ad = AdFile(format!("{other} = \"{text} Cpus = 9\"\nCPUs = 2\nNone = \"\"\n"));
            prop_assert_eq!((ad.get("Cpus"), ad.get("None")), (Some("2"), None));
        }
    }
}
