use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// What the kernel cannot simply drop: anonymous, shared and its own.
    pub used_bytes: Option<u64>,
    pub cache_bytes: Option<u64>,
    /// Swapped out, or compressed by zswap.
    pub swap_bytes: Option<u64>,
    /// The most that the job is known to have used, resident or swapped out.
    pub peak_used_bytes: Option<u64>,
    /// The most that it may have used. This adds lazily freed pages, and peaks that fell between two readings.
    pub peak_possible_bytes: Option<u64>,
    /// The most that one process took from the pool of huge pages, which counts against no request as a rule.
    pub peak_huge_bytes: Option<u64>,
    /// The peak with the cache.
    pub peak_bytes: Option<u64>,
    /// The most that it had mapped of files, whoever's cache they were in, or had read more than once.
    pub peak_reused_cache_bytes: Option<u64>,
    /// The estimate of `thrashing`, if it has ever given its verdict.
    pub needed_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub oom_kills: Option<u64>,
    /// The first process that the OOM killer ended.
    pub oom_victim: Option<Victim>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Victim {
    pub pid: u32,
    /// The process chooses its own name.
    pub name: String,
}

impl Memory {
    pub fn keep_peaks(&mut self, earlier: &Self) {
        self.peak_used_bytes = self.peak_used_bytes.max(earlier.peak_used_bytes);
        self.peak_reused_cache_bytes = self.peak_reused_cache_bytes.max(earlier.peak_reused_cache_bytes);
        self.peak_possible_bytes = self.peak_possible_bytes.max(earlier.peak_possible_bytes);
        self.peak_huge_bytes = self.peak_huge_bytes.max(earlier.peak_huge_bytes);
        self.peak_bytes = self.peak_bytes.max(earlier.peak_bytes);
        self.needed_bytes = self.needed_bytes.max(earlier.needed_bytes);
        self.oom_victim = earlier.oom_victim.clone().or(self.oom_victim.take());
    }

    /// A copy with only the peaks.
    pub fn peaks(&self) -> Self {
        let mut peaks = Self::default();
        peaks.keep_peaks(self);
        peaks
    }
}
