//! Which writes a cgroup gets, and in which order.

use super::{
    cgroups::{Cgroups, Suspension},
    plan::Quota,
};
use crate::core::{
    fixtures::*,
    record::{CgroupRecord, Vacancy},
};

const ID: CgroupId = CgroupId(1);
const TERMS: ForkGate = ForkGate {
    task_limit: 100,
    swarm_limit: None,
    is_armed: true,
    payloads: PayloadGate::Ignore,
    spared_share: 0,
    memory_limit_above: 0,
};
const FREEZE: Setting = Setting::Freeze(true);
const THAW: Setting = Setting::Freeze(false);

/// One open cgroup.
struct Rig {
    cgroups: Cgroups,
    out: Outbox,
}

impl Rig {
    fn new() -> Self {
        let mut rig = Self { cgroups: Cgroups::default(), out: outbox(START) };
        rig.cgroups.open(ID, "/job", &mut rig.out);
        rig.out.effects.clear();
        rig
    }

    fn frozen() -> Self {
        let mut rig = Self::new();
        rig.cgroups.freeze(ID, false, Suspension::Unlisted, at(START));
        assert_eq!(rig.settle(), [FREEZE]);
        rig
    }

    fn settle(&mut self) -> Vec<Setting> {
        settle(&mut self.cgroups, &mut self.out)
    }

    /// Returns the writes that are due at this second, and leaves them outstanding.
    fn send(&mut self, second: u64) -> Vec<Setting> {
        self.out.now = now(second);
        self.cgroups.retry().count();
        self.cgroups.flush(&mut self.out);
        let setting = |effect| if let Effect::Write { setting, .. } = effect { Some(setting) } else { None };
        self.out.effects.drain(..).filter_map(setting).collect()
    }

    fn finish(&mut self, setting: Setting) {
        self.cgroups.finish(ID, setting, Ok(()), &mut self.out);
    }

    fn set(&mut self, quota: Quota) {
        self.cgroups.set_quota(ID, quota, Some(300));
    }

    fn record(&self) -> &CgroupRecord {
        self.cgroups.record(ID).unwrap()
    }
}

fn tasks(limit: u64) -> Quota {
    Quota { tasks: Some(limit), ..Quota::default() }
}

fn cpus(own: &str, shared: &str) -> Quota {
    Quota { cpuset: Some(Assignment { own: ids(own), shared: ids(shared), mems: ids("0") }), ..Quota::default() }
}

fn gate(openings: u32) -> Setting {
    Setting::ForkGate { terms: TERMS, openings }
}

fn listed_as(is_suspended: bool, asked: u64) -> Suspension {
    Suspension::Listed { is_suspended, asked: Some(at(asked)) }
}

#[test]
fn a_limit_is_recorded_before_it_is_written_and_only_a_limit_that_was_set_is_lifted() {
    let mut rig = Rig::new();
    assert!(!rig.cgroups.is_settled(ID) && rig.cgroups.is_settled(CgroupId(2)));
    rig.set(Quota { memory_high: Some(4096), ..tasks(100) });
    assert_eq!((&rig.record().limits, rig.cgroups.is_settled(ID)), (&[Control::Tasks, Control::Memory].into(), false));
    assert_eq!(rig.settle(), [Setting::Tasks(Some(100)), Setting::Memory(Some(4096))]);
    assert_eq!((rig.cgroups.is_settled(ID), rig.cgroups.applied_memory_high(ID)), (true, Some(4096)));

    rig.set(Quota::default());
    assert_eq!(rig.settle(), [Setting::Tasks(None), Setting::Memory(None)]);
    assert_eq!((rig.record().limits.len(), rig.record().originals.clone()), (0, Originals::default()));
    assert_eq!(rig.cgroups.applied_memory_high(ID), None);
}

#[test]
fn the_first_weight_is_remembered_for_as_long_as_slotguards_own_is_in_force() {
    let none = CpuLimits::default();
    for (cpu, remembered) in [
        (CpuLimits { weight: Some(50), ..none }, Some(300)),
        (CpuLimits { idle: true, ..none }, Some(300)),
        (CpuLimits { cap: Some(1.0), ..none }, None),
    ] {
        let mut rig = Rig::new();
        let weights = [Quota { cpu, ..tasks(100) }, Quota { cpu, ..Quota::default() }, Quota::default()].map(|quota| {
            rig.set(quota);
            rig.settle();
            rig.record().originals.weight
        });
        assert_eq!(weights, [remembered, remembered, None]);
    }
}

