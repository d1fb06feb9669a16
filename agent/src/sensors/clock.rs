//! The two clocks that outlast an agent.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// Never jumps, so every interval is measured on it.
pub fn uptime() -> Duration {
    let time = clock_gettime(ClockId::Boottime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// As a process's start time is given.
pub fn ticks_since_boot() -> u64 {
    (uptime().as_millis() as u64) * rustix::param::clock_ticks_per_second() / 1000
}

/// For people, and for comparing with other machines' times.
pub fn seconds_since_epoch() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
