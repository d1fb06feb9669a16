//! What a job's threads are to each other: which of them matter, and which hold the two ends of a channel.

use std::cell::OnceCell;

use foldhash::{HashMap, HashSet};
use slotguard_common::{ListedFile, ListedThread, file_flags, file_kind, thread_flags};

use crate::sensors::{network::socket_address, probes::Thread};

/// A thread that has used this share of a CPU over its life does real work.
const WORKING_SHARE: f64 = 0.02;

/// Who holds the other end of a pipe or a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    Outside,
    SameProcess,
    OtherProcess,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum End {
    Pipe { inode: u64, access: u16 },
    LocalSocket(u64),
    Port(u16),
}

#[derive(Clone, Copy, Default)]
struct Process {
    most_cpu_nanoseconds: u64,
    is_running: bool,
}

/// Most samples need none of its tables, so each is made when it is first asked for.
pub struct Family<'a> {
    threads: &'a [Thread],
    /// On the monotonic clock.
    now: u64,
    processes: OnceCell<HashMap<u32, Process>>,
    parents: OnceCell<HashSet<u32>>,
    /// The process that holds each end, or `None` if several do.
    ends: OnceCell<HashMap<End, Option<u32>>>,
    /// Some process may hold ends that are not listed.
    has_more_files: bool,
}

pub fn is_running(thread: &ListedThread) -> bool {
    /// Asleep in either way, stopped, or traced.
    const NOT_RUNNING: u32 = 0xf;

    thread.state & NOT_RUNNING == 0
}

impl<'a> Family<'a> {
    pub fn of(threads: &'a [Thread], now: u64) -> Self {
        let has_more_files = threads.iter().any(|it| it.listed.flags & thread_flags::HAS_MORE_FILES != 0);
        Self {
            threads,
            now,
            has_more_files,
            processes: OnceCell::new(),
            parents: OnceCell::new(),
            ends: OnceCell::new(),
        }
    }

    fn process(&self, thread: &ListedThread) -> Process {
        let gather = || {
            let mut processes = HashMap::<u32, Process>::default();
            for Thread { listed, .. } in self.threads {
                let process = processes.entry(listed.process).or_default();
                process.most_cpu_nanoseconds = process.most_cpu_nanoseconds.max(listed.cpu_nanoseconds);
                process.is_running |= is_running(listed);
            }
            processes
        };
        self.processes.get_or_init(gather)[&thread.process]
    }

    /// Whether the thread is its process's first, or has done a good part of its work. The others are helpers.
    pub fn is_principal(&self, thread: &ListedThread) -> bool {
        thread.id == thread.process || thread.cpu_nanoseconds >= self.process(thread).most_cpu_nanoseconds / 4
    }

    pub fn is_a_worker(&self, thread: &ListedThread) -> bool {
        thread.cpu_nanoseconds as f64 >= WORKING_SHARE * self.now.saturating_sub(thread.started_at) as f64
    }

    pub fn has_a_running_sibling(&self, thread: &ListedThread) -> bool {
        self.threads.len() > 1 && self.process(thread).is_running
    }

    pub fn has_children(&self, thread: &ListedThread) -> bool {
        let parents = || self.threads.iter().map(|thread| thread.listed.parent).collect();
        self.parents.get_or_init(parents).contains(&thread.process)
    }

    fn ends(&self) -> HashMap<End, Option<u32>> {
        let mut ends = HashMap::default();
        for (process, file) in self.threads.iter().flat_map(|it| it.files.iter().map(|file| (it.listed.process, file)))
        {
            let pipe = |access| (file.flags & access != 0).then_some(End::Pipe { inode: file.identity, access });
            let held = match file.kind {
                file_kind::PIPE => [file_flags::READABLE, file_flags::WRITABLE].map(pipe),
                file_kind::LOCAL_SOCKET => [Some(End::LocalSocket(file.identity)), None],
                file_kind::NETWORK => [Some(End::Port(file.own_port)), None],
                _ => continue,
            };
            for end in held.into_iter().flatten() {
                ends.entry(end).or_insert(Some(process)).take_if(|holder| *holder != process);
            }
        }
        ends
    }

    /// For a channel from which the thread reads, or else to which it writes.
    pub fn holder(&self, thread: &ListedThread, file: &ListedFile, is_reading: bool) -> Holder {
        let is_local =
            || file.flags & file_flags::PEER_IS_LOCAL != 0 || socket_address(file.label, 0).ip().is_loopback();
        let access = if is_reading { file_flags::WRITABLE } else { file_flags::READABLE };
        let end = match file.kind {
            file_kind::PIPE => End::Pipe { inode: file.identity, access },
            file_kind::LOCAL_SOCKET => End::LocalSocket(file.other_end),
            _ if file.peer_port != 0 && is_local() => End::Port(file.peer_port),
            _ => return Holder::Outside,
        };
        match self.ends.get_or_init(|| self.ends()).get(&end) {
            Some(&holder) if holder == Some(thread.process) => Holder::SameProcess,
            Some(_) => Holder::OtherProcess,
            None if file.kind != file_kind::NETWORK && self.has_more_files => Holder::OtherProcess,
            None => Holder::Outside,
        }
    }
}
