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
    /// For each CPU of the job.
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

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Memory {
    /// Slow the job down before its hard limit kills it.
    pub limit: bool,
    /// The share of `memory.max` at which that begins.
    #[serde(deserialize_with = "high")]
    pub high: f64,
}

impl Default for Memory {
    fn default() -> Self {
        Self { limit: false, high: 0.9 }
    }
}

fn high<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let share = Some(units::percentage(deserializer)?).filter(|&share| share >= 0.5);
    share.ok_or_else(|| Error::custom("less than 50% would starve jobs of memory that they requested"))
}
