//! How other threads reach the driver's loop.

use std::{collections::BTreeMap, fmt, sync::Arc};

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot, watch};

use super::relays::Relays;
use crate::model::{Answer, EvictionOrder, Order, Snapshot};

/// The agent has given no answer, and the next one may.
#[derive(Debug)]
pub struct Stopping;

impl fmt::Display for Stopping {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("the agent is stopping")
    }
}

/// An order, and where its answer goes.
pub struct Received {
    pub order: Order,
    pub reply: oneshot::Sender<Result<Answer, String>>,
}

#[derive(Clone)]
pub struct Link {
    /// The latest snapshot.
    pub snapshots: watch::Sender<Arc<Snapshot>>,
    /// The orders that wait for a scheduler whose relay has to fetch them.
    pub evictions: watch::Sender<Vec<EvictionOrder>>,
    /// The orders as they last reached that scheduler.
    pub delivered_evictions: watch::Sender<Vec<EvictionOrder>>,
    pub relays: Relays,
    /// The daemons, by process id, whose relays want their ads published, and whether that is important.
    pub prompts: watch::Sender<BTreeMap<i32, bool>>,
    orders: mpsc::Sender<Received>,
}

impl Link {
    pub fn open() -> (Self, mpsc::Receiver<Received>) {
        let (orders, received) = mpsc::channel(64);
        (
            Self {
                snapshots: watch::Sender::default(),
                evictions: watch::Sender::default(),
                delivered_evictions: watch::Sender::default(),
                relays: Relays::default(),
                prompts: watch::Sender::default(),
                orders,
            },
            received,
        )
    }

    pub async fn ask(&self, order: Order) -> Result<Answer> {
        let (reply, answer) = oneshot::channel();
        self.orders.send(Received { order, reply }).await.ok().context(Stopping)?;
        answer.await.context(Stopping)?.map_err(anyhow::Error::msg)
    }
}
