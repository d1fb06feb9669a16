//! Takes each cgroup from how it stands to how it should, whether or not a job is in it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    action::Quota,
    effect::{Effect, Level},
    outbox::Outbox,
    record::{CgroupRecord, Vacancy},
    tracked::Tracked,
};
use crate::model::{Assignment, CgroupId, Control, Depth, Failure, ForkGate, Reading, Setting};

/// A scheduler that has not said by then whether a job is suspended is taken at its last word.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// There is one freezer for slotguard, the scheduler and the admin.
#[derive(Clone, Copy)]
pub enum Suspension {
    /// What the job's scheduler said when it was last asked.
    Listed { is_suspended: bool, asked: Option<Duration> },
    /// Only the cgroup tells, and only until slotguard freezes it too.
    Unlisted,
}

#[derive(Default)]
pub struct Cgroups {
    cgroups: BTreeMap<CgroupId, Box<Cgroup>>,
    /// In this step.
    changed: BTreeSet<CgroupId>,
    /// With a write that is outstanding, failed or held back.
    unsettled: BTreeSet<CgroupId>,
}

#[derive(Default)]
struct Cgroup {
    record: CgroupRecord,
    /// `None` until this agent has decided.
    quota: Option<Quota>,
    writes: Vec<Tracked<Setting>>,
    openings: u32,
    thaw_wanted_since: Option<Duration>,
}

impl Cgroups {
    pub fn open(&mut self, id: CgroupId, path: &str, out: &mut Outbox) {
        if self.record(id).is_none() {
            let record = CgroupRecord { path: path.into(), ..CgroupRecord::default() };
            self.cgroups.insert(id, Cgroup { record, ..Cgroup::default() }.into());
            self.changed.insert(id);
            out.push(Effect::Open { cgroup: id, path: path.into() });
        }
    }

    pub fn recover(&mut self, id: CgroupId, record: CgroupRecord, out: &mut Outbox) {
        self.open(id, &record.path, out);
        self.change(id, |cgroup| {
            // The earlier agent may have died between opening the gate and this.
            cgroup.want(Setting::Continue);
            record.kill_older.into_iter().for_each(|time| cgroup.want(Setting::KillOlder(time)));
            (cgroup.openings, cgroup.record) = (record.must_open_gate.into(), record);
        });
    }

    /// For one that has been removed.
    pub fn close(&mut self, id: CgroupId, out: &mut Outbox) {
        self.cgroups.remove(&id);
        self.changed.insert(id);
        out.push(Effect::Close(id));
    }

    fn change<T>(&mut self, id: CgroupId, change: impl FnOnce(&mut Cgroup) -> T) -> Option<T> {
        let cgroup = self.cgroups.get_mut(&id)?;
        self.changed.insert(id);
        Some(change(cgroup))
    }

    pub fn record(&self, id: CgroupId) -> Option<&CgroupRecord> {
        self.cgroups.get(&id).map(|cgroup| &cgroup.record)
    }

    pub fn vacancy(&self, id: CgroupId) -> Option<&Vacancy> {
        self.record(id)?.vacancy.as_ref()
    }

    pub fn vacant(&self) -> impl Iterator<Item = CgroupId> {
        self.cgroups.iter().filter(|(_, cgroup)| cgroup.record.vacancy.is_some()).map(|(&id, _)| id)
    }

    /// Its job has gone, and nothing of that job's may hold for the next. If it was frozen, the processes that were
    /// surely the job's at `confirmed_at` are killed before it is thawed.
    pub fn pass_on(&mut self, id: CgroupId, confirmed_at: Option<Duration>) {
        self.open_gate(id);
        self.signal(id, None, false);
        self.kill_payload(id, None);
        self.change(id, |cgroup| {
            (cgroup.quota, cgroup.record.is_suspended) = (None, false);
            if let Some((frozen_at, confirmed_at)) = cgroup.record.frozen_at.zip(confirmed_at) {
                let time = *cgroup.record.kill_older.insert(frozen_at.min(confirmed_at));
                cgroup.want(Setting::KillOlder(time));
            }
        });
    }

