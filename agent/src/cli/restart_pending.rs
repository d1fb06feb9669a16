use std::{fs, process::ExitCode};

use anyhow::{Context, Result};

use super::output::print;
use crate::{
    config::{RESTART_PENDING_FLAG, RUNTIME_DIR},
    sensors::node,
};

/// Let only short jobs start on this node, until it restarts
#[derive(clap::Args)]
#[command(
    after_help = "A job declares itself short with `+SlotguardShort = true`.\n\nExample:\n  slotguard restart-pending on"
)]
pub struct Arguments {
    #[arg(value_parser = ["on", "off"])]
    state: String,
}

pub fn execute(arguments: Arguments) -> Result<ExitCode> {
    let (outcome, message) = match &*arguments.state {
        "on" => (
            fs::create_dir_all(RUNTIME_DIR).and_then(|()| fs::write(RESTART_PENDING_FLAG, "")),
            "Only short jobs may start. `slotguard status` shows what still runs.\n",
        ),
        _ => (
            if node::is_restart_pending() { fs::remove_file(RESTART_PENDING_FLAG) } else { Ok(()) },
            "Any job may start.\n",
        ),
    };
    outcome.with_context(|| format!("cannot change {RESTART_PENDING_FLAG}; only root may"))?;
    print(message)
}
