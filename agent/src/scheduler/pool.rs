//! The nodes of every scheduler that this host can ask.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::{htcondor, node::Node, slurm};
use crate::config::Config;

/// A host that has neither scheduler is told that HTCondor's tools are missing.
fn asks_htcondor(config: &Config) -> bool {
    slurm::Tools::find(&config.slurm).is_none() || (config.htcondor.enabled && htcondor::tools::is_installed())
}

/// The troubled ones first. It fails rather than leave one scheduler's nodes out.
pub async fn nodes(config: &Config) -> Result<Vec<Node>> {
    let Some(tools) = slurm::Tools::find(&config.slurm) else { return htcondor::nodes::ask(&config.pool).await };
    if !asks_htcondor(config) {
        return slurm::nodes::ask(&tools, &config.pool).await;
    }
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
    let may_come = !gone.is_empty() && asks_htcondor(config) && htcondor::nodes::is_collector_filling().await;
    if may_come { gone } else { Vec::new() }
}
