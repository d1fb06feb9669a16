//! What one thread waits for, and how likely that is to be what holds its job up.

use std::net::SocketAddr;

use slotguard_common::{ListedFile, ListedThread, file_flags, file_kind, thread_flags};

use super::{
    calls::{self, Call},
    family::{Family, Holder},
};
use crate::{
    model::Cause,
    sensors::{network::socket_address, probes::Thread},
};

const INTERRUPTIBLE: u32 = 1;
const STOPPED: u32 = 4;
const TRACED: u32 = 8;

/// Where nothing in a job runs, its waits of the highest rank are taken for what holds it up. Timers rank low, since
/// heartbeats and time limits are timers too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// These three wait for another part of the job, and explain nothing while that part has a wait of its own.
    Child,
    OwnLock,
    OwnChannel,
    HelpersTimer,
    HelpersUnknown,
    Listener,
    Stopped,
    /// A wait for some event with a time limit, which is how many runtimes sleep.
    TimedWait,
    HelpersChannel,
    Sleep,
    Unknown,
    OutsidePipe,
    Connection,
    Lock,
    /// A connection on which an answer is due, or data are flowing.
    Exchange,
    /// The thread is in the midst of its work.
    Storage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    Peer(SocketAddr),
    /// The start of the file's name tells whether the descriptor is still that file's.
    File {
        thread: u32,
        descriptor: u32,
        name: [u8; 16],
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wait {
    pub cause: Cause,
    pub rank: Rank,
    pub awaited: Option<Awaited>,
    /// But for this wait the thread would be at work, so it explains one idle CPU even while other threads run.
    pub wants_a_cpu: bool,
    /// The wait is on a local socket whose other end is outside the job.
    pub is_on_a_local_service: bool,
}

impl Wait {
    fn new(cause: Cause, rank: Rank) -> Self {
        Self { cause, rank, awaited: None, wants_a_cpu: false, is_on_a_local_service: false }
    }

    fn wanting_a_cpu(self, wants_a_cpu: bool) -> Self {
        Self { wants_a_cpu, ..self }
    }
}

/// One thread, seen within its job.
struct Sleeper<'a> {
    thread: &'a ListedThread,
    files: &'a [ListedFile],
    family: &'a Family<'a>,
}

/// For a thread that is not running.
pub fn of(Thread { listed: thread, files }: &Thread, family: &Family) -> Wait {
    let (sleeper, call) = (Sleeper { thread, files, family }, calls::of(thread));
    let file = |descriptor| files.iter().find(|file| file.descriptor == descriptor);
    match call {
        _ if thread.flags & thread_flags::FROZEN != 0 || thread.state & STOPPED != 0 => {
            Wait::new(Cause::Suspended, Rank::Stopped)
        }
        _ if thread.state & TRACED != 0 => Wait::new(Cause::Unknown, Rank::Child),
        // This takes in a parent in `vfork`, whose sleep cannot be interrupted.
        Call::Event { is_timed: false } => Wait::new(Cause::Unknown, Rank::Child),
        _ if thread.state & INTERRUPTIBLE == 0 => storage(),
        Call::Path => match files.iter().find(|file| file.flags & file_flags::BEING_OPENED != 0) {
            Some(_) => sleeper.fifo_without_a_partner(),
            None => storage(),
        },
        Call::Transfer { from, to } => {
            let ends = [(from, true), (to, false)].into_iter();
            let waits =
                ends.filter_map(|(descriptor, is_reading)| Some(sleeper.on_file(file(descriptor?)?, is_reading)));
            waits.max_by_key(|wait| wait.rank).unwrap_or_else(|| sleeper.unknown())
        }
        Call::Poll { is_timed } => {
            sleeper.on_several(file_flags::POLLED, is_timed).unwrap_or_else(|| sleeper.unknown())
        }
        Call::Resumed => sleeper.on_several(file_flags::POLLED, true).unwrap_or_else(|| sleeper.timed_wait()),
        Call::Epoll { is_timed } => match sleeper.on_several(file_flags::IN_AN_EPOLL_SET, is_timed) {
            // An event loop keeps its idle connections in the set while it sleeps.
            Some(Wait { cause: Cause::Network, rank, .. }) if is_timed && rank < Rank::Exchange => sleeper.unknown(),
            Some(wait) => wait,
            None if is_timed && thread.flags & thread_flags::HAS_MORE_FILES == 0 => sleeper.timed_wait(),
            None => sleeper.unknown(),
        },
        Call::FileLock { descriptor } => {
            let awaited =
                file(descriptor).map(|file| Awaited::File { thread: thread.id, descriptor, name: file.label });
            Wait { awaited, wants_a_cpu: true, ..Wait::new(Cause::Lock, Rank::Lock) }
        }
        // An idle pool of workers can wait on one too.
        Call::Semaphore => Wait::new(Cause::Lock, Rank::HelpersUnknown),
        Call::Mutex => Wait::new(Cause::Lock, Rank::OwnLock).wanting_a_cpu(true),
        Call::Futex { is_timed: false } => Wait::new(Cause::Lock, Rank::OwnLock),
        Call::Futex { is_timed: true } => sleeper.timed_wait(),
        Call::Event { is_timed: true } => Wait::new(Cause::Sleep, Rank::HelpersTimer),
        Call::Sleep => sleeper.sleep(),
        Call::Other => sleeper.unknown(),
    }
}