#[test]
fn a_gate_counts_only_once_no_lower_task_limit_can_trip_it_and_is_then_opened() {
    let mut rig = Rig::new();
    rig.set(tasks(100));
    assert_eq!(rig.cgroups.set_gate(ID, TERMS), None);
    rig.settle();
    assert_eq!(rig.cgroups.set_gate(ID, TERMS), Some(at(START)));

    rig.set(tasks(50));
    assert_eq!(rig.cgroups.set_gate(ID, TERMS), Some(at(START)));
    assert_eq!((rig.settle(), rig.record().must_open_gate), (vec![Setting::Tasks(Some(50))], false));

    rig.set(tasks(200));
    assert_eq!(rig.cgroups.set_gate(ID, TERMS), None);
    assert_eq!((rig.settle(), rig.record().must_open_gate), (vec![Setting::Tasks(Some(200))], true));
    assert_eq!(rig.cgroups.set_gate(ID, TERMS), None);
    assert_eq!((rig.settle(), rig.record().must_open_gate), (vec![gate(1)], false));
}

#[test]
fn an_opening_of_the_gate_is_not_met_by_an_earlier_write_and_a_vacant_cgroup_has_no_gate() {
    let mut rig = Rig::new();
    rig.set(tasks(100));
    rig.cgroups.set_gate(ID, TERMS);
    let sent = rig.send(START);
    rig.cgroups.open_gate(ID);
    sent.into_iter().for_each(|setting| rig.finish(setting));
    assert!(rig.record().must_open_gate);

    rig.cgroups.set_gate(ID, TERMS);
    rig.cgroups.set_vacancy(ID, Some(Vacancy::default()));
    rig.set(Quota::default());
    assert_eq!((rig.settle(), rig.record().must_open_gate), (vec![Setting::Tasks(None)], false));
    assert_eq!(rig.cgroups.vacant().collect::<Vec<_>>(), [ID]);
    assert_eq!((rig.cgroups.set_vacancy(ID, None), rig.cgroups.vacant().count()), (Some(Vacancy::default()), 0));
}

#[test]
fn stopped_processes_go_on_only_behind_a_gate_that_is_set_and_never_into_a_freeze() {
    let mut rig = Rig::new();
    rig.set(Quota::default());
    rig.cgroups.continue_stopped(ID);
    assert_eq!((rig.settle(), rig.cgroups.is_settled(ID)), (vec![], true));
    rig.cgroups.set_gate(ID, TERMS);
    assert_eq!(rig.settle(), [gate(0), Setting::Continue]);

    rig.cgroups.freeze(ID, false, Suspension::Unlisted, at(START));
    rig.cgroups.continue_stopped(ID);
    assert_eq!(rig.settle(), [FREEZE]);
    rig.cgroups.thaw(ID, Suspension::Unlisted, at(START));
    assert_eq!(rig.settle(), [THAW, Setting::Continue]);
}

#[test]
fn a_signal_to_continue_is_sent_again_if_the_gate_opens_while_one_is_under_way() {
    let mut rig = Rig::new();
    rig.set(tasks(100));
    rig.settle();
    rig.cgroups.set_vacancy(ID, Some(Vacancy::default()));
    rig.cgroups.continue_stopped(ID);
    assert_eq!(rig.send(START), [Setting::Continue]);
    rig.cgroups.continue_stopped(ID);
    rig.finish(Setting::Continue);
    assert_eq!(rig.settle(), [Setting::Continue]);
}

#[test]
fn an_earlier_jobs_frozen_processes_die_before_anything_runs_again_even_across_a_restart() {
    for (confirmed_at, killed_until) in [(5, 5), (15, START)] {
        let mut rig = Rig::frozen();
        rig.cgroups.pass_on(ID, Some(at(confirmed_at)));
        rig.cgroups.set_vacancy(ID, Some(Vacancy::default()));
        let mut next = Rig { cgroups: Cgroups::default(), out: outbox(START) };
        next.cgroups.recover(ID, rig.record().clone(), &mut next.out);

        rig.cgroups.continue_stopped(ID);
        for mut rig in [rig, next] {
            let kill = Setting::KillOlder(at(killed_until));
            rig.cgroups.signal(ID, None, false);
            rig.cgroups.thaw(ID, Suspension::Unlisted, at(START));
            assert_eq!(rig.send(START), std::slice::from_ref(&kill));
            rig.finish(kill);
            let rest = rig.settle();
            assert!(rest.len() == 2 && rest.contains(&THAW) && rest.contains(&Setting::Continue), "{rest:?}");
            assert_eq!((rig.record().kill_older, rig.cgroups.may_be_frozen(ID)), (None, false));
        }
    }
}

