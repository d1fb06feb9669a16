use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap_complete::{Generator, Shell};

use crate::paths::{self, Output};

/// Write the man pages and shell completions
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard generate /tmp/slotguard-help")]
pub struct Arguments {
    /// Made if missing
    directory: PathBuf,
}

pub fn execute(Arguments { directory }: Arguments, mut slotguard: clap::Command) -> Result<ExitCode> {
    let directory =
        paths::make_directory(&directory, None).with_context(|| format!("cannot create {}", directory.display()))?;
    let write = |name: String, text: Vec<u8>| Ok(Output::create(&directory.join(name))?.file.write_all(&text)?);
    let mut command = slotguard.clone().disable_help_subcommand(true);
    command.build();
    write_man_pages(&command, &write)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        let mut text = Vec::new();
        clap_complete::generate(shell, &mut slotguard, "slotguard", &mut text);
        write(shell.file_name("slotguard"), text)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn write_man_pages(command: &clap::Command, write: &dyn Fn(String, Vec<u8>) -> Result<()>) -> Result<()> {
    let (page, mut text) = (clap_mangen::Man::new(command.clone()), Vec::new());
    page.render(&mut text)?;
    write(page.get_filename(), text)?;
    let mut listed = command.get_subcommands().filter(|below| !below.is_hide_set());
    listed.try_for_each(|below| write_man_pages(below, write))
}
