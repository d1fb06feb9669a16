//! The one place where watch mode stops what was decided. Every plan and every fork gate passes through here.

use super::plan::Plan;
use crate::model::{ForkGate, Mode, PayloadGate};

/// Whether slotguard changes jobs in this mode. If not, nothing need be worked out that only a change would use.
pub fn changes_jobs(mode: Mode) -> bool {
    mode == Mode::Enforce
}

/// The mode that counts for a verdict. A person's order is carried out in either.
pub fn mode_of_verdict(mode: Mode, is_a_persons_order: bool) -> Mode {
    if is_a_persons_order { Mode::Enforce } else { mode }
}

/// In watch mode, leaves nothing of the plan but an eviction that a person has ordered.
pub fn restrict(mode: Mode, plan: Plan) -> Plan {
    if changes_jobs(mode) { plan } else { Plan { eviction: plan.ordered_eviction, ..Plan::default() } }
}

/// In watch mode, makes the gate stop nothing. It still tells when it would have closed.
pub fn restrict_gate(mode: Mode, gate: ForkGate) -> ForkGate {
    if changes_jobs(mode) {
        gate
    } else {
        ForkGate { is_armed: false, payloads: gate.payloads.min(PayloadGate::Tell), ..gate }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_watch_mode_a_gate_keeps_its_limits_and_only_tells() {
        let gate = ForkGate { task_limit: 100, is_armed: true, payloads: PayloadGate::Stop, ..ForkGate::default() };
        assert_eq!(restrict_gate(Mode::Enforce, gate), gate);
        assert_eq!(restrict_gate(Mode::Watch, gate), ForkGate { is_armed: false, payloads: PayloadGate::Tell, ..gate });
    }
}