    /// With `None`, a job takes it. Gives what was there.
    pub fn set_vacancy(&mut self, id: CgroupId, vacancy: Option<Vacancy>) -> Option<Vacancy> {
        self.change(id, |cgroup| {
            if vacancy.is_some() {
                // The gate goes with the counts.
                cgroup.writes.retain(|write| write.wanted().control() != Control::ForkGate);
                (cgroup.openings, cgroup.record.must_open_gate) = (0, false);
            }
            std::mem::replace(&mut cgroup.record.vacancy, vacancy)
        })?
    }

    /// `weight` is the cgroup's, as last read.
    pub fn set_quota(&mut self, id: CgroupId, quota: Quota, weight: Option<u64>) {
        if self.quota(id) == Some(&quota) {
            return;
        }
        self.change(id, |cgroup| {
            let originals = &mut cgroup.record.originals;
            originals.own_task_limits.extend(quota.tasks);
            if quota.cpu.weight.is_some() || quota.cpu.idle {
                originals.weight.get_or_insert(weight.unwrap_or(100));
            }
            for (setting, lifted) in cgroup.quota.insert(quota).clone().settings().into_iter().zip(Setting::LIFTED) {
                if setting != lifted || cgroup.record.limits.contains(&setting.control()) {
                    cgroup.record.limits.insert(setting.control());
                    cgroup.want(setting);
                }
            }
        });
    }

    pub fn quota(&self, id: CgroupId) -> Option<&Quota> {
        self.cgroups.get(&id)?.quota.as_ref()
    }

    /// Gives the time since when the gate has had these terms, if it is fair to the job.
    pub fn set_gate(&mut self, id: CgroupId, terms: ForkGate) -> Option<Duration> {
        let cgroup = self.cgroups.get(&id)?;
        let setting = Setting::ForkGate { terms, openings: cgroup.openings };
        match cgroup.write(Control::ForkGate) {
            Some(write) if *write.wanted() == setting => {
                write.in_force_since().filter(|_| !cgroup.may_have_a_lower_cap())
            }
            _ => self.change(id, |cgroup| cgroup.want(setting)).and(None),
        }
    }

    /// With the next [`Self::set_gate`], even if its terms stay the same.
    pub fn open_gate(&mut self, id: CgroupId) {
        self.change(id, Cgroup::open_gate);
    }

    pub fn continue_stopped(&mut self, id: CgroupId) {
        self.change(id, |cgroup| {
            cgroup.writes.iter_mut().filter(|write| *write.wanted() == Setting::Continue).for_each(Tracked::renew);
            cgroup.want(Setting::Continue);
        });
    }

    /// `is_frozen` is what its last reading says.
    pub fn freeze(&mut self, id: CgroupId, is_frozen: bool, suspension: Suspension, now: Duration) {
        self.change(id, |cgroup| {
            let record = &mut cgroup.record;
            record.is_suspended = match suspension {
                Suspension::Listed { is_suspended, .. } => is_suspended,
                Suspension::Unlisted => is_frozen && (record.frozen_at.is_none() || record.is_suspended),
            };
            record.frozen_at.get_or_insert(now);
            cgroup.thaw_wanted_since = None;
            cgroup.want(Setting::Freeze(true));
        });
    }

    /// Undoes slotguard's own freeze, and nobody else's. True if that waits for the scheduler's answer.
    pub fn thaw(&mut self, id: CgroupId, suspension: Suspension, now: Duration) -> bool {
        let thaw = |cgroup: &mut Cgroup| {
            let since = *cgroup.thaw_wanted_since.get_or_insert(now);
            let (is_suspended, must_ask) = match suspension {
                Suspension::Listed { is_suspended, asked } => (is_suspended, asked < Some(since)),
                Suspension::Unlisted => (cgroup.record.is_suspended, false),
            };
            cgroup.record.is_suspended = is_suspended;
            if is_suspended || (must_ask && now < since + ANSWER_WITHIN) {
                cgroup.writes.retain(|write| write.wanted().control() != Control::Freeze);
            } else {
                cgroup.want(Setting::Freeze(false));
            }
            // Whoever froze it first will thaw it, and no listing will tell when.
            if is_suspended && matches!(suspension, Suspension::Unlisted) {
                cgroup.note_thaw();
            }
            must_ask
        };
        self.change(id, thaw) == Some(true)
    }

