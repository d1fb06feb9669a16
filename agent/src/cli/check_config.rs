use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;

use super::output::print;
use crate::{config::Config, control::Credentials};

/// Validate a config file, with the config.d beside a config.toml
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  slotguard check-config /etc/slotguard/config.toml\n  slotguard check-config --host node17"
)]
pub struct Arguments {
    /// [default: /etc/slotguard/config.toml, if it exists]
    file: Option<PathBuf>,
    /// Check the config that this host would have [default: this one]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
}

pub fn execute(Arguments { file, host }: Arguments) -> Result<ExitCode> {
    let config = match &host {
        Some(host) => Config::load_for_host(file.as_deref(), host)?,
        None => Config::load(file.as_deref())?,
    };
    // Only then are the files that it names sure to be this host's.
    if file.is_none() && host.is_none() && rustix::process::geteuid().is_root() {
        Credentials::read(&config)?;
    }
    let name = file.map_or("The config".into(), |file| file.display().to_string());
    let exception = if config.has_both_modes() { ", except for the jobs of some overrides" } else { "" };
    print(&format!("{name} is valid: {} mode{exception}\n", config.mode.name()))
}
