//! Takes each cgroup from how it stands to how it should, whether or not a job is in it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{cgroup::Cgroup, plan::Quota};
use crate::{
    core::{
        messages::{Effect, Level, Outbox, Tracked},
        record::{CgroupRecord, Vacancy},
    },
    model::{Assignment, CgroupId, Control, Depth, Failure, ForkGate, Reading, Setting},
};

/// A scheduler that has not said by then whether a job is suspended is taken at its last word.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// Whether someone else wants a cgroup frozen. slotguard, the scheduler and the admin all share its one freezer.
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
    /// The cgroups that have changed in this step.
    changed: BTreeSet<CgroupId>,
    /// The cgroups with a write that is outstanding, failed or held back.
    unsettled: BTreeSet<CgroupId>,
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
            // The earlier agent may have died between opening the gate and continuing the stopped processes.
            cgroup.want(Setting::Continue);
            record.kill_older.into_iter().for_each(|time| cgroup.want(Setting::KillOlder(time)));
            cgroup.openings = record.must_open_gate.into();
            cgroup.record = record;
        });
    }

    /// Forgets a cgroup that has been removed.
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

    /// Clears what was meant for the job that has left the cgroup, so that nothing of it holds for the next job. In a
    /// frozen cgroup, the processes that were surely the old job's at `confirmed_at` are killed before the thaw.
    pub fn pass_on(&mut self, id: CgroupId, confirmed_at: Option<Duration>) {
        self.open_gate(id);
        self.signal(id, None, false);
        self.kill_payload(id, None);
        self.change(id, |cgroup| {
            cgroup.quota = None;
            cgroup.record.is_suspended = false;
            if let Some((frozen_at, confirmed_at)) = cgroup.record.frozen_at.zip(confirmed_at) {
                let time = *cgroup.record.kill_older.insert(frozen_at.min(confirmed_at));
                cgroup.want(Setting::KillOlder(time));
            }
        });
    }

    /// Marks the cgroup as vacant, or with `None` as taken by a job. Returns the earlier vacancy.
    pub fn set_vacancy(&mut self, id: CgroupId, vacancy: Option<Vacancy>) -> Option<Vacancy> {
        self.change(id, |cgroup| {
            if vacancy.is_some() {
                // The probes drop the gate together with the counts.
                cgroup.writes.retain(|write| write.wanted().control() != Control::ForkGate);
                cgroup.openings = 0;
                cgroup.record.must_open_gate = false;
            } else {
                // The new job may be suspended, so a thaw that is still pending must be decided again.
                cgroup.writes.retain(|write| *write.wanted() != Setting::Freeze(false));
                cgroup.thaw_wanted_since = None;
            }
            std::mem::replace(&mut cgroup.record.vacancy, vacancy)
        })?
    }

    /// `weight` is the cgroup's `cpu.weight` as last read, which is put back when slotguard's own is lifted.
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

    /// Requests these gate settings. Returns when they took effect, or `None` while they are pending or an older, lower
    /// `pids.max` could trip the gate.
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

    /// Has the next [`Self::set_gate`] open the gate, even if its terms stay the same.
    pub fn open_gate(&mut self, id: CgroupId) {
        self.change(id, Cgroup::open_gate);
    }

    pub fn continue_stopped(&mut self, id: CgroupId) {
        self.change(id, |cgroup| {
            cgroup.writes.iter_mut().filter(|write| *write.wanted() == Setting::Continue).for_each(Tracked::renew);
            cgroup.want(Setting::Continue);
        });
    }

    /// `is_frozen` is what the cgroup's last reading says.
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

    /// Undoes slotguard's own freeze, and nobody else's. Returns true if the thaw waits for the scheduler's answer.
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
            // Whoever froze the cgroup first will thaw it, and no listing will tell when.
            if is_suspended && matches!(suspension, Suspension::Unlisted) {
                cgroup.note_thaw();
            }
            must_ask
        };
        self.change(id, thaw) == Some(true)
    }

    /// Whether slotguard may have frozen the cgroup.
    pub fn may_be_frozen(&self, id: CgroupId) -> bool {
        self.record(id).is_some_and(|record| record.frozen_at.is_some())
    }

    /// Sends the signal, again and again if `is_repeated`. `None` withdraws a signal that has not been sent yet.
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

    /// Kills the payload. `None` withdraws the last such kill.
    pub fn kill_payload(&mut self, id: CgroupId, payload: Option<CgroupId>) {
        self.change(id, |cgroup| match payload {
            Some(payload) => cgroup.want(Setting::KillPayload(payload)),
            None => cgroup.writes.retain(|write| write.wanted().control() != Control::KillPayload),
        });
    }

    pub fn has_killed_payload(&self, id: CgroupId, payload: CgroupId) -> bool {
        self.applied(id, Control::KillPayload) == Some(&Setting::KillPayload(payload))
    }

    /// Writes again what the reading shows to have been undone. systemd rewrites a unit's task limit and CPUs, and a
    /// scheduler thaws a job that it resumes.
    pub fn repeat_undone_writes(&mut self, id: CgroupId, reading: &Reading) {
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

    /// Has the writes that have failed or not come back looked at again. Returns their cgroups.
    pub fn retry(&mut self) -> impl Iterator<Item = CgroupId> {
        self.changed.extend(&self.unsettled);
        self.unsettled.iter().copied()
    }

    /// Sends the writes that are due, and returns the cgroups whose records may have changed.
    pub fn flush(&mut self, out: &mut Outbox) -> BTreeSet<CgroupId> {
        for &id in &self.changed {
            let is_unsettled = self.cgroups.get_mut(&id).is_some_and(|cgroup| cgroup.flush(id, out));
            _ = if is_unsettled { self.unsettled.insert(id) } else { self.unsettled.remove(&id) };
        }
        std::mem::take(&mut self.changed)
    }

    /// Whether each write that was decided has been tried.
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

    /// The cpuset that is in force. `None` while a write that changes the job's own CPUs is outstanding.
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
