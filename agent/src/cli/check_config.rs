use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;

use super::output::print;
use crate::config::Config;

/// Validate a config file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard check-config /etc/slotguard/config.toml")]
pub struct Arguments {
    file: PathBuf,
}

pub fn execute(arguments: Arguments) -> Result<ExitCode> {
    let config = Config::load(Some(&arguments.file))?;
    print(&format!("{} is valid: {} mode\n", arguments.file.display(), config.mode.name()))
}
