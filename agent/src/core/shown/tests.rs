//! What a snapshot says of jobs and of the node.

use super::{job_view, publisher::Publisher, snapshot};
use crate::core::{fixtures::*, job::FollowedScratch};

fn shown(state: &State) -> Vec<(String, JobState)> {
    snapshot::of(state).jobs.iter().map(|job| (job.identity.id.clone().unwrap_or_default(), job.state)).collect()
}

fn view(state: &State) -> JobView {
    job_view::of(state, state.jobs.get(JobKey(1)).unwrap())
}

fn gaps(state: &State) -> Vec<GapKind> {
    view(state).gaps.iter().map(|gap| gap.kind).collect()
}

fn status(probe: Probe, is_up: bool) -> ProbeStatus {
    ProbeStatus { probe, failure: (!is_up).then(|| "refused".into()) }
}

#[test]
fn a_job_is_shown_once_it_is_read_and_either_named_or_ten_seconds_old() {
    let count = |job, second| shown(&node_with("", second, [job])).len();
    let unread = |mut job: Job| (job.members = vec![unread_member(1)], job).1;
    assert_eq!([count(job(1), 10), count(unnamed(1), 20), count(unnamed(1), 21)], [1, 0, 1]);
    assert_eq!(
        [count(unread(job(1)), 21), count(unread(unnamed(1)), 21), count(job_in(1, Phase::Starting), 21)],
        [0; 3]
    );

    let mut nameless = job_in(2, Phase::EmptyUnnamed { since: at(20) });
    nameless.phase = Phase::Ended { at: at(20) };
    assert_eq!(
        shown(&node_with("", 21, [job_in(1, Phase::Ended { at: at(20) }), nameless])),
        [("1.0".into(), JobState::Ended)]
    );
}

#[test]
fn a_job_with_no_cgroup_is_shown_until_a_known_job_has_its_slot() {
    let is_shown_beside = |reuses_cgroups, change: fn(&mut Job)| {
        let mut next = job_with(2, |job| job.spec.identity.slot = spec(1).identity.slot);
        change(&mut next);
        let mut state = node_with("", 20, [job_in(1, Phase::Empty { since: at(19) }), next]);
        state.jobs.get_mut(JobKey(1)).unwrap().abilities.reuses_cgroups = reuses_cgroups;
        shown(&state).contains(&("1.0".into(), JobState::Running))
    };
    assert_eq!([is_shown_beside(true, |_| {}), is_shown_beside(false, |_| {})], [false, true]);
    let differences: [fn(&mut Job); 3] = [
        |next| next.spec = spec(2),
        |next| next.spec.identity.source = Source::Pattern,
        |next| next.past.named_at = None,
    ];
    assert_eq!(differences.map(|difference| is_shown_beside(true, difference)), [true; 3]);
}

#[test]
fn a_listed_job_is_unguarded_only_if_no_cgroup_that_has_run_could_be_its() {
    let mut unused = unnamed(3);
    unused.past.began = None;
    let mut state = node_with("", 15, [job(1), unnamed(2), unused]);
    let own_gap = GapKind::Cgroup.because("the scheduler's own cause", "");
    let gaps = vec![GapKind::Eviction.because("", ""), own_gap.clone()];
    let running = [listed(1), listed(2), Listed { gaps, ..listed(3) }];
    [14, 15].into_iter().for_each(|second| state.listings.insert(listing(second, running.clone())));
    assert_eq!(shown(&state), [("1.0".into(), JobState::Running), ("3.0".into(), JobState::Unguarded)]);
    let unguarded = &snapshot::of(&state).jobs[1];
    assert_eq!((&unguarded.gaps, &unguarded.request), (&vec![own_gap], &spec(3).request));
}

#[test]
fn free_cpus_are_known_only_while_every_job_with_a_process_has_its_own() {
    let free = |keys, live| {
        let state = node_with(keys, 20, [job_with(1, |job| job.sample.forks.live = Some(live))]);
        snapshot::of(&state).node.domains[0].free_cpus
    };
    assert_eq!([free("", 0), free("", 1), free("placement.enabled = false", 0)], [Some(4), None, None]);
}

#[test]
fn the_node_sums_up_its_running_jobs() {
    let unprobed = |number, began| {
        job_with(number, |job| {
            read(job, 11, |reading| reading.is_registered = false);
            job.past.began = began;
            job.spec.request.disk_bytes = Some(100);
            job.sample.disk.bytes = Some(30);
        })
    };
    let mut ended = job_in(4, Phase::Ended { at: at(19) });
    ended.spec.request.disk_bytes = Some(100);
    let mut state = node_with("", 20, [unprobed(1, Some(at(10))), unprobed(2, None), job(3), ended]);
    state.node.readings.scratch_free_bytes = Some(1000);
    assert_eq!(snapshot::of(&state).node.unprobed_jobs, 0);
    state.node.probes = vec![status(Probe::Jobs, true)];
    let node = snapshot::of(&state).node;
    assert_eq!((node.unprobed_jobs, node.unreserved_scratch_bytes), (1, Some(860)));
}

