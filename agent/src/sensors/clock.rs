//! The clocks that outlast an agent.

use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// Never jumps, so every interval is measured on it.
pub fn uptime() -> Duration {
    let time = clock_gettime(ClockId::Boottime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A time since boot, as a process's start time is given.
pub fn ticks(time: Duration) -> u64 {
    (time.as_millis() as u64) * rustix::param::clock_ticks_per_second() / 1000
}

/// The wall clock, for people and for comparing with other machines' times.
pub fn seconds_since_epoch() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// The probes' clock.
pub fn monotonic_nanoseconds() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The [`uptime`] of an earlier time on the probes' clock. It is too late by any time for which the machine has since slept.
pub fn uptime_at(nanoseconds: u64) -> Duration {
    uptime().saturating_sub(Duration::from_nanos(monotonic_nanoseconds().saturating_sub(nanoseconds)))
}

/// The moment that lies so long before now, in seconds since the epoch.
pub fn epoch_seconds_ago(time: Duration) -> u64 {
    seconds_since_epoch().saturating_sub(time.as_secs())
}
