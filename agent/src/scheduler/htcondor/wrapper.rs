//! `condor wrap`, for a site's own wrapper: waits until the job's limits are in force, then becomes the job.

use std::{env, ffi::OsString, time::Duration};

use anyhow::Result;
use tokio::time::sleep;

use super::start;
use crate::control::Request;

/// The starter sets it only when it runs a wrapper.
pub const ERROR_FILE: &str = "_CONDOR_WRAPPER_ERROR_FILE";

/// Gives the command to run, behind the site's own wrapper if there is one. An error means that the job must not start.
pub async fn prepare(command: Vec<OsString>) -> Result<Vec<OsString>> {
    let [slot, job] = ["_CONDOR_MACHINE_AD", "_CONDOR_JOB_AD"]
        .map(|variable| env::var_os(variable).map(start::ad_in).unwrap_or_default());
    let hints = start::hints(&slot, &job);
    let wait = Duration::from_secs(slot.number("SlotguardWrapperWait").unwrap_or(5));
    while let Err(error) = start::await_limits(async { Ok(Request::Wrap { hints, cgroup: None }) }, wait).await
        && slot.is("SlotguardFailClosed")
    {
        // An exit that the starter cannot tell from the job's would take the job out of the queue.
        if env::var_os(ERROR_FILE).is_some_and(|file| start::report_failure(file.as_ref(), &error).is_ok()) {
            return Err(error);
        }
        sleep(wait).await;
    }
    let site_wrapper = slot.text("SlotguardSiteWrapper").filter(|path| !path.is_empty());
    Ok(site_wrapper.map(OsString::from).into_iter().chain(command).collect())
}
