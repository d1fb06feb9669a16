use proptest::prelude::*;
use strum::VariantArray;

use super::{tests::job, *};
use crate::model::{Cause, Change, Grouping, Idle, LockWait, MainPeer, Peer, TimeUse, Topic};

/// An hour on four CPUs, with so many minutes of one CPU's computing, and so many of each cause.
fn spending(computing: f64, minutes: &[(Cause, f64)]) -> JobView {
    let mut job = job();
    job.request.cpus = Some(4);
    job.sample.cpu_seconds = Some(60.0 * computing);
    let seconds = minutes.iter().map(|&(cause, minutes)| (cause, 60.0 * minutes)).collect();
    JobView { idle: Some(Idle { sampled_seconds: 3600.0, seconds, ..Idle::default() }), ..job }
}

/// Serial, but for these minutes of waiting for each of some peers.
fn waiting_for(minutes: &[f64]) -> JobView {
    let waited: f64 = minutes.iter().sum();
    let mut job = spending(60.0 - waited, &[(Cause::Network, waited), (Cause::Unused, 0.75 * (60.0 - waited))]);
    let peer = |(minutes, port): (&f64, u16)| Peer {
        wait_seconds: Some(60.0 * minutes),
        ..Peer::at(([10, 0, 0, 7], port).into())
    };
    job.sample.network.peers = minutes.iter().zip(80..).map(peer).collect();
    job
}

fn percents(job: &JobView) -> String {
    let shown = time_spent(job).into_iter().filter(|time| time.share >= 0.005);
    shown.map(|time| format!("{} {:.0}", time.on.name(), 100.0 * time.share)).collect::<Vec<_>>().join(", ")
}

#[test]
fn samples_are_fitted_to_the_idle_time_and_what_they_lack_beyond_chance_is_unknown() {
    let split = |sleep, lock| percents(&spending(48.0, &[(Cause::Sleep, sleep), (Cause::Lock, lock)]));
    assert_eq!([split(36.0, 12.0), split(39.0, 13.0), split(33.0, 11.0)], ["computing 20, sleep 60, lock 20"; 3]);
    assert_eq!(split(18.0, 0.0), "computing 20, sleep 33, unknown 47");
    assert_eq!(
        percents(&spending(48.0, &[(Cause::Sleep, 45.0), (Cause::Unknown, 3.0)])),
        "computing 20, sleep 75, unknown 5"
    );
    assert_eq!(percents(&JobView { idle: None, ..spending(48.0, &[]) }), "computing 20, idle 80");
}

#[test]
fn threads_that_queue_for_their_own_jobs_cpus_do_not_hide_its_sleep() {
    let mut job = spending(120.0, &[(Cause::Sleep, 30.0)]);
    job.sample.pressure.cpu_seconds = Some(1800.0);
    assert_eq!(percents(&job), "computing 50, sleep 50");
    job.sample.cpu_seconds = Some(5400.0);
    assert_eq!(percents(&job), "computing 38, cpu_wait 12, sleep 50");
}

#[test]
fn a_wait_that_the_kernel_counts_once_has_all_the_cpus_that_it_left_idle() {
    let mut job = spending(60.0, &[(Cause::Storage, 30.0)]);
    job.sample.pressure.cpu_seconds = Some(1800.0);
    job.sample.pressure.io_seconds = Some(1800.0);
    assert_eq!(percents(&job), "computing 25, cpu_wait 25, disk_wait 50");
    job.sample.pressure.io_seconds = Some(360.0);
    assert_eq!(percents(&job), "computing 25, cpu_wait 25, disk_wait 10, unknown 40");
}

#[test]
fn suspension_is_a_share_of_the_whole_run_and_counts_once() {
    let suspended = |frozen: f64, sampled| {
        let job = spending(4.0 * (60.0 - sampled), &[(Cause::Suspended, sampled)]);
        percents(&JobView { suspended_seconds: Some(60.0 * frozen), ..job })
    };
    assert_eq!([suspended(15.0, 15.0), suspended(0.0, 15.0), suspended(6.0, 15.0)], ["computing 75, suspended 25"; 3]);
    assert_eq!(suspended(60.0, 60.0), "suspended 100");
}

