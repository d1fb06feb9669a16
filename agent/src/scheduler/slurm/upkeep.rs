//! The few calls to slurmctld that belong to the node and to no job: its settings, and its health for `pool status`.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use super::{
    cgroups,
    node_comment::{self, Health},
    settings::Settings,
    tools::Tools,
};
use crate::{
    config,
    control::{self, Link, Request},
    model::NodeView,
    scheduler::last_failure::LastFailure,
    sensors::{CgroupTree, clock},
};

/// The longest time between two writes of a node's health.
pub const REPEATED_WITHIN: Duration = Duration::from_mins(30);
const RETRIED_EVERY: Duration = Duration::from_secs(30);
/// A change is written once it has lasted this long.
const SETTLED_AFTER: Duration = Duration::from_secs(5);
const SCOPE_SOUGHT_EVERY: Duration = Duration::from_secs(1);
const SCOPES_LISTED_EVERY: Duration = Duration::from_secs(15);

/// At random, so that nodes which started together do not call together.
fn about(time: Duration) -> Duration {
    time.mul_f64(1.0 - fastrand::f64() / 4.0)
}

/// A host with only Slurm's client is in no hurry to find the first one.
pub async fn follow_scopes(tree: CgroupTree, scopes: watch::Sender<Vec<String>>, expects_slurmd: bool) {
    loop {
        let pause = if expects_slurmd && scopes.borrow().is_empty() { SCOPE_SOUGHT_EVERY } else { SCOPES_LISTED_EVERY };
        sleep(pause).await;
        let found = cgroups::scopes(&tree);
        scopes.send_if_modified(|known| std::mem::replace(known, found.clone()) != found);
    }
}

/// Asks only on a host where slurmd has run.
pub async fn follow_settings(
    tools: Tools,
    mut scopes: watch::Receiver<Vec<String>>,
    known: watch::Sender<Option<Result<Settings, String>>>,
) {
    while scopes.wait_for(|scopes| !scopes.is_empty()).await.is_ok() {
        let settings = Settings::ask(&tools).await.map_err(|error| format!("{error:#}"));
        let is_well = settings.as_ref().is_ok_and(Settings::has_cgroups);
        known.send_replace(Some(settings));
        sleep(about(if is_well { REPEATED_WITHIN } else { RETRIED_EVERY })).await;
    }
}

pub async fn keep_health_current(tools: Tools, link: Link, config: watch::Receiver<config::Slurm>) {
    let state = || {
        let node = &link.snapshots.borrow().node;
        (node.mode, node.has_both_modes, node.problems.clone(), config.borrow().node_comment)
    };
    let (mut seen, mut written, mut next_at, mut failure) = (state(), None, Instant::now(), LastFailure::default());
    loop {
        sleep(SETTLED_AFTER).await;
        let is_settled = std::mem::replace(&mut seen, state()) == seen;
        let is_wanted = config.borrow().node_comment;
        // A node that is to have no comment is asked about once, in order to take an earlier one away.
        if !is_settled || (written.as_ref() == Some(&seen) && (Instant::now() < next_at || !is_wanted)) {
            continue;
        }
        let error = match publish(&tools, is_wanted).await {
            Ok(0) => continue,
            outcome => outcome.err(),
        };
        if let Some(cause) = failure.note(error) {
            warn!("`slotguard pool status` cannot be told of this node's health: {cause}");
        }
        written = failure.cause().is_none().then(|| seen.clone());
        next_at = Instant::now() + about(REPEATED_WITHIN);
        sleep(about(if failure.cause().is_some() { 4 * RETRIED_EVERY } else { RETRIED_EVERY / 3 })).await;
    }
}

/// Writes what the agent says of its health, or that there is no agent, or with `is_wanted` false takes that away.
/// Returns how many of Slurm's nodes this host is.
pub async fn publish(tools: &Tools, is_wanted: bool) -> Result<usize> {
    let scopes = cgroups::scopes(&CgroupTree::find()?);
    for scope in &scopes {
        let node = match cgroups::node_in(scope) {
            Some(node) => node.into(),
            None => tools.node_name().await,
        };
        let (view, now) = (control::call::<NodeView>(&Request::Node).await.ok(), clock::seconds_since_epoch());
        let change = |old: Option<Health>| {
            let stopped = || Some(Health { written_at: now, problem: Some("the agent is not running".into()), ..old? });
            view.and_then(|view| Health::of(&view, now)).or_else(stopped).filter(|_| is_wanted)
        };
        node_comment::update(tools, &node, change).await?;
    }
    Ok(scopes.len())
}
