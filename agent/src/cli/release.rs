use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::{
    enforce::{Enforcer, records},
    sensors::{self, CgroupTree},
};

/// After the agent has stopped: thaw every job, lift its limits and detach the probes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  systemctl stop slotguard && slotguard release")]
pub struct Arguments {}

pub async fn execute() -> Result<ExitCode> {
    super::require_root("release")?;
    let (_lock, records) = super::agent::claim_runtime_directory().context("stop the agent first")?;
    sensors::detach_probes()?;
    let (tree, enforcer, jobs) = (CgroupTree::find()?, Enforcer::start(), records.jobs());
    let released = jobs.iter().filter(|&&id| enforcer.take_back(&tree, id, &records.load(id))).count();
    enforcer.settled().await;
    jobs.iter().for_each(|id| records.remove(id));
    records.remove(records::NODE);
    super::print(&format!("The probes are detached. Jobs released: {released}\n"))
}
