use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

/// Write the man pages and shell completions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard generate /tmp/slotguard-help")]
pub struct Arguments {
    /// Made if missing
    directory: PathBuf,
}

pub fn execute(Arguments { directory }: Arguments) -> Result<ExitCode> {
    fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
    let mut command = super::Command::command();
    clap_mangen::generate_to(command.clone(), &directory)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut command, "slotguard", &directory)?;
    }
    Ok(ExitCode::SUCCESS)
}