#[test]
fn a_job_that_waited_for_a_server_is_told_so_and_not_to_ask_for_fewer_cpus() {
    let advice = |minutes: &[f64]| {
        of(&waiting_for(minutes)).into_iter().map(|piece| (piece.finding, piece.change)).collect::<Vec<_>>()
    };
    let waited = |peer, seconds| (Finding::WaitedForTheNetwork { peer, seconds }, None);
    let peer = MainPeer { socket: Some(([10, 0, 0, 7], 80).into()), wait_seconds: 2250.0, slow: false };
    assert_eq!(advice(&[37.5, 7.5]), [waited(Some(peer), 2700.0)]);
    assert_eq!(advice(&[15.0, 15.0]), [waited(None, 1800.0)]);
    let changes = |minutes| advice(&[minutes]).into_iter().map(|piece| piece.1).collect::<Vec<_>>();
    assert_eq!(
        [11.0, 15.0, 19.0].map(changes),
        [vec![Some(Change::Cpus(1))], vec![Some(Change::Cpus(1)), None], vec![None]]
    );
}

#[test]
fn a_job_that_uses_its_cpus_between_its_waits_keeps_them() {
    let job = spending(100.0, &[(Cause::Network, 15.0), (Cause::Unused, 20.0)]);
    assert!(of(&job).iter().all(|piece| piece.change.is_none()));
}

#[test]
fn only_a_lock_on_a_file_is_advised_on_and_a_sleeper_needs_no_more_cpus() {
    let topics = |job: &JobView| of(job).iter().map(|piece| piece.finding.topic()).collect::<Vec<_>>();
    let mut job = spending(1.0, &[(Cause::Lock, 59.0)]);
    assert_eq!([topics(&job), topics(&spending(1.0, &[(Cause::Sleep, 59.0)]))], [[Topic::Cpu]; 2]);
    job.idle.as_mut().unwrap().locks = vec![LockWait { file: "/home/db".into(), wait_seconds: 3500.0 }];
    assert_eq!(topics(&job), [Topic::Lock]);
}

#[test]
fn usage_sums_idle_core_hours_by_cause_and_by_peer() {
    let mut tally = Tally::new(Grouping::Owner);
    for (owner, minutes) in [("ada", &[15.0, 15.0][..]), ("ada", &[30.0, 0.0]), ("bob", &[0.0, 45.0])] {
        let mut job = waiting_for(minutes);
        job.identity.owner = Some(owner.into());
        tally.add(&job, &[]);
    }
    let rows = tally.rows();
    assert_eq!(rows[0].idle.idle_core_hours, [("network".into(), 4.0), ("unused".into(), 3.0)].into());
    let peers: Vec<_> = main_peers(rows.iter().map(|row| &row.idle))
        .iter()
        .map(|it| (it.peer.port(), it.jobs, it.wait_core_hours))
        .collect();
    assert_eq!(peers, [(81, 2, 4.0), (80, 2, 3.0)]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_shares_add_up_to_one_whatever_the_samples_say(
        computing in 0.0..300.0,
        minutes in proptest::collection::vec(0.0..90.0, 8),
        [stalled, frozen] in proptest::array::uniform2(0.0..3599.0),
    ) {
        let mut job = spending(computing, &Cause::VARIANTS.iter().copied().zip(minutes).collect::<Vec<_>>());
        job.sample.pressure.io_seconds = Some(stalled);
        job.suspended_seconds = Some(frozen);
        let spent = time_spent(&job);
        prop_assert!(spent.iter().all(|time| time.share >= 0.0 && time.on != TimeUse::Idle));
        prop_assert!((spent.iter().map(|time| time.share).sum::<f64>() - 1.0).abs() < 1e-9);
    }
}
