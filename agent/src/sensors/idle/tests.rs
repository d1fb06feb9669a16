use libc::*;
use proptest::prelude::*;
use slotguard_common::{ListedFile, ListedThread, file_flags::*, file_kind, thread_flags};

use super::{Thread, moment, waits::Awaited};
use crate::model::Cause::{self, *};

/// Every thread is this old.
const NOW: u64 = 100_000_000_000;

/// A process's first thread, which has done a little work, asleep in this call.
fn asleep(process: u32, call: i64, arguments: &[u64]) -> Thread {
    let arguments = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    let listed = ListedThread {
        state: 1,
        id: process,
        process,
        call,
        arguments,
        cpu_nanoseconds: NOW / 1000,
        ..ListedThread::default()
    };
    Thread { listed, files: Vec::new() }
}

trait Build {
    fn but(self, change: impl FnOnce(&mut ListedThread)) -> Self;
    fn with(self, file: ListedFile) -> Self;
    fn helper(self) -> Self;
    fn worker(self) -> Self;
}

impl Build for Thread {
    fn but(mut self, change: impl FnOnce(&mut ListedThread)) -> Self {
        change(&mut self.listed);
        self
    }

    fn with(mut self, file: ListedFile) -> Self {
        self.files.push(file);
        self
    }

    fn helper(self) -> Self {
        self.but(|thread| thread.id += 100).but(|thread| thread.cpu_nanoseconds = 1)
    }

    fn worker(self) -> Self {
        self.but(|thread| thread.cpu_nanoseconds = NOW / 2)
    }
}

fn running(process: u32) -> Thread {
    asleep(process, 0, &[]).worker().but(|thread| thread.state = 0)
}

fn sleeping(process: u32) -> Thread {
    asleep(process, SYS_clock_nanosleep, &[])
}

fn parent(process: u32) -> Thread {
    asleep(process, SYS_wait4, &[])
}

fn on_a_condition(process: u32) -> Thread {
    asleep(process, SYS_futex, &[1, FUTEX_WAIT_BITSET as u64])
}

fn reading(process: u32, file: ListedFile) -> Thread {
    asleep(process, SYS_read, &[file.descriptor.into()]).with(file)
}

fn pipe(descriptor: u32, flags: u16) -> ListedFile {
    ListedFile { descriptor, kind: file_kind::PIPE, flags, identity: 77, ..ListedFile::default() }
}

fn connection(peer_port: u16, flags: u16) -> ListedFile {
    let label = std::net::Ipv4Addr::new(10, 0, 0, 7).to_ipv6_mapped().octets();
    ListedFile {
        descriptor: 3,
        kind: file_kind::NETWORK,
        flags: flags | READABLE,
        own_port: 5000,
        peer_port,
        label,
        ..ListedFile::default()
    }
}

fn named(kind: u16, name: &str, flags: u16) -> ListedFile {
    let label = std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0));
    ListedFile { descriptor: 3, kind, flags, label, ..ListedFile::default() }
}

/// Each cause with its CPUs, of four.
fn causes(threads: &[Thread]) -> Vec<(Cause, f64)> {
    let mut sums = std::collections::BTreeMap::new();
    moment::of(threads, 4, NOW)
        .shares
        .iter()
        .for_each(|&(cause, _, share)| *sums.entry(cause).or_default() += 4.0 * share);
    sums.into_iter().collect()
}

#[track_caller]
fn is_held_up_by(cause: Cause, threads: &[Thread]) {
    assert_eq!(causes(threads), [(cause, 4.0)]);
}

#[test]
fn parents_idle_workers_and_later_stages_explain_nothing() {
    let producer = |thread: Thread| thread.with(pipe(1, WRITABLE));
    is_held_up_by(Sleep, &[parent(1), producer(sleeping(2)), reading(3, pipe(0, READABLE))]);
    is_held_up_by(Sleep, &[on_a_condition(1), on_a_condition(1).helper(), sleeping(1).helper()]);
    is_held_up_by(Network, &[parent(1), producer(reading(2, connection(80, 0))), reading(3, pipe(0, READABLE))]);
    let in_vfork = asleep(1, SYS_clone, &[]).but(|thread| thread.state = 0x102);
    is_held_up_by(Sleep, &[in_vfork, sleeping(2)]);
    is_held_up_by(Sleep, &[asleep(1, SYS_ppoll, &[9, 1]), sleeping(2).but(|thread| thread.parent = 1)]);
}

#[test]
fn a_heartbeat_or_a_listener_is_not_what_holds_a_job_up() {
    let listener = || asleep(9, SYS_accept4, &[3]).with(connection(0, 0));
    let locking = asleep(1, SYS_flock, &[3]).with(named(file_kind::STORED, "db", 0));
    for (cause, thread) in
        [(Network, reading(1, connection(80, 0))), (Lock, locking), (Pipe, reading(1, pipe(0, READABLE)))]
    {
        is_held_up_by(cause, &[thread, sleeping(2), sleeping(1).helper(), listener()]);
    }
    is_held_up_by(Sleep, &[sleeping(1), reading(1, connection(80, 0)).helper(), listener()]);
    is_held_up_by(Network, &[sleeping(1), reading(1, connection(80, IN_MID_EXCHANGE)).helper()]);
    is_held_up_by(Network, &[parent(1), listener()]);
    is_held_up_by(Storage, &[sleeping(1).but(|thread| thread.state = 2), reading(2, connection(80, IN_MID_EXCHANGE))]);
}