#[test]
fn nothing_that_was_meant_for_a_job_reaches_the_next_one() {
    let mut rig = Rig::new();
    rig.set(Quota::default());
    rig.cgroups.signal(ID, Some(Setting::Kill), true);
    rig.cgroups.kill_payload(ID, Some(CgroupId(7)));
    rig.cgroups.pass_on(ID, Some(at(START)));
    assert_eq!((rig.settle(), rig.cgroups.quota(ID), rig.record().must_open_gate), (vec![], None, true));

    let mut rig = Rig::frozen();
    rig.set(tasks(100));
    rig.cgroups.thaw(ID, Suspension::Unlisted, at(START));
    rig.cgroups.set_vacancy(ID, None);
    assert_eq!(rig.settle(), [Setting::Tasks(Some(100))], "the thaw is decided again");
}

#[test]
fn a_thaw_waits_ten_seconds_for_a_fresh_answer_and_never_resumes_a_suspended_job() {
    let mut rig = Rig::frozen();
    let mut thaw = |suspension, second| (rig.cgroups.thaw(ID, suspension, at(second)), rig.settle());
    assert_eq!(thaw(listed_as(false, 19), 20), (true, vec![]));
    assert_eq!(thaw(listed_as(true, 20), 21), (false, vec![]));
    assert_eq!(thaw(listed_as(false, 19), 29), (true, vec![]));
    assert_eq!(thaw(listed_as(false, 19), 30), (true, vec![THAW]));

    let mut rig = Rig::frozen();
    rig.set(tasks(100));
    rig.cgroups.thaw(ID, listed_as(true, 20), at(20));
    assert_eq!((rig.settle(), rig.cgroups.may_be_frozen(ID)), (vec![Setting::Tasks(Some(100))], true));
    assert_eq!((rig.cgroups.thaw(ID, listed_as(false, 20), at(20)), rig.settle()), (false, vec![THAW]));
}

#[test]
fn without_a_listing_a_cgroup_that_was_frozen_first_by_someone_else_is_left_frozen() {
    for (readings, writes) in [([true, true], vec![]), ([false, true], vec![THAW]), ([true, false], vec![THAW])] {
        let mut rig = Rig::new();
        readings.into_iter().for_each(|is_frozen| rig.cgroups.freeze(ID, is_frozen, Suspension::Unlisted, at(START)));
        rig.settle();
        rig.cgroups.thaw(ID, Suspension::Unlisted, at(START));
        assert_eq!((rig.settle(), rig.cgroups.may_be_frozen(ID)), (writes, false));
    }
}

#[test]
fn a_signal_replaces_the_last_and_is_repeated_only_if_asked() {
    let mut rig = Rig::new();
    rig.set(tasks(100));
    rig.settle();
    let mut signal = |signal, is_repeated, second| {
        rig.out.now = now(second);
        rig.cgroups.signal(ID, signal, is_repeated);
        rig.settle()
    };
    assert_eq!(signal(Some(Setting::Terminate), false, 10), [Setting::Terminate]);
    assert_eq!(signal(Some(Setting::Terminate), false, 20), []);
    assert_eq!(signal(Some(Setting::Kill), true, 20), [Setting::Kill]);
    assert_eq!(signal(Some(Setting::Kill), true, 20), []);
    assert_eq!(signal(Some(Setting::Kill), true, 21), [Setting::Kill]);
    assert_eq!(signal(Some(Setting::Terminate), false, 30), [Setting::Terminate]);

    for unsent in [Setting::Kill, Setting::KillOlder(at(5))] {
        rig.cgroups.signal(ID, Some(unsent), false);
        rig.cgroups.signal(ID, None, false);
        assert_eq!(rig.settle(), []);
    }
}

#[test]
fn a_payload_counts_as_killed_from_the_write_until_its_withdrawal() {
    let (mut rig, payload) = (Rig::new(), CgroupId(7));
    let killed = |rig: &Rig| [payload, CgroupId(8)].map(|payload| rig.cgroups.has_killed_payload(ID, payload));
    rig.cgroups.kill_payload(ID, Some(payload));
    assert_eq!(killed(&rig), [false, false]);
    rig.settle();
    assert_eq!(killed(&rig), [true, false]);
    rig.cgroups.kill_payload(ID, None);
    assert_eq!(killed(&rig), [false, false]);
}

