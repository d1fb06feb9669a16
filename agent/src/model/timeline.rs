//! A job over time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Cause;

pub const MOST_STEPS: usize = 60;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::VariantArray, strum::EnumCount,
)]
#[serde(rename_all = "snake_case")]
pub enum Track {
    Cpus,
    MemoryBytes,
    DiskBytes,
    IoBytesPerSecond,
    NetworkBytesPerSecond,
    GpuUtilization,
}

impl Track {
    /// A step has the highest value of a level, and the mean of any other track.
    pub fn is_a_level(self) -> bool {
        matches!(self, Self::MemoryBytes | Self::DiskBytes)
    }
}

/// Equal steps of time from the job's start. The last can be half a step longer or shorter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub step_seconds: f64,
    /// A track of which nothing is known is left out.
    pub tracks: BTreeMap<Track, Vec<Option<f32>>>,
    /// The main cause of idle CPUs in each step, where there is one.
    pub waiting: Vec<Option<Cause>>,
}

impl Timeline {
    pub fn steps(&self) -> usize {
        self.waiting.len()
    }

    pub fn highest(&self, track: Track) -> Option<f32> {
        self.tracks.get(&track)?.iter().flatten().copied().reduce(f32::max)
    }
}