#[test]
fn beside_a_running_thread_only_a_wait_that_keeps_another_from_work_explains_a_cpu() {
    let beside = |thread: Thread| causes(&[running(1).with(pipe(1, WRITABLE)), thread]);
    let mutex = asleep(1, SYS_futex, &[1, FUTEX_WAIT as u64, 2]).helper();
    for idle in [
        parent(2),
        on_a_condition(1).helper().worker(),
        sleeping(1).helper(),
        reading(2, pipe(0, READABLE)),
        reading(2, pipe(5, READABLE)).worker(),
        reading(2, connection(80, 0)),
    ] {
        assert_eq!(beside(idle), [(Unused, 3.0)]);
    }
    for (cause, thread) in [
        (Sleep, sleeping(2)),
        (Sleep, sleeping(1).helper().worker()),
        (Pipe, reading(2, pipe(0, READABLE)).worker()),
        (Network, reading(2, connection(80, IN_MID_EXCHANGE))),
        (Lock, mutex),
        (Storage, sleeping(2).but(|thread| thread.state = 2)),
        (Storage, reading(2, named(file_kind::STORED, "on-fuse", READABLE))),
    ] {
        assert_eq!(beside(thread), [(cause, 1.0), (Unused, 2.0)]);
    }
    assert_eq!(causes(&[running(1), running(2), running(3), running(4), sleeping(5)]), []);
}

#[test]
fn a_connection_within_the_job_is_no_network() {
    let client = || reading(1, connection(80, PEER_IS_LOCAL | IN_MID_EXCHANGE));
    let server = || sleeping(2).with(ListedFile { own_port: 80, ..connection(5000, PEER_IS_LOCAL) });
    is_held_up_by(Sleep, &[client(), server()]);
    is_held_up_by(Network, &[client(), sleeping(2)]);
    is_held_up_by(Network, &[reading(1, connection(80, 0)), server()]);
}

#[test]
fn a_pipe_whose_other_end_may_be_unlisted_is_not_blamed() {
    is_held_up_by(
        Sleep,
        &[reading(1, pipe(0, READABLE)), sleeping(2).but(|thread| thread.flags = thread_flags::HAS_MORE_FILES)],
    );
}

#[test]
fn a_wait_on_several_files_goes_by_those_that_are_in_it() {
    let poll = |file| [asleep(1, SYS_ppoll, &[9, 1, 9]).with(file)];
    let epoll = |milliseconds: i64, file| [asleep(1, SYS_epoll_pwait, &[4, 9, 1, milliseconds as u64]).with(file)];
    is_held_up_by(Network, &poll(connection(80, POLLED)));
    is_held_up_by(Unknown, &poll(connection(80, 0)));
    is_held_up_by(Sleep, &poll(pipe(7, POLLED | READABLE | WRITABLE)));
    is_held_up_by(Sleep, &[asleep(1, SYS_pselect6, &[0, 0, 0, 0, 9])]);
    is_held_up_by(Network, &epoll(-1, connection(80, IN_AN_EPOLL_SET)));
    is_held_up_by(Network, &epoll(500, connection(80, IN_AN_EPOLL_SET | IN_MID_EXCHANGE)));
    is_held_up_by(Unknown, &epoll(500, connection(80, IN_AN_EPOLL_SET)));
    is_held_up_by(Sleep, &epoll(500, named(file_kind::ANONYMOUS, "[eventfd]", IN_AN_EPOLL_SET)));
    is_held_up_by(Unknown, &epoll(500, named(file_kind::ANONYMOUS, "inotify", IN_AN_EPOLL_SET)));
}

#[test]
fn what_cannot_be_told_is_unknown_and_a_stop_is_suspension() {
    is_held_up_by(Unknown, &[asleep(1, SYS_ioctl, &[3]), sleeping(2)]);
    is_held_up_by(Unknown, &[on_a_condition(1), asleep(1, SYS_ppoll, &[9, 4, 9]).helper(), sleeping(1).helper()]);
    is_held_up_by(Unknown, &[sleeping(1).but(|thread| thread.flags = thread_flags::IS_32_BIT)]);
    is_held_up_by(Unknown, &[parent(1)]);
    is_held_up_by(Lock, &[on_a_condition(1), on_a_condition(1).helper()]);
    is_held_up_by(Suspended, &[parent(1), sleeping(2).but(|thread| thread.state = 0x104)]);
    is_held_up_by(Suspended, &[sleeping(1).but(|thread| thread.flags = thread_flags::FROZEN)]);
}

#[test]
fn peers_that_are_awaited_at_once_share_the_time() {
    let threads = [80, 443].map(|port| reading(port.into(), connection(port, IN_MID_EXCHANGE)));
    let share = |port| (Network, Some(Awaited::Peer(([10, 0, 0, 7], port).into())), 0.5);
    assert_eq!(moment::of(&threads, 8, NOW).shares, [80, 443].map(share));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_threads_do_the_shares_and_the_running_ones_fill_the_cpus(
        threads in proptest::collection::vec((0..4_u32, 0..3_u32, -1..300_i64, any::<[u8; 5]>(), 0..6_u16, any::<u16>()), 1..12),
        cpus in 1..8_u32,
    ) {
        let thread = |&(process, state, call, arguments, kind, flags): &(u32, u32, i64, [u8; 5], u16, u16)| {
            let file = ListedFile { kind, descriptor: 0, ..connection(flags % 2, flags) };
            asleep(process, call, &arguments.map(|argument| u64::from(argument % 3))).with(file).but(|it| it.state = state)
        };
        let running = threads.iter().filter(|thread| thread.1 == 0).count().min(cpus as usize);
        let moment = moment::of(&threads.iter().map(thread).collect::<Vec<_>>(), cpus, NOW);
        let idle: f64 = moment.shares.iter().map(|share| share.2).sum();
        prop_assert!((idle + running as f64 / f64::from(cpus) - 1.0).abs() < 1e-9, "{moment:?}");
    }
}