fn storage() -> Wait {
    Wait::new(Cause::Storage, Rank::Storage).wanting_a_cpu(true)
}

impl Sleeper<'_> {
    fn ranked(&self, cause: Cause, of_a_principal: Rank, of_a_helper: Rank) -> Wait {
        Wait::new(cause, if self.family.is_principal(self.thread) { of_a_principal } else { of_a_helper })
    }

    /// A parent most likely waits for its children, in a way that is not known here.
    fn unknown(&self) -> Wait {
        let rank = if self.family.has_children(self.thread) { Rank::HelpersUnknown } else { Rank::Unknown };
        self.ranked(Cause::Unknown, rank, Rank::HelpersUnknown)
    }

    fn timed_wait(&self) -> Wait {
        self.ranked(Cause::Sleep, Rank::TimedWait, Rank::HelpersTimer)
    }

    /// A thread that sleeps while its own process works, and does no work itself, only looks on.
    fn sleep(&self) -> Wait {
        let Self { thread, family, .. } = self;
        let is_the_process = thread.id == thread.process && !family.has_a_running_sibling(thread);
        self.ranked(Cause::Sleep, Rank::Sleep, Rank::HelpersTimer)
            .wanting_a_cpu(is_the_process || family.is_a_worker(thread))
    }

    /// The other end is as often the job's own next step as someone else's.
    fn fifo_without_a_partner(&self) -> Wait {
        self.ranked(Cause::Pipe, Rank::HelpersChannel, Rank::HelpersUnknown)
    }

    fn on_file(&self, file: &ListedFile, is_reading: bool) -> Wait {
        let Self { thread, family, .. } = self;
        match file.kind {
            file_kind::STORED => storage(),
            file_kind::PIPE | file_kind::LOCAL_SOCKET | file_kind::NETWORK => {
                match family.holder(thread, file, is_reading) {
                    Holder::Outside => self.on_the_outside(file),
                    Holder::SameProcess => Wait::new(Cause::Pipe, Rank::OwnChannel),
                    // A stage of a pipeline waits for a slower one. A pool's idle workers read other descriptors than these.
                    Holder::OtherProcess => Wait::new(Cause::Pipe, Rank::OwnChannel)
                        .wanting_a_cpu(file.descriptor <= 1 && family.is_a_worker(thread)),
                }
            }
            file_kind::ANONYMOUS if file.label.starts_with(b"[timerfd]") => self.timed_wait(),
            file_kind::ANONYMOUS if is_for_waking(file) => Wait::new(Cause::Unknown, Rank::Child),
            _ => self.unknown(),
        }
    }

    fn on_the_outside(&self, file: &ListedFile) -> Wait {
        let is_a_worker = self.family.is_a_worker(self.thread);
        let awaited = Some(Awaited::Peer(socket_address(file.label, file.peer_port)));
        match file.kind {
            file_kind::NETWORK if file.peer_port == 0 => {
                self.ranked(Cause::Network, Rank::Listener, Rank::HelpersUnknown)
            }
            file_kind::NETWORK if file.flags & file_flags::IN_MID_EXCHANGE != 0 => {
                Wait { awaited, wants_a_cpu: true, ..Wait::new(Cause::Network, Rank::Exchange) }
            }
            file_kind::NETWORK => Wait {
                awaited,
                wants_a_cpu: is_a_worker,
                ..self.ranked(Cause::Network, Rank::Connection, Rank::HelpersChannel)
            },
            file_kind::LOCAL_SOCKET if file.other_end == 0 => {
                self.ranked(Cause::Pipe, Rank::Listener, Rank::HelpersUnknown)
            }
            kind => Wait {
                wants_a_cpu: is_a_worker,
                is_on_a_local_service: kind == file_kind::LOCAL_SOCKET,
                ..self.ranked(Cause::Pipe, Rank::OutsidePipe, Rank::HelpersChannel)
            },
        }
    }

    /// The foremost of the waits on the files with this flag. `None` if no file has it.
    fn on_several(&self, flag: u16, is_timed: bool) -> Option<Wait> {
        let is_reading = |file: &ListedFile| file.flags & file_flags::READABLE != 0;
        let files = || self.files.iter().filter(|file| file.flags & flag != 0);
        let wait = files().map(|file| self.on_file(file, is_reading(file))).max_by_key(|wait| wait.rank)?;
        let is_to_another_process =
            |file| self.family.holder(self.thread, file, is_reading(file)) == Holder::OtherProcess;
        Some(match wait.rank {
            _ if !is_timed => wait,
            Rank::Child | Rank::OwnChannel if files().any(is_to_another_process) => {
                Wait::new(Cause::Sleep, Rank::HelpersTimer)
            }
            Rank::Child | Rank::OwnChannel => self.timed_wait(),
            _ => Wait { is_on_a_local_service: false, ..wait },
        })
    }
}

/// Whether the file tells of another thread, a signal or a child.
fn is_for_waking(file: &ListedFile) -> bool {
    ["[eventfd]", "[signalfd]", "[pidfd]", "[eventpoll]"].iter().any(|name| file.label.starts_with(name.as_bytes()))
}
