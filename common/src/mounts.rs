//! What is counted on the watched mounts.

pub const MOUNT_SLOTS: u32 = 8192;

/// Where the map of watched mounts holds a device. A network file system has a small number, and so a slot to itself.
#[inline(always)]
pub fn mount_slot(device: u32) -> u32 {
    const HALF: u32 = MOUNT_SLOTS / 2;
    if device < HALF { device } else { HALF | device.wrapping_mul(0x9e37_79b9) >> 20 }
}

/// A job's calls to one file system, apart from their bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct VolumeCalls {
    /// A rename looks up two paths, and each is half of it.
    pub half_operations: u64,
    pub waits: WaitSum,
    /// Not 0 once the job has written a file there that is in no scratch directory.
    pub outside_scratch: u16,
    /// Not 0 once the job has written a file there, if the file system is a tmpfs.
    pub is_in_memory: u16,
    /// When the newest file that the job has read there was changed, in seconds since the epoch.
    pub newest_input: u32,
}

/// The waits' ends less their beginnings, in microseconds, above a count of those under way. As one word it is never
/// read half changed, and it shows a wait on a dead server before that ends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitSum(pub u64);

impl WaitSum {
    /// To add when a wait ends, and to subtract when it begins. Times are in nanoseconds on the monotonic clock.
    #[inline(always)]
    pub fn end_at(now: u64) -> u64 {
        ((now / 1000) << 16).wrapping_sub(1)
    }

    pub fn under_way(self) -> i16 {
        self.0 as i16
    }

    pub fn as_if_ended_at(self, now: u64) -> Self {
        Self(self.0.wrapping_add(Self::end_at(now).wrapping_mul(self.under_way() as u64)))
    }

    pub fn seconds(self, now: u64) -> f64 {
        (self.as_if_ended_at(now).0 as i64 >> 16).max(0) as f64 / 1e6
    }
}

impl<'a> core::iter::Sum<&'a Self> for VolumeCalls {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            half_operations: sum.half_operations + part.half_operations,
            waits: WaitSum(sum.waits.0.wrapping_add(part.waits.0)),
            outside_scratch: sum.outside_scratch | part.outside_scratch,
            is_in_memory: sum.is_in_memory | part.is_in_memory,
            newest_input: sum.newest_input.max(part.newest_input),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_counts_while_it_lasts_whichever_of_its_ends_has_been_read() {
        // After a year of uptime.
        let at = |second: u64| (365 * 86_400 + second) * 1_000_000_000;
        let (end, begin) = (|second| WaitSum::end_at(at(second)), |second| WaitSum::end_at(at(second)).wrapping_neg());
        let sum = |parts: &[u64]| WaitSum(parts.iter().fold(0, |sum, part| sum.wrapping_add(*part)));
        assert_eq!(sum(&[begin(1), begin(2), end(4)]).seconds(at(10)), 11.0);
        assert_eq!(sum(&[begin(1), end(4), end(10)]).seconds(at(10)), 3.0);
        assert_eq!(sum(&[begin(1)]).as_if_ended_at(at(6)).seconds(at(99)), 5.0);
    }
}
