//! The machine's last readings, and when the next ones are due.

use std::{collections::BTreeSet, time::Duration};

use crate::model::{Losses, NodeReadings, Probe, ProbeStatus, Problem, SlowPeer, Watch};

#[derive(Default)]
pub struct Node {
    pub probes: Vec<ProbeStatus>,
    /// Where the schedulers expect their jobs' cgroups.
    pub watches: BTreeSet<Watch>,
    pub readings: NodeReadings,
    pub losses: Losses,
    pub slow_peers: Vec<SlowPeer>,
    /// The problems that the schedulers see, or `None` until they have been asked.
    pub problems: Option<Vec<Problem>>,
    /// Every event of the probes up to this time has come, or has been counted as lost.
    pub events_known_until: Duration,
    pub ticks: usize,
    pub next_tick: Duration,
    pub next_scan: Duration,
    /// The agent is about to exit, so it must leave nothing in force that only a running agent would lift.
    pub is_stopping: bool,
    /// Each observation of a job becomes an effect too.
    pub is_tracing: bool,
}

impl Node {
    pub fn is_up(&self, probe: Probe) -> bool {
        self.probes.iter().any(|status| status.probe == probe && status.failure.is_none())
    }

    /// A probe that was never wanted is neither up nor down.
    pub fn is_down(&self, probe: Probe) -> bool {
        self.probes.iter().any(|status| status.probe == probe && status.failure.is_some())
    }
}
