//! The list of the jobs' threads and what they wait on. Each thread's record is followed by those of its open files.

/// Only descriptors below this are searched for the files that a thread polls, and for the ends that a process holds.
pub const SEARCHED_DESCRIPTORS: u32 = 64;

/// A job with more tasks is left out of most listings, so that it takes no samples from its neighbours.
const TASKS_ALWAYS_LISTED: u32 = 32;

/// A job with this many tasks is in one of so many listings. The number is a power of two.
#[inline(always)]
pub fn listing_stride(tasks: u32) -> u32 {
    let mut below = tasks.saturating_sub(1) / TASKS_ALWAYS_LISTED;
    // The probes have no instruction that counts bits.
    [1, 2, 4, 8].into_iter().for_each(|shift| below |= below >> shift);
    below + 1
}

/// The first field of each record.
pub mod record {
    pub const THREAD: u32 = 1;
    pub const FILE: u32 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ListedThread {
    pub record: u32,
    /// The kernel's bits, such as `TASK_INTERRUPTIBLE`.
    pub state: u32,
    pub job: u64,
    pub cpu_nanoseconds: u64,
    /// On the monotonic clock.
    pub started_at: u64,
    pub id: u32,
    pub process: u32,
    pub parent: u32,
    /// Values from [`thread_flags`].
    pub flags: u32,
    /// The system call in which it sleeps. Negative in a page fault.
    pub call: i64,
    pub arguments: [u64; 5],
}

pub mod thread_flags {
    pub const FROZEN: u32 = 1;
    pub const LOOKS_UP_A_PATH: u32 = 2;
    /// Its system calls have other numbers than the agent's.
    pub const IS_32_BIT: u32 = 4;
    /// Its process has descriptors just past those that are searched.
    pub const HAS_MORE_FILES: u32 = 8;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ListedFile {
    pub record: u32,
    pub descriptor: u32,
    /// One of [`file_kind`].
    pub kind: u16,
    /// Values from [`file_flags`].
    pub flags: u16,
    pub own_port: u16,
    pub peer_port: u16,
    /// The kernel's address of the inode, or of a local socket, and that of a local socket's other end.
    pub identity: u64,
    pub other_end: u64,
    /// A peer's address, with IPv4 mapped into IPv6; or the start of the name of a stored or anonymous file.
    pub label: [u8; 16],
}

pub mod file_kind {
    pub const OTHER: u16 = 0;
    /// A regular file or a directory.
    pub const STORED: u16 = 1;
    pub const PIPE: u16 = 2;
    pub const LOCAL_SOCKET: u16 = 3;
    /// A socket of IPv4 or IPv6.
    pub const NETWORK: u16 = 4;
    /// Such as an `eventfd`.
    pub const ANONYMOUS: u16 = 5;
}

pub mod file_flags {
    /// These two are the kernel's own bits.
    pub const READABLE: u16 = 1;
    pub const WRITABLE: u16 = 2;
    /// The thread is on the file's wait queue, by `poll` or `select`.
    pub const POLLED: u16 = 4;
    pub const IN_AN_EPOLL_SET: u16 = 8;
    /// A TCP connection that is being made, has data to send, has had no answer to its last data, or has just had some.
    pub const IN_MID_EXCHANGE: u16 = 16;
    /// The peer has the socket's own address.
    pub const PEER_IS_LOCAL: u16 = 32;
    /// A FIFO that the thread is opening, which therefore has no descriptor.
    pub const BEING_OPENED: u16 = 64;
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_job_has_no_more_than_32_tasks_in_a_listing_on_average() {
        assert_eq!([0, 1, 32, 33, 64, 65, 4096, 4097].map(super::listing_stride), [1, 1, 1, 2, 2, 4, 128, 256]);
    }
}
