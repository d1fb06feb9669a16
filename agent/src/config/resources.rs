//! The tables that limit a job's tasks, CPU time and memory.

use std::num::NonZeroU32;

use serde::{Deserialize, Deserializer, de::Error};

use crate::units;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tasks {
    pub max: NonZeroU32,
    pub per_extra_cpu: u32,
    pub sub_cgroups: bool,
}

impl Default for Tasks {
    fn default() -> Self {
        Self { max: const { NonZeroU32::new(4096).unwrap() }, per_extra_cpu: 512, sub_cgroups: true }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cpu {
    /// The `cpu.weight` for each CPU of the job.
    #[serde(deserialize_with = "weight")]
    pub weight: Option<u64>,
    pub idle: bool,
    /// Hold the job to the CPU time that it requested.
    pub cap: bool,
}

fn weight<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    match u64::deserialize(deserializer)? {
        weight @ 1..=10_000 => Ok(Some(weight)),
        _ => Err(Error::custom("must be from 1 to 10000")),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Memory {
    /// Slow the job down before its hard limit kills it.
    pub limit: bool,
    /// The share of `memory.max` at which that begins, if that is below the job's request.
    #[serde(deserialize_with = "high")]
    pub high: Option<f64>,
}

impl Memory {
    /// The job's `memory.high`. Unless the site has set `high`, it is never below what the job was given.
    pub fn high_bytes(&self, request: Option<u64>, hard_limit: Option<u64>) -> Option<u64> {
        let share = self.high.zip(hard_limit).map(|(share, bytes)| (bytes as f64 * share) as u64);
        let request = request.filter(|&request| hard_limit.is_none_or(|bytes| request < bytes));
        share.into_iter().chain(request).min().filter(|_| self.limit)
    }
}

fn high<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    match units::percentage(deserializer)? {
        share @ 0.5.. => Ok(Some(share)),
        _ => Err(Error::custom("less than 50% would starve jobs of memory that they requested")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_slowed_within_its_request_only_where_the_site_says_so() {
        let high = |high, request, hard_limit| Memory { limit: true, high }.high_bytes(request, hard_limit);
        assert_eq!(
            [Some(100), Some(105), Some(150), None].map(|hard| high(None, Some(100), hard)),
            [None, Some(100), Some(100), Some(100)]
        );
        assert_eq!([high(None, None, Some(100)), high(Some(0.9), Some(100), Some(100))], [None, Some(90)]);
        assert_eq!(Memory::default().high_bytes(Some(100), None), None);
    }
}
