//! The `[rules.*]` tables.

use std::num::NonZeroU32;

use serde::Deserialize;
use slotguard_common::DEFAULT_SWARM_LIMIT;

use crate::model::Action;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    pub fork_bomb: ForkBomb,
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
