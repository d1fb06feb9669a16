//! Writes fork gates into the probes' maps, which never blocks.

use anyhow::Result;
use slotguard_common::{Gate, payloads};

use crate::{
    model::{CgroupId, ForkGate, PayloadGate, Watch},
    sensors::Probes,
};

fn for_the_kernel(gate: ForkGate) -> Gate {
    let ForkGate { task_limit, swarm_limit, is_armed, payloads, spared_share, memory_limit_above } = gate;
    Gate {
        task_limit: task_limit as i32,
        swarm_limit: swarm_limit.unwrap_or(0) as i32,
        armed: is_armed.into(),
        spared_share: spared_share.try_into().unwrap_or(u16::MAX),
        memory_limit_above,
        payloads: match payloads {
            PayloadGate::Ignore => payloads::IGNORE,
            PayloadGate::Count => payloads::COUNT,
            PayloadGate::Tell => payloads::TELL,
            PayloadGate::Stop => payloads::STOP,
        },
        ..Gate::default()
    }
}

/// Sets a job's gate. Returns true if the gate that it replaces had stopped processes.
pub fn set(probes: &mut Probes, cgroup: CgroupId, terms: ForkGate, must_open: bool) -> Result<bool> {
    probes.set_gate(cgroup, for_the_kernel(terms), must_open)
}

/// Sets the first gate of the jobs that are still to come.
pub fn set_first(probes: &mut Probes, watches: Vec<(Watch, ForkGate)>) -> Result<()> {
    probes.watch(&watches.into_iter().map(|(watch, gate)| (watch, for_the_kernel(gate))).collect::<Vec<_>>())
}
