//! Each job's totals on each file system.

use crate::{VolumeCalls, WaitSum};

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VolumeKey {
    /// The low half of its id, which no two living cgroups share. A short key is much quicker to look up.
    pub job: u32,
    /// The kernel's own device number: major << 20 | minor.
    pub device: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct VolumeBytes {
    pub read: u64,
    pub written: u64,
    /// Counted on shared volumes only.
    pub grown: i64,
}

pub const STRIPES: usize = 16;

/// One total, spread so that neighbouring CPUs add on different cache lines. A copy for every CPU would make the memory
/// of a full node grow with the square of its CPUs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Stripes(pub [Stripe; STRIPES]);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Stripe {
    pub bytes: VolumeBytes,
    pub calls: VolumeCalls,
    /// Calls that were counted here, for want of a slot.
    pub uses: u64,
    /// Where the rest are counted, among the [`CpuTotals`]. 0 is nowhere.
    pub slot: u64,
}

impl Stripes {
    pub const ZERO: Self = Self(
        [Stripe {
            bytes: VolumeBytes { read: 0, written: 0, grown: 0 },
            calls: VolumeCalls {
                half_operations: 0,
                waits: WaitSum(0),
                outside_scratch: 0,
                is_in_memory: 0,
                newest_input: 0,
            },
            uses: 0,
            slot: 0,
        }; STRIPES],
    );
}

/// The slots of the whole node, so that their memory grows only as the CPUs do. A power of two.
pub const TOTAL_SLOTS: u32 = 2048;

/// One CPU's part of a busy volume's totals, on a cache line that no other CPU writes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CpuTotals {
    pub read: u64,
    pub written: u64,
    pub half_operations: u64,
}

impl<'a> core::iter::Sum<&'a VolumeBytes> for VolumeBytes {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            read: sum.read + part.read,
            written: sum.written + part.written,
            grown: sum.grown.wrapping_add(part.grown),
        })
    }
}
