//! What a sleeping thread waits on, from the texts of `/proc`.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    /// Any wait that ends by itself, or may.
    Timer,
    /// A wait on a futex that only the threads of the same process can wake.
    Lock,
    /// A wait on a futex that any process can wake, if it has that memory mapped.
    SharedFutex {
        address: u64,
    },
    FileLock,
    PipeRead {
        descriptor: u64,
    },
    PipeWrite {
        descriptor: u64,
    },
    Child,
    Signal,
    Outside,
}

/// `call` is a system call's number and its arguments, and `channel` the kernel function that sleeps.
pub fn classify(call: &str, channel: &str) -> Wait {
    let mut words = call.split_whitespace();
    let Some(number) = words.next().and_then(|number| number.parse().ok()) else { return Wait::Timer };
    let arguments: Vec<u64> = words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let no_time_at = |index: usize| arguments.get(index) == Some(&0);
    let (is_pipe, descriptor) = (channel.contains("pipe"), arguments.first().copied().unwrap_or(u64::MAX));
    match number {
        // For a FIFO's other end, which anyone may yet open, and for a FUSE server.
        _ if ["fifo_open", "wait_for_partner", "request_wait_answer"].contains(&channel) => Wait::Outside,
        libc::SYS_read | libc::SYS_readv if is_pipe => Wait::PipeRead { descriptor },
        libc::SYS_write | libc::SYS_writev if is_pipe => Wait::PipeWrite { descriptor },
        libc::SYS_futex if no_time_at(3) && arguments[1] & libc::FUTEX_PRIVATE_FLAG as u64 != 0 => Wait::Lock,
        libc::SYS_futex if no_time_at(3) => Wait::SharedFutex { address: arguments[0] },
        libc::SYS_semtimedop if no_time_at(3) => Wait::Outside,
        libc::SYS_semop => Wait::Outside,
        libc::SYS_flock | libc::SYS_fcntl => Wait::FileLock,
        libc::SYS_wait4 | libc::SYS_waitid => Wait::Child,
        libc::SYS_rt_sigsuspend => Wait::Signal,
        libc::SYS_read | libc::SYS_readv | libc::SYS_write | libc::SYS_writev if !channel.contains("timerfd") => {
            Wait::Outside
        }
        libc::SYS_recvfrom | libc::SYS_recvmsg | libc::SYS_accept | libc::SYS_accept4 => Wait::Outside,
        libc::SYS_ppoll if no_time_at(2) => Wait::Outside,
        libc::SYS_pselect6 if no_time_at(4) => Wait::Outside,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll if arguments.get(2).is_some_and(|&milliseconds| (milliseconds as i32) < 0) => Wait::Outside,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pause => Wait::Signal,
        _ if is_pipe => Wait::Outside,
        _ => Wait::Timer,
    }
}

/// `maps` is the text of that file in `/proc`. False for an address that it does not list.
pub fn is_private_memory(maps: &str, address: u64) -> bool {
    let is_private_there = |line: &str| {
        let (start, rest) = line.split_once('-')?;
        let (end, permissions) = rest.split_once(' ')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        range.contains(&address).then(|| permissions.get(3..4) == Some("p"))
    };
    maps.lines().find_map(is_private_there).unwrap_or(false)
}

/// The process that holds the file lock which `waiter` wants. `/proc/locks` lists the waiters below each holder.
pub fn lock_holder(locks: &str, waiter: i32) -> Option<i32> {
    let mut holder = None;
    for line in locks.lines() {
        let pid = line.split_whitespace().filter(|word| *word != "->").nth(4).and_then(|pid| pid.parse().ok());
        if !line.contains("->") {
            holder = pid;
        } else if pid == Some(waiter) {
            return holder;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Taking a timer for a lock could evict an honest job.
        #[test]
        fn a_timed_wait_cut_or_garbled_anywhere_is_a_timer(timeout in 1_u64 << 60.., cut in 0_usize..60, rest in "[ g-w]*") {
            let call = format!("{} 0x5 0x80 0x2 {timeout:#x} 0x0", libc::SYS_futex);
            let cut = cut.clamp(call.find(' ').unwrap(), call.len());
            prop_assert_eq!(classify(&format!("{}{rest}", &call[..cut]), "futex_wait"), Wait::Timer);
        }
    }

    #[test]
    fn a_wait_with_a_time_limit_is_a_timer() {
        let futex = |timeout| classify(&format!("{} 0x5 0x80 0x2 {timeout} 0x0", libc::SYS_futex), "futex_wait");
        assert_eq!(["0x0", "0x7ffd10"].map(futex), [Wait::Lock, Wait::Timer]);
        let read = |channel| classify(&format!("{} 0x3", libc::SYS_read), channel);
        let expected = [Wait::PipeRead { descriptor: 3 }, Wait::Timer, Wait::Outside];
        assert_eq!(["anon_pipe_read", "timerfd_read", "unix_stream_data_wait"].map(read), expected);
        assert_eq!(classify(&libc::SYS_statx.to_string(), "request_wait_answer"), Wait::Outside);
        assert_eq!(classify("running", "0"), Wait::Timer);
    }

    #[test]
    fn finds_the_holder_of_a_file_lock() {
        let locks = "1: POSIX  ADVISORY  WRITE 5 08:01:1 0 EOF\n2: FLOCK  ADVISORY  WRITE 7 08:01:2 0 EOF\n\
                     2: -> FLOCK  ADVISORY  WRITE 8 08:01:2 0 EOF\n2:  -> FLOCK  ADVISORY  WRITE 9 08:01:2 0 EOF\n";
        assert_eq!([5, 8, 9].map(|waiter| lock_holder(locks, waiter)), [None, Some(7), Some(7)]);
    }

    #[test]
    fn a_fifo_a_semaphore_and_a_futex_in_shared_memory_can_be_served_from_outside() {
        assert_eq!(classify(&libc::SYS_openat.to_string(), "wait_for_partner"), Wait::Outside);
        assert_eq!(classify(&libc::SYS_semop.to_string(), "do_semtimedop"), Wait::Outside);
        let shared = classify(&format!("{} 0x2010 0x109 0x0 0x0", libc::SYS_futex), "futex_wait");
        assert_eq!(shared, Wait::SharedFutex { address: 0x2010 });
        let maps = "1000-2000 rw-p 00000000 00:00 0\n2000-3000 rw-s 00000000 00:1a 5 /dev/shm/a-b rw-p\n";
        assert_eq!([0x1fff, 0x2010, 0x3000].map(|address| is_private_memory(maps, address)), [true, false, false]);
    }
}