#[test]
fn a_write_is_made_again_only_if_a_later_full_reading_shows_it_undone() {
    let written_again = |change: fn(&mut Reading)| {
        let mut rig = Rig::frozen();
        rig.set(Quota { tasks: Some(100), ..cpus("0", "1") });
        rig.settle();
        let mut reading = Reading { depth: Depth::Everything, ..reading(START, Occupancy::Populated) };
        reading.sample.forks.limit = Some(100);
        reading.sample.numa.cpus = Some(ids("0-1"));
        reading.sample.details.is_frozen = true;
        change(&mut reading);
        rig.cgroups.repeat_undone_writes(ID, &reading);
        rig.send(START + 1).iter().map(Setting::control).collect::<Vec<_>>()
    };
    assert_eq!(written_again(|_| {}), []);
    assert_eq!(written_again(|reading| reading.sample.forks.limit = Some(99)), []);
    assert_eq!(written_again(|reading| reading.sample.forks.limit = Some(101)), [Control::Tasks]);
    assert_eq!(written_again(|reading| reading.sample.forks.limit = None), [Control::Tasks]);
    assert_eq!(written_again(|reading| reading.sample.numa.cpus = Some(ids("0-2"))), [Control::Cpuset]);
    assert_eq!(written_again(|reading| reading.sample.details.is_frozen = false), [Control::Freeze]);
    assert_eq!(
        written_again(|reading| *reading = Reading { at: at(START), depth: Depth::Usage, ..Reading::default() }),
        []
    );
    assert_eq!(written_again(|reading| *reading = Reading { depth: Depth::SetUp, ..Reading::default() }), []);
}

#[test]
fn a_failure_is_logged_once_is_shown_while_it_lasts_and_holds_up_no_answer() {
    let (mut rig, limit) = (Rig::new(), Setting::Tasks(Some(100)));
    rig.set(tasks(100));
    let tries = [(10, Err("busy".to_owned())), (11, Err("busy".into())), (13, Ok(()))].map(|(second, result)| {
        assert_eq!(rig.send(second), std::slice::from_ref(&limit));
        rig.cgroups.finish(ID, limit.clone(), result, &mut rig.out);
        rig.cgroups.flush(&mut rig.out);
        let level = |effect| if let Effect::Log { level, .. } = effect { Some(level) } else { None };
        assert!(rig.cgroups.is_settled(ID));
        (rig.out.effects.pop().and_then(level), rig.cgroups.all_failures().count(), rig.cgroups.retry().count())
    });
    assert_eq!(tries, [(Some(Level::Warning), 1, 1), (None, 1, 1), (Some(Level::Info), 0, 0)]);
}

#[test]
fn a_state_is_not_shown_while_a_write_that_changes_it_is_under_way() {
    let mut rig = Rig::frozen();
    assert!(rig.cgroups.is_frozen(ID) && !Rig::new().cgroups.is_frozen(ID));
    rig.set(cpus("0", ""));
    rig.settle();
    rig.cgroups.thaw(ID, Suspension::Unlisted, at(START));
    rig.set(cpus("0", "1"));
    let sent = rig.send(START);
    assert_eq!((rig.cgroups.is_frozen(ID), rig.cgroups.applied_cpuset(ID)), (false, cpus("0", "").cpuset.as_ref()));

    sent.into_iter().for_each(|setting| rig.finish(setting));
    rig.set(cpus("2", ""));
    rig.send(START);
    assert_eq!(rig.cgroups.applied_cpuset(ID), None);
}

#[test]
fn a_release_kills_lifts_continues_and_thaws_in_that_order_but_resumes_no_suspended_job() {
    let undoing = |frozen_at, is_suspended| {
        let (limits, kill_older) = ([Control::Tasks].into(), Some(at(5)));
        CgroupRecord { limits, kill_older, frozen_at, is_suspended, ..CgroupRecord::default() }
            .undoing()
            .collect::<Vec<_>>()
    };
    let all = [Setting::KillOlder(at(5)), Setting::Tasks(None), Setting::Continue, THAW];
    assert_eq!(undoing(Some(at(1)), false), all);
    assert_eq!([undoing(Some(at(1)), true), undoing(None, false)], [&all[..3]; 2]);
}
