//! The nodes of every scheduler that this host can ask.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::{htcondor, node::Node, slurm};
use crate::config::Config;

/// Slurm's tools if Slurm is to be asked, and whether HTCondor is. A host that has neither scheduler is told that
/// HTCondor's tools are missing.
fn whom_to_ask(config: &Config) -> (Option<slurm::Tools>, bool) {
    let tools = slurm::Tools::find(&config.slurm);
    let asks_htcondor = tools.is_none() || (config.htcondor.enabled && htcondor::tools::is_installed());
    (tools, asks_htcondor)
}

/// The troubled ones first. It fails rather than leave one scheduler's nodes out.
pub async fn nodes(config: &Config) -> Result<Vec<Node>> {
    let tools = match whom_to_ask(config) {
        (None, _) => return htcondor::nodes::ask(&config.pool).await,
        (Some(tools), false) => return slurm::nodes::ask(&tools, &config.pool).await,
        (Some(tools), true) => tools,
    };
    let (of_htcondor, of_slurm) =
        tokio::join!(htcondor::nodes::ask(&config.pool), slurm::nodes::ask(&tools, &config.pool));
    let mut nodes = of_htcondor.context("HTCondor is installed here, and htcondor.enabled is not false")?;
    for node in of_slurm.context("Slurm is installed here, and slurm.enabled is not false")? {
        // A node that runs both has one agent. Slurm usually knows it without its domain.
        let is_the_same =
            |known: &&mut Node| [known.name.split('.').next(), Some(&known.name)].contains(&Some(&node.name));
        match nodes.iter_mut().find(is_the_same) {
            Some(known) if known.endpoint.is_none() && node.endpoint.is_some() => *known = node,
            Some(_) => {}
            None => nodes.push(node),
        }
    }
    nodes.sort_by_key(|node| node.state);
    Ok(nodes)
}

/// Those of an `earlier` list that are lacking `now`, for as long as they may only not have reached HTCondor's collector yet.
/// Slurm knows all its nodes from the start.
pub async fn still_expected<T: Clone>(config: &Config, earlier: &[T], now: &[T], name: fn(&T) -> &str) -> Vec<T> {
    let names: BTreeSet<_> = now.iter().map(name).collect();
    let gone: Vec<_> = earlier.iter().filter(|node| !names.contains(name(node))).cloned().collect();
    if gone.is_empty() {
        return gone;
    }
    let (_, asks_htcondor) = whom_to_ask(config);
    let may_come = asks_htcondor && htcondor::nodes::is_collector_filling().await;
    if may_come { gone } else { Vec::new() }
}
