//! The job wrapper: waits until the job's limits are in force, then becomes the job.

use std::{
    env,
    ffi::OsString,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow};
use tokio::time::{sleep, timeout};

use crate::{
    control::{self, Refusal, Request},
    model::{Answer, Hints},
};

/// The starter sets it only when it runs a wrapper, and takes what is written there as a failure to start.
pub const ERROR_FILE: &str = "_CONDOR_WRAPPER_ERROR_FILE";
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// An ad file of the starter's. The job could forge it, and would gain nothing: the agent sets the limits regardless.
struct AdFile(String);

impl AdFile {
    fn named_by(variable: &str) -> Self {
        Self(
            env::var_os(variable)
                .and_then(|path| fs::read(path).ok())
                .map(|bytes| String::from_utf8_lossy(&bytes).into())
                .unwrap_or_default(),
        )
    }

    fn get(&self, name: &str) -> Option<&str> {
        let mut pairs = self.0.lines().filter_map(|line| line.split_once(" = "));
        let value = pairs.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.trim().trim_matches('"');
        Some(value).filter(|value| !value.is_empty() && *value != "undefined")
    }
}

/// Gives the command to run, behind the site's own wrapper if there is one. An error means that the job must not start.
pub async fn prepare(command: Vec<OsString>) -> Result<Vec<OsString>> {
    let (slot, job) = (AdFile::named_by("_CONDOR_MACHINE_AD"), AdFile::named_by("_CONDOR_JOB_AD"));
    let hints = Hints {
        cpus: slot.get("Cpus").and_then(|cpus| cpus.parse().ok()),
        has_preferences: slot.get("AssignedGPUs").or(job.get("SlotguardPlacement")).is_some()
            || slot.get("BackfillSlot") == Some("true"),
    };
    let wait =
        Duration::from_secs(slot.get("SlotguardWrapperWait").and_then(|seconds| seconds.parse().ok()).unwrap_or(5));
    let attempt = async || {
        timeout(wait, limits(hints)).await.unwrap_or_else(|_| Err(anyhow!("the agent gave no answer in {wait:?}")))
    };
    while let Err(error) = attempt().await
        && slot.get("SlotguardFailClosed") == Some("true")
    {
        // An exit that the starter cannot tell from the job's would take the job out of the queue.
        if tell_starter(&error).is_ok() {
            return Err(error);
        }
        sleep(wait).await;
    }
    Ok(slot.get("SlotguardSiteWrapper").map(OsString::from).into_iter().chain(command).collect())
}

fn tell_starter(error: &Error) -> Result<()> {
    let file = PathBuf::from(env::var_os(ERROR_FILE).context("no starter runs this")?);
    fs::write(&file, format!("slotguard cannot guard the job, and this node fails closed: {error:#}\n"))?;
    fs::set_permissions(&file, Permissions::from_mode(0o644))?;
    // The starter looks for the file as the condor user, whom scratch keeps out. Scratch is deleted next.
    Ok(fs::set_permissions(file.with_file_name(""), Permissions::from_mode(0o711))?)
}

/// An agent that is restarting or busy is asked again.
async fn limits(hints: Hints) -> Result<()> {
    loop {
        match control::call::<Answer>(&Request::Wrap { hints }).await {
            Err(error) if !error.is::<Refusal>() => sleep(RETRY_AFTER).await,
            outcome => return outcome.map(drop),
        }
    }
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
