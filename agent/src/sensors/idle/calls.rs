//! What a sleeping thread's system call waits for, from its number and arguments.

use libc::*;
use slotguard_common::{ListedThread, thread_flags};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    /// Waits for one of these descriptors, to read from the first or to write to the second.
    Transfer {
        from: Option<u32>,
        to: Option<u32>,
    },
    Poll {
        is_timed: bool,
    },
    Epoll {
        is_timed: bool,
    },
    /// A call with a time limit that a stop has interrupted. It may be a `poll`.
    Resumed,
    FileLock {
        descriptor: u32,
    },
    Semaphore,
    Sleep,
    /// A futex that is known to be a lock, and no condition.
    Mutex,
    Futex {
        is_timed: bool,
    },
    /// Waits for a child, or for a signal.
    Event {
        is_timed: bool,
    },
    Path,
    Other,
}

#[expect(non_upper_case_globals, reason = "these are the C library's names")]
pub fn of(thread: &ListedThread) -> Call {
    let [first, second, third, fourth, fifth] = thread.arguments;
    let (descriptor, is_limit) = (first as u32, |milliseconds: u64| milliseconds as i32 >= 0);
    let poll = |is_timed| if second as u32 == 0 { Call::Sleep } else { Call::Poll { is_timed } };
    let select = if first as u32 == 0 || second | third | fourth == 0 {
        Call::Sleep
    } else {
        Call::Poll { is_timed: fifth != 0 }
    };
    match thread.call {
        _ if thread.flags & thread_flags::LOOKS_UP_A_PATH != 0 => Call::Path,
        _ if thread.flags & thread_flags::IS_32_BIT != 0 => Call::Other,
        SYS_read | SYS_readv | SYS_pread64 | SYS_preadv | SYS_preadv2 | SYS_getdents64 | SYS_fstat | SYS_recvfrom
        | SYS_recvmsg | SYS_recvmmsg | SYS_accept | SYS_accept4 => Call::Transfer { from: Some(descriptor), to: None },
        SYS_write | SYS_writev | SYS_pwrite64 | SYS_pwritev | SYS_pwritev2 | SYS_fsync | SYS_fdatasync | SYS_sendto
        | SYS_sendmsg | SYS_sendmmsg | SYS_sendfile | SYS_connect => {
            Call::Transfer { from: None, to: Some(descriptor) }
        }
        SYS_splice => Call::Transfer { from: Some(descriptor), to: Some(third as u32) },
        SYS_ppoll => poll(third != 0),
        SYS_pselect6 => select,
        SYS_epoll_pwait => Call::Epoll { is_timed: is_limit(fourth) },
        SYS_epoll_pwait2 => Call::Epoll { is_timed: fourth != 0 },
        SYS_restart_syscall => Call::Resumed,
        SYS_flock | SYS_fcntl => Call::FileLock { descriptor },
        SYS_semop | SYS_semtimedop => Call::Semaphore,
        SYS_nanosleep | SYS_clock_nanosleep => Call::Sleep,
        SYS_futex => match second as i32 & FUTEX_CMD_MASK {
            // The C library marks a mutex that has waiters with 2.
            FUTEX_WAIT if third as u32 == 2 && fourth == 0 => Call::Mutex,
            FUTEX_LOCK_PI => Call::Mutex,
            _ => Call::Futex { is_timed: fourth != 0 },
        },
        SYS_wait4 | SYS_waitid | SYS_rt_sigsuspend | SYS_clone | SYS_clone3 => Call::Event { is_timed: false },
        SYS_rt_sigtimedwait => Call::Event { is_timed: third != 0 },
        #[cfg(target_arch = "x86_64")]
        SYS_poll => poll(is_limit(third)),
        #[cfg(target_arch = "x86_64")]
        SYS_select => select,
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait => Call::Epoll { is_timed: is_limit(fourth) },
        #[cfg(target_arch = "x86_64")]
        SYS_pause | SYS_vfork => Call::Event { is_timed: false },
        _ => Call::Other,
    }
}
