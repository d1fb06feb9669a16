//! The writes that one cgroup needs, and the order in which they may be made.

use std::time::Duration;

use super::plan::Quota;
use crate::{
    core::{
        messages::{Effect, Outbox, Tracked},
        record::CgroupRecord,
    },
    model::{CgroupId, Control, Setting},
};

#[derive(Default)]
pub struct Cgroup {
    pub record: CgroupRecord,
    /// `None` until this agent has decided on one.
    pub quota: Option<Quota>,
    /// At most one write for each kind of setting.
    pub writes: Vec<Tracked<Setting>>,
    /// How often the fork gate has been told to open.
    pub openings: u32,
    pub thaw_wanted_since: Option<Duration>,
}

impl Cgroup {
    pub fn write(&self, control: Control) -> Option<&Tracked<Setting>> {
        self.writes.iter().find(|write| write.wanted().control() == control)
    }

    pub fn want(&mut self, setting: Setting) {
        match self.writes.iter_mut().find(|write| write.wanted().control() == setting.control()) {
            Some(write) => write.want(setting),
            None => {
                self.writes.reserve_exact(1);
                self.writes.push(Tracked::new(setting));
            }
        }
    }

    /// Whether a lower `pids.max` of slotguard's own, from a guess or an earlier job, may still be in force. The gate would
    /// close at that limit too.
    pub fn may_have_a_lower_cap(&self) -> bool {
        let wanted = self.quota.as_ref().map(|quota| quota.tasks.unwrap_or(u64::MAX));
        self.record.originals.own_task_limits.first().is_some_and(|&lowest| Some(lowest) < wanted)
    }

    pub fn open_gate(&mut self) {
        self.openings += 1;
        self.record.must_open_gate = true;
    }

    /// Whether this write must wait. No process may run again before an earlier job's are dead, or before the gate is open.
    pub fn holds_back(&self, setting: &Setting) -> bool {
        let is_gate_set = || self.write(Control::ForkGate).is_some_and(|gate| gate.in_force_since().is_some());
        let is_to_freeze = || self.write(Control::Freeze).is_some_and(|write| *write.wanted() == Setting::Freeze(true));
        match setting {
            Setting::Freeze(false) => self.record.kill_older.is_some(),
            Setting::Continue => {
                self.record.kill_older.is_some() || is_to_freeze() || !(self.record.vacancy.is_some() || is_gate_set())
            }
            _ => false,
        }
    }

    /// Sends the writes that are due. Returns true if some setting is not yet in force.
    pub fn flush(&mut self, id: CgroupId, out: &mut Outbox) -> bool {
        for index in 0..self.writes.len() {
            if !self.holds_back(self.writes[index].wanted())
                && let Some(setting) = self.writes[index].take_due(out.now.uptime)
            {
                out.push(Effect::Write { cgroup: id, setting, originals: self.record.originals.clone() });
            }
        }
        self.writes.iter().any(|write| write.in_force_since().is_none())
    }

    /// Strikes from the record what has now been taken back, or done for good.
    pub fn note_success(&mut self, setting: &Setting) {
        if let Setting::Tasks(limit) = setting {
            if self.may_have_a_lower_cap() && self.record.vacancy.is_none() {
                self.open_gate();
            }
            self.record.originals.own_task_limits = limit.iter().copied().collect();
        }
        let record = &mut self.record;
        match setting {
            Setting::ForkGate { openings, .. } => return record.must_open_gate &= *openings != self.openings,
            Setting::Freeze(false) => self.note_thaw(),
            Setting::KillOlder(_) if record.kill_older.is_some() => record.kill_older = None,
            Setting::Continue => {}
            limit if Setting::LIFTED.contains(limit) => {
                record.limits.remove(&limit.control());
                record.originals.weight.take_if(|_| limit.control() == Control::Cpu);
            }
            _ => return,
        }
        self.writes.retain(|write| write.wanted() != setting);
    }

    pub fn note_thaw(&mut self) {
        self.record.frozen_at = None;
        self.record.is_suspended = false;
        self.thaw_wanted_since = None;
    }
}