#[test]
fn a_failure_is_shown_once_for_each_kind_of_change_and_watch_mode_never_closes_the_node() {
    let mut state = node_with("gate.hung_jobs = 1", 20, [job(1), job(2)]);
    for (cgroup, setting) in [(1, Setting::Kill), (2, Setting::Kill), (2, Setting::KillPayload(CgroupId(7)))] {
        match setting {
            Setting::KillPayload(payload) => state.cgroups.kill_payload(CgroupId(cgroup), Some(payload)),
            _ => state.cgroups.signal(CgroupId(cgroup), Some(setting.clone()), false),
        }
        state.cgroups.finish(CgroupId(cgroup), setting, Err("busy".into()), &mut state.out);
    }
    state.tally.hangs.note_hang(20);
    let node = snapshot::of(&state).node;
    let changes: Vec<_> = node.failures.iter().map(|failure| &*failure.change).collect();
    assert_eq!((changes, gaps(&state), node.closed), (vec!["kill", "kill_payload"], vec![GapKind::Limits], true));
    state.config = Config::parse("gate.hung_jobs = 1").unwrap().into();
    assert!(!snapshot::of(&state).node.closed);
}

#[test]
fn a_probe_that_is_down_or_full_is_a_gap_unless_the_site_has_turned_it_off() {
    let has_a_gap = |keys, is_registered, probes: &[ProbeStatus]| {
        let mut state =
            node_with(keys, 20, [job_with(1, |job| read(job, 11, |reading| reading.is_registered = is_registered))]);
        state.node.probes = probes.into();
        gaps(&state) == [GapKind::Counts]
    };
    assert!(has_a_gap("", true, &[status(Probe::Io, false)]) && has_a_gap("", false, &[status(Probe::Jobs, true)]));
    assert!(!has_a_gap("probes.disable = ['io']", true, &[status(Probe::Io, false)]));
    assert!(!has_a_gap("", true, &[status(Probe::Jobs, true), status(Probe::Io, true), status(Probe::Numa, false)]));
    assert!(!has_a_gap("", false, &[status(Probe::Jobs, false), status(Probe::Io, true)]));
}

#[test]
fn a_missing_name_or_scratch_is_a_gap_and_a_late_eviction_only_in_enforce_mode() {
    let measured = |method, second| {
        let mut job = job_with(1, |job| job.sample.disk.method = method);
        let (cgroup, scratch) = (CgroupId(1), Scratch::AskScheduler);
        job.scratch = Some(FollowedScratch {
            cgroup,
            scratch,
            since: at(10),
            limit_bytes: None,
            earlier_walks: 0,
            earlier_drift_bytes: 0,
        });
        gaps(&node_with("", second, [job]))
    };
    assert_eq!(
        [measured(None, 40), measured(None, 41), measured(Some(DiskMethod::Events), 41)],
        [vec![], vec![GapKind::Disk], vec![]]
    );
    assert_eq!(gaps(&node_with("", 20, [unnamed(1)])), [GapKind::Name]);

    let mut state = node_with("", 20, [job_with(1, |job| job.spec.pinned_by_scheduler = true)]);
    let of_its_scheduler = [GapKind::Eviction, GapKind::Disk].map(|kind| kind.because("", "")).into();
    state.listings.insert(listing(20, [Listed { gaps: of_its_scheduler, ..listed(1) }]));
    assert_eq!(gaps(&state), [GapKind::Eviction, GapKind::Disk, GapKind::Cpus]);
    state.config = Config::default().into();
    assert_eq!(gaps(&state), [GapKind::Disk]);
}

#[test]
fn a_jobs_time_runs_from_its_first_process_or_if_adopted_from_its_schedulers_start() {
    let view_of = |change: fn(&mut Job)| {
        let mut job = job_with(1, change);
        read(&mut job, 30, |reading| reading.sample.details.crashes = Some(1));
        let view = view(&node_with("", 35, [job]));
        assert_eq!(view.sample.details, Details::default());
        (view.run_seconds, view.sample.io.lower_bound)
    };
    assert_eq!(
        [view_of(|_| {}), view_of(|job| job.past.began = Some(at(16)))],
        [(Some(20.0), false), (Some(15.0), false)]
    );
    let adopted = |job: &mut Job| {
        job.past.is_adopted = true;
        job.spec.identity.started_at = Some(EPOCH + 2);
    };
    assert_eq!(view_of(adopted), (Some(28.0), true));
}

#[test]
fn a_jobs_last_cpus_are_shown_only_with_its_end_and_nothing_is_overdue_without_a_process() {
    let view_in = |phase| {
        let mut job = job_in(1, phase);
        job.last_cpus = Some(ids("3"));
        job.eviction.is_overdue = true;
        let view = view(&node_with("", 20, [job]));
        (view.placed, view.own_cpus, view.eviction_overdue)
    };
    let phases = [Phase::Running, Phase::Empty { since: at(19) }, Phase::Ended { at: at(19) }];
    assert_eq!(phases.map(view_in), [(false, None, true), (false, None, false), (true, Some(ids("3")), false)]);
}

#[test]
fn changes_wait_a_fifth_of_a_second_after_a_snapshot_and_only_news_is_counted() {
    let mut publisher = Publisher::default();
    assert_eq!((publisher.due_at(), publisher.begin(at(1))), (None, false));
    publisher.note_change();
    assert_eq!((publisher.due_at(), publisher.changes()), (Some(Duration::ZERO), 0));
    publisher.publish_now();
    assert_eq!((publisher.begin(at(1)), publisher.due_at(), publisher.begin(at(1))), (true, None, false));
    (0..2).for_each(|_| publisher.note_news());
    assert_eq!((publisher.due_at(), publisher.changes()), (Some(Duration::from_millis(1200)), 2));
}