    /// By slotguard.
    pub fn may_be_frozen(&self, id: CgroupId) -> bool {
        self.record(id).is_some_and(|record| record.frozen_at.is_some())
    }

    /// With no `signal`, one that has not been sent yet is withdrawn.
    pub fn signal(&mut self, id: CgroupId, signal: Option<Setting>, is_repeated: bool) {
        let Some(cgroup) = self.cgroups.get(&id) else { return };
        let kills_an_earlier_job = cgroup.record.kill_older.is_some();
        let is_signal = |write: &Tracked<Setting>| match write.wanted() {
            Setting::KillOlder(_) => !kills_an_earlier_job,
            other => matches!(other, Setting::Terminate | Setting::Kill),
        };
        if signal.is_none() && !cgroup.writes.iter().any(is_signal) {
            return;
        }
        self.change(id, |cgroup| {
            let control = signal.as_ref().map(Setting::control);
            cgroup.writes.retain(|write| !is_signal(write) || Some(write.wanted().control()) == control);
            cgroup.writes.iter_mut().filter(|write| is_signal(write) && is_repeated).for_each(Tracked::repeat);
            signal.into_iter().for_each(|signal| cgroup.want(signal));
        });
    }

    /// With `None`, the last is withdrawn.
    pub fn kill_payload(&mut self, id: CgroupId, payload: Option<CgroupId>) {
        self.change(id, |cgroup| match payload {
            Some(payload) => cgroup.want(Setting::KillPayload(payload)),
            None => cgroup.writes.retain(|write| write.wanted().control() != Control::KillPayload),
        });
    }

    pub fn has_killed_payload(&self, id: CgroupId, payload: CgroupId) -> bool {
        self.applied(id, Control::KillPayload) == Some(&Setting::KillPayload(payload))
    }

    /// systemd rewrites a unit's task limit and CPUs, and a scheduler thaws a job that it resumes.
    pub fn compare(&mut self, id: CgroupId, reading: &Reading) {
        let Some(cgroup) = self.cgroups.get_mut(&id).filter(|_| reading.depth >= Depth::Everything) else { return };
        for write in cgroup.writes.iter_mut().filter(|write| write.in_force_since().is_some_and(|at| at <= reading.at))
        {
            let is_undone = match *write.wanted() {
                Setting::Tasks(Some(limit)) => reading.sample.forks.limit.is_none_or(|found| found > limit),
                Setting::Cpuset(Some(Assignment { ref own, ref shared, .. })) => {
                    reading.sample.numa.cpus.as_ref().is_some_and(|found| !found.without(own).is_subset(shared))
                }
                Setting::Freeze(true) => !reading.sample.details.is_frozen,
                _ => false,
            };
            if is_undone {
                write.repeat();
                self.changed.insert(id);
            }
        }
    }

    pub fn finish(&mut self, id: CgroupId, setting: Setting, result: Result<(), String>, out: &mut Outbox) {
        self.change(id, |cgroup| {
            let control = setting.control();
            let Some(write) = cgroup.writes.iter_mut().find(|write| write.wanted().control() == control) else {
                return;
            };
            let text = match (&result, write.failure()) {
                (Err(cause), None) => Some((Level::Warning, format!("cannot change {}: {cause}", control.name()))),
                (Ok(()), Some(_)) => Some((Level::Info, format!("{} has been changed after all", control.name()))),
                _ => None,
            };
            text.into_iter().for_each(|(level, text)| out.log(level, None, Some(&cgroup.record.path), text));
            write.finish(setting.clone(), result, out.now.uptime);
            if write.in_force_since().is_some() {
                cgroup.note_success(&setting);
            }
        });
    }

    /// Once a tick, for the writes that have failed or not come back. Gives their cgroups.
    pub fn retry(&mut self) -> impl Iterator<Item = CgroupId> {
        self.changed.extend(&self.unsettled);
        self.unsettled.iter().copied()
    }

    /// Sends what is due, and gives the cgroups whose records may have changed.
    pub fn flush(&mut self, out: &mut Outbox) -> BTreeSet<CgroupId> {
        for &id in &self.changed {
            let is_unsettled = self.cgroups.get_mut(&id).is_some_and(|cgroup| cgroup.flush(id, out));
            _ = if is_unsettled { self.unsettled.insert(id) } else { self.unsettled.remove(&id) };
        }
        std::mem::take(&mut self.changed)
    }

