//! Readings of the machine as a whole.

use std::{collections::BTreeMap, time::Duration};

use tracing::warn;

use super::{cgroups::Cgroups, schedulers::Schedulers};
use crate::{
    core::Input,
    model::{IdSet, Losses, Machine, NodeReadings, Topology, Watch},
    scheduler::RUN_PARENT,
    sensors::{
        Probes,
        node::{self, NodeMeter},
        topology,
    },
};

/// The counts of skipped calls are read this seldom, since that takes a file for each program.
const SKIPS_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct MachineMeter {
    /// The CPUs of the agent's jobs, which a `slotguard run` must keep off.
    pub taken_cpus: IdSet,
    online_cpus: String,
    memory_nodes: IdSet,
    node: NodeMeter,
    skipped_calls: BTreeMap<&'static str, u64>,
    next_skips: Duration,
}

impl MachineMeter {
    pub fn topology(&mut self) -> Topology {
        self.online_cpus = topology::online_cpus();
        let topology =
            topology::of_this_machine().inspect_err(|error| warn!("jobs get no cpuset: {error:#}")).unwrap_or_default();
        self.memory_nodes = topology.mems();
        topology
    }

    pub fn machine(&mut self, with_memory: bool, cgroups: &Cgroups) -> Input {
        let new_topology = (self.online_cpus != topology::online_cpus()).then(|| self.topology());
        let mut taken_cpus = self.taken_cpus.clone();
        let runs =
            cgroups.tree.list(&Watch { prefix: format!("{RUN_PARENT}/"), level: 2, name: None, only_jobs: false });
        for (path, _) in runs.iter().filter(|(_, id)| cgroups.handle(*id).is_none()) {
            let cpus = cgroups.tree.open(path).ok().and_then(|run| run.read("cpuset.cpus")?.parse().ok());
            taken_cpus.add(&cpus.unwrap_or_default());
        }
        let available_memory = if with_memory { node::available_memory(&self.memory_nodes) } else { BTreeMap::new() };
        Input::Machine(Machine { new_topology, available_memory, taken_cpus })
    }

    pub fn node(&mut self, probes: &Probes, schedulers: &Schedulers, journal_entries: u64, now: Duration) -> Input {
        if now >= self.next_skips {
            self.skipped_calls = probes.skipped();
            self.next_skips = now + SKIPS_EVERY;
        }
        let readings = self.node.read(|| schedulers.scratch_roots(), now);
        Input::Node {
            at: now,
            readings: NodeReadings {
                general_io_hooks: probes.cause_of_general_io_hooks(),
                probe_cpu_seconds: probes.cpu_seconds(),
                ..readings
            },
            losses: Losses { journal_entries, events: probes.lost(), skipped_calls: self.skipped_calls.clone() },
            probes: probes.statuses.clone(),
            problems: schedulers.problems(),
        }
    }
}
