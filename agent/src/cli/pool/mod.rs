//! The commands about all nodes.

mod forward;
mod roster;
mod serve;
mod targets;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;

use super::{
    elsewhere::KeyFile,
    output::{print, print_json},
    show,
};
use crate::{
    config::Config,
    control::admins::Key,
    scheduler::{Node, pool},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List every node that HTCondor's collector or Slurm knows, the troubled ones first
    #[command(after_help = "Example:\n  slotguard pool status")]
    Status {
        /// Print {"nodes": [...]}
        #[arg(long)]
        json: bool,
    },
    /// Print Prometheus's targets for file_sd, or fail if the scheduler gives none
    #[command(after_help = "Example:\n  slotguard pool targets --write /etc/prometheus/slotguard.json")]
    Targets {
        /// Replace this file whole, or leave it as it was. While a new collector fills, its old targets stay
        #[arg(long, value_name = "FILE")]
        write: Option<PathBuf>,
    },
    Serve(serve::Arguments),
    /// Make an admin's key if there is none, and print the lines that nodes need in order to obey it
    #[command(after_help = "Example:\n  slotguard pool key ada >> admins.toml")]
    Key {
        /// The name for the journal
        name: String,
        #[command(flatten)]
        file: KeyFile,
    },
}

#[derive(serde::Serialize)]
struct Listing {
    nodes: Vec<Node>,
}

pub async fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Status { json } => {
            // An ordinary user may not be allowed to read the config.
            let config =
                Config::load(None).inspect_err(|error| tracing::warn!("pool.expected is not known: {error:#}"));
            let nodes = pool::nodes(&config.unwrap_or_default()).await?;
            if json { print_json(&Listing { nodes }) } else { print(&show::nodes::text(&nodes)) }
        }
        Command::Targets { write } => targets::execute(write.as_deref()).await,
        Command::Serve(arguments) => serve::execute(arguments).await,
        Command::Key { name, file } => {
            let path = file.path()?;
            let key = if path.exists() { Key::read(&path)? } else { Key::create(&path)? };
            print(&format!("[[admins]]\nname = {}\nkey = \"{}\"\n", toml::Value::from(name), key.public()))
        }
    }
}
