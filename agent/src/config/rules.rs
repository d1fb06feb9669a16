//! The `[rules.*]` tables.

use std::num::NonZeroU32;

use serde::Deserialize;
use slotguard_common::DEFAULT_SWARM_LIMIT;

use super::units;
use crate::model::Action;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    pub fork_bomb: ForkBomb,
    pub disk_limit: DiskLimit,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ForkBomb {
    pub action: Action,
    pub swarm: NonZeroU32,
    pub swarm_per_extra_cpu: u32,
}

impl Default for ForkBomb {
    fn default() -> Self {
        Self {
            action: Action::Hold,
            swarm: const { NonZeroU32::new(DEFAULT_SWARM_LIMIT).unwrap() },
            swarm_per_extra_cpu: 32,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DiskLimit {
    pub action: Action,
    /// For a job that stated no request, while its volume has room. Never harder than `action`.
    pub unstated_action: Action,
    #[serde(deserialize_with = "units::percentage")]
    pub margin: f64,
    #[serde(deserialize_with = "units::size")]
    pub min_margin: u64,
    #[serde(deserialize_with = "units::percentage")]
    pub nearly_full: f64,
}

impl Default for DiskLimit {
    fn default() -> Self {
        Self {
            action: Action::Hold,
            unstated_action: Action::Report,
            margin: 0.1,
            min_margin: 100 << 20,
            nearly_full: 0.95,
        }
    }
}
