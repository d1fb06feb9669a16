//! What a job's threads are doing, from `/proc`. Can block, so it runs off the engine's loop.

use std::fs;

use procfs::process::Process;

use super::Cgroup;
use crate::model::Waits;

pub fn take(job: &Cgroup) -> Waits {
    let mut waits = Waits::default();
    for thread in job.threads() {
        let read = |file: &str| fs::read(format!("/proc/{thread}/task/{thread}/{file}")).unwrap_or_default();
        // The name before it can hold any byte.
        let stat = read("stat");
        let state = stat.rsplit(|&byte| byte == b')').next().and_then(|rest| rest.get(1));
        let text = |file| String::from_utf8_lossy(&read(file)).into_owned();
        *match state {
            Some(b'R') => &mut waits.runnable,
            Some(b'D') => &mut waits.uninterruptible,
            Some(b'T' | b't') => &mut waits.stopped,
            Some(b'S') => sleeper(&mut waits, &text("syscall"), &text("wchan")),
            _ => continue,
        } += 1;
    }
    waits
}

/// `call` is a system call's number and its arguments. Whatever cannot be told is taken to end by itself.
fn sleeper<'a>(waits: &'a mut Waits, call: &str, channel: &str) -> &'a mut u32 {
    let mut words = call.split_whitespace();
    let Some(number) = words.next().and_then(|number| number.parse().ok()) else { return &mut waits.timer };
    let arguments: Vec<u64> = words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let no_time_at = |index: usize| arguments.get(index) == Some(&0);
    match number {
        _ if channel.contains("pipe") || channel.contains("fifo") || channel == "wait_for_partner" => &mut waits.pipe,
        libc::SYS_futex if no_time_at(3) => &mut waits.lock,
        libc::SYS_flock | libc::SYS_fcntl | libc::SYS_semop => &mut waits.lock,
        libc::SYS_semtimedop if no_time_at(3) => &mut waits.lock,
        libc::SYS_wait4 | libc::SYS_waitid => &mut waits.child,
        libc::SYS_read | libc::SYS_readv | libc::SYS_write | libc::SYS_writev if !channel.contains("timerfd") => {
            &mut waits.other
        }
        libc::SYS_recvfrom | libc::SYS_recvmsg | libc::SYS_accept | libc::SYS_accept4 => &mut waits.other,
        libc::SYS_rt_sigsuspend => &mut waits.other,
        libc::SYS_ppoll if no_time_at(2) => &mut waits.other,
        libc::SYS_pselect6 if no_time_at(4) => &mut waits.other,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll if arguments.get(2).is_some_and(|&milliseconds| (milliseconds as i32) < 0) => &mut waits.other,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_pause => &mut waits.other,
        _ => &mut waits.timer,
    }
}

/// Whether the job has memory that cannot move: locked, or pinned for a device.
pub fn has_pinned_memory(job: &Cgroup) -> bool {
    let mut statuses = job.processes().into_iter().filter_map(|pid| Process::new(pid).ok()?.status().ok());
    statuses.any(|status| status.vmpin.max(status.vmlck) > Some(0))
}

/// In clock ticks since boot. `None` once the process has exited.
pub fn start_time(pid: i32) -> Option<u64> {
    let stat = Process::new(pid).and_then(|process| process.stat()).ok()?;
    (stat.state != 'Z' || stat.num_threads > 1).then_some(stat.starttime)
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
            let mut waits = Waits::default();
            *sleeper(&mut waits, &format!("{}{rest}", &call[..cut]), "futex_wait") += 1;
            prop_assert_eq!(waits, Waits { timer: 1, ..Waits::default() });
        }
    }

    #[test]
    fn a_wait_with_a_time_limit_is_a_timer() {
        let mut waits = Waits::default();
        for timeout in ["0x0", "0x7ffd10"] {
            *sleeper(&mut waits, &format!("{} 0x5 0x80 0x2 {timeout} 0x0", libc::SYS_futex), "futex_wait") += 1;
        }
        *sleeper(&mut waits, &format!("{} 0x3", libc::SYS_read), "anon_pipe_read") += 1;
        *sleeper(&mut waits, "running", "0") += 1;
        assert_eq!(waits, Waits { lock: 1, timer: 2, pipe: 1, ..Waits::default() });
    }
}
