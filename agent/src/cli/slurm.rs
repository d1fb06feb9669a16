use std::process::ExitCode;

use anyhow::{Context, Result};

use super::output::print;
use crate::{
    config::Config,
    scheduler::slurm::{Tools, settings::Settings, upkeep},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the lines to append to slurm.conf; those that the cluster has already are comments
    #[command(after_help = "Example:\n  slotguard slurm config >> /etc/slurm/slurm.conf")]
    Config,
    /// Put the agent's health, or that it has stopped, into the node's Comment; systemd runs this
    #[command(hide = true, after_help = "Example:\n  slotguard slurm comment")]
    Comment {
        /// Take slotguard's words out of it instead
        #[arg(long)]
        remove: bool,
    },
}

pub async fn execute(command: Command) -> Result<ExitCode> {
    let config = Config::load(None)?.slurm;
    let tools = Tools::find(&config);
    match command {
        Command::Config => {
            let tools = tools
                .context("Slurm is not set up here, or slurm.enabled is false; slurm.bin names its commands' folder")?;
            print(&Settings::ask(&tools).await.context("the lines must keep the cluster's own PrologFlags")?.lines())
        }
        Command::Comment { remove } => {
            if let Some(tools) = tools {
                upkeep::publish(&tools, config.node_comment && !remove).await?;
            }
            Ok(ExitCode::SUCCESS)
        }
    }
}
