//! The nodes that `pool serve` knows, which outlast a collector that is away or has just started.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use tracing::{info, warn};

use crate::{
    config::Config,
    scheduler::{Node, NodeState, pool},
};

/// However many callers there are, the collector is asked at most this often.
const FRESH_FOR: Duration = Duration::from_secs(20);
/// Within Prometheus's usual timeout.
const WAITED_FOR: Duration = Duration::from_secs(8);

#[derive(Clone, Default)]
pub struct Known {
    /// As of the collector's last answer.
    pub nodes: Arc<Vec<Node>>,
    pub answered_at: Option<Instant>,
    /// Why the last question got no answer.
    pub failure: Option<String>,
    tried_at: Option<Instant>,
}

#[derive(Default)]
pub struct Roster {
    known: watch::Sender<Known>,
    wanted: Notify,
}

impl Roster {
    pub async fn current(&self) -> Known {
        let is_fresh = |known: &Known| known.tried_at.is_some_and(|time| time.elapsed() < FRESH_FOR);
        if !is_fresh(&self.known.borrow()) {
            self.wanted.notify_one();
            let _ = timeout(WAITED_FOR, self.known.subscribe().wait_for(is_fresh)).await;
        }
        self.known.borrow().clone()
    }

    /// Asks the collector whenever a caller wants that, with one call outstanding at most.
    pub async fn follow(self: Arc<Self>, config: Config) {
        loop {
            let mut known = self.known.borrow().clone();
            match pool::nodes(&config).await {
                Ok(mut nodes) => {
                    let gone = pool::still_expected(&config, &known.nodes, &nodes, |node| &node.name).await;
                    nodes.extend(gone.into_iter().map(no_longer_heard));
                    if known.failure.is_some() {
                        info!("the collector answers again");
                    }
                    known = Known { nodes: nodes.into(), answered_at: Some(Instant::now()), ..Known::default() };
                }
                Err(error) => {
                    let cause = format!("{error:#}");
                    if known.failure.as_ref() != Some(&cause) {
                        warn!("the last list of {} nodes stays: {cause}", known.nodes.len());
                    }
                    known.failure = Some(cause);
                }
            }
            self.known.send_replace(Known { tried_at: Some(Instant::now()), ..known });
            tokio::time::sleep(FRESH_FOR).await;
            self.wanted.notified().await;
        }
    }
}

/// What a node last said of its health is no evidence once the collector has lost it.
fn no_longer_heard(node: Node) -> Node {
    if node.healthy.is_some() { Node { state: NodeState::Silent, healthy: None, ..node } } else { node }
}
