//! Keeps the drop-in in step with the agent's config, so that a change of mode is one edit and one reload.

use std::{fs, io::ErrorKind};

use anyhow::{Context, Result, ensure};
use tracing::{error, info};

use super::{
    daemons,
    drop_in::{self, USUAL_PATH},
    knobs,
};
use crate::{config::Config, paths};

/// Writes the drop-in again if it is there, has not been edited, and is not what the config gives.
pub fn keep_current(config: &Config) {
    match write(config) {
        Ok(true) => {
            info!("{USUAL_PATH} has been written again, for {} mode", config.mode.name());
            tokio::spawn(async { have_it_read().await.inspect_err(|error| error!("{error:#}")) });
        }
        Ok(false) => {}
        Err(error) => error!("HTCondor may not do what the config says: {error:#}"),
    }
}

fn write(config: &Config) -> Result<bool> {
    let old = match fs::read_to_string(USUAL_PATH) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        other => other.with_context(|| format!("cannot read {USUAL_PATH}"))?,
    };
    let executable = drop_in::executable_if_unedited(&old).with_context(|| {
        format!("{USUAL_PATH} has been edited, or is an older one, so it is left for `slotguard condor config --write`")
    })?;
    let new = drop_in::text(config, executable);
    if new.trim() == old.trim() {
        return Ok(false);
    }
    ensure!(!fs::symlink_metadata(USUAL_PATH)?.is_symlink(), "{USUAL_PATH} is a link, so it is left as it is");
    paths::replace_whole(USUAL_PATH.as_ref(), &new).map(|()| true)
}

async fn have_it_read() -> Result<()> {
    for startd in tokio::task::spawn_blocking(daemons::startds).await? {
        let Some(pid) = startd.pid else { continue };
        let not_read = || format!("{} has NOT read the new drop-in", startd.name());
        // A startd that reads a broken config exits, and its jobs end with it.
        knobs::ask(&startd, "STARTD", &["-macro", "[$(SLOTGUARD_MODE)]"]).await.with_context(not_read)?;
        daemons::reconfigure(pid).with_context(not_read)?;
    }
    Ok(())
}