    /// Each write that was decided has been tried.
    pub fn is_settled(&self, id: CgroupId) -> bool {
        self.cgroups.get(&id).is_none_or(|cgroup| {
            let is_awaited = |write: &Tracked<Setting>| write.is_under_way() && !cgroup.holds_back(write.wanted());
            cgroup.quota.is_some() && !cgroup.writes.iter().any(is_awaited)
        })
    }

    fn applied(&self, id: CgroupId, control: Control) -> Option<&Setting> {
        self.cgroups.get(&id)?.write(control)?.applied()
    }

    pub fn is_frozen(&self, id: CgroupId) -> bool {
        let write = self.cgroups.get(&id).and_then(|cgroup| cgroup.write(Control::Freeze));
        write.is_some_and(|write| {
            [write.applied(), write.outstanding().or(write.applied())] == [Some(&Setting::Freeze(true)); 2]
        })
    }

    /// `None` while a write that changes its own CPUs is outstanding.
    pub fn applied_cpuset(&self, id: CgroupId) -> Option<&Assignment> {
        let write = self.cgroups.get(&id)?.write(Control::Cpuset)?;
        let Setting::Cpuset(Some(applied)) = write.applied()? else { return None };
        let keeps_them = |setting: &Setting| matches!(setting, Setting::Cpuset(Some(next)) if next.own == applied.own);
        write.outstanding().is_none_or(keeps_them).then_some(applied)
    }

    pub fn applied_memory_high(&self, id: CgroupId) -> Option<u64> {
        if let Setting::Memory(bytes) = self.applied(id, Control::Memory)? { *bytes } else { None }
    }

    pub fn failures(&self, id: CgroupId) -> impl Iterator<Item = Failure> {
        self.cgroups.get(&id).into_iter().flat_map(|cgroup| &cgroup.writes).filter_map(|write| {
            Some(Failure { cause: write.failure()?.into(), change: write.wanted().control().name().into() })
        })
    }

    pub fn all_failures(&self) -> impl Iterator<Item = Failure> {
        self.unsettled.iter().flat_map(|&id| self.failures(id))
    }
}

impl Cgroup {
    fn write(&self, control: Control) -> Option<&Tracked<Setting>> {
        self.writes.iter().find(|write| write.wanted().control() == control)
    }

    fn want(&mut self, setting: Setting) {
        match self.writes.iter_mut().find(|write| write.wanted().control() == setting.control()) {
            Some(write) => write.want(setting),
            None => {
                self.writes.reserve_exact(1);
                self.writes.push(Tracked::new(setting));
            }
        }
    }

    /// One of slotguard's own, from a guess or an earlier job. The gate closes at that too.
    fn may_have_a_lower_cap(&self) -> bool {
        let wanted = self.quota.as_ref().map(|quota| quota.tasks.unwrap_or(u64::MAX));
        self.record.originals.own_task_limits.first().is_some_and(|&lowest| Some(lowest) < wanted)
    }

    fn open_gate(&mut self) {
        (self.openings, self.record.must_open_gate) = (self.openings + 1, true);
    }

    /// Nothing may run again before what must die is dead, or before its gate is open.
    fn holds_back(&self, setting: &Setting) -> bool {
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

    /// Whether anything is left to do.
    fn flush(&mut self, id: CgroupId, out: &mut Outbox) -> bool {
        for index in 0..self.writes.len() {
            if !self.holds_back(self.writes[index].wanted())
                && let Some(setting) = self.writes[index].take_due(out.now.uptime)
            {
                out.push(Effect::Write { cgroup: id, setting, originals: self.record.originals.clone() });
            }
        }
        self.writes.iter().any(|write| write.in_force_since().is_none())
    }

    /// What has been taken back, or done for good, is struck from the record.
    fn note_success(&mut self, setting: &Setting) {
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

    fn note_thaw(&mut self) {
        (self.record.frozen_at, self.record.is_suspended, self.thaw_wanted_since) = (None, false, None);
    }
}
