use std::process::ExitCode;

use anyhow::{Context, Result};
use tracing::warn;

use super::{output::print, process::require_root};
use crate::{
    driver::RecordFiles,
    enforce,
    scheduler::starts::keeper,
    sensors::{self, CgroupTree},
};

/// After the agent has stopped: thaw every job, lift its limits and detach the probes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  systemctl stop slotguard && slotguard release")]
pub struct Arguments {}

pub async fn execute() -> Result<ExitCode> {
    require_root("release")?;
    let files = RecordFiles::lock().context("stop the agent first, with `systemctl stop slotguard`")?;
    sensors::detach_probes()?;
    keeper::dismiss().await?;
    let (tree, records) = (CgroupTree::find()?, files.load());
    let (mut released, mut failed) = (0, Vec::new());
    for (&id, record) in &records.cgroups {
        let Some(cgroup) = tree.reopen(&record.path, id) else { continue };
        released += usize::from(record.vacancy.is_none());
        for setting in record.undoing() {
            if let Err(error) = enforce::apply(&cgroup, &setting, &record.originals) {
                warn!(cgroup = record.path, "cannot change {}: {error:#}", setting.control().name());
                failed.push(id);
            }
        }
    }
    files.remove_all_but(&failed)?;
    print(&format!("The probes are detached. Jobs released: {released}\n"))
}
