//! How a job should stand, and what must be remembered to take that back.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    model::{CpuLimits, Cpuset, IoLimits},
    sensors::Cgroup,
};

/// The default is a job left alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Walls {
    pub tasks: Option<u64>,
    pub cpuset: Option<Cpuset>,
    pub io: IoLimits,
    pub cpu: CpuLimits,
    pub memory_high: Option<u64>,
    pub no_sub_cgroups: bool,
    pub frozen: bool,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ending {
    #[default]
    No,
    /// By SIGTERM.
    Asked,
    Killed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wall {
    Tasks,
    Cpuset,
    Io,
    Cpu,
    Memory,
    SubCgroups,
}

impl Walls {
    pub(super) fn differs(&self, other: &Self, wall: Wall) -> bool {
        match wall {
            Wall::Tasks => self.tasks != other.tasks,
            Wall::Cpuset => self.cpuset != other.cpuset,
            Wall::Io => self.io != other.io,
            Wall::Cpu => self.cpu != other.cpu,
            Wall::Memory => self.memory_high != other.memory_high,
            Wall::SubCgroups => self.no_sub_cgroups != other.no_sub_cgroups,
        }
    }
}

/// What slotguard may have written to a cgroup. It only grows and is saved first, so a crash leaves no wall unlisted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Marks {
    pub touched: BTreeSet<Wall>,
    pub task_limits: BTreeSet<u64>,
    /// The `cpu.weight` that the job came with.
    pub first_weight: Option<u64>,
}

impl Marks {
    pub fn note(&mut self, job: &Cgroup, wanted: &Walls) {
        let walls = [Wall::Tasks, Wall::Cpuset, Wall::Io, Wall::Cpu, Wall::Memory, Wall::SubCgroups];
        self.touched.extend(walls.into_iter().filter(|&wall| wanted.differs(&Walls::default(), wall)));
        self.task_limits.extend(wanted.tasks);
        if self.first_weight.is_none() && (wanted.cpu.weight.is_some() || wanted.cpu.idle) {
            self.first_weight = Some(job.number("cpu.weight").unwrap_or(100));
        }
    }
}
