//! Counts the calls that the kernel withheld from each probe.
//!
//! While a program is preempted, the kernel does not start it again on that CPU. It counts those calls for each program.

use std::{collections::BTreeMap, os::fd::AsFd};

use aya::programs::{ProgramFd, loaded_programs};
use strum::VariantArray;

use super::{hooks, linker::skipped_calls};
use crate::model::Probe;

/// The kernel keeps this much of a program's name.
const NAME_LEN: usize = 15;

pub struct Skips(Vec<(Probe, ProgramFd)>);

impl Skips {
    /// Ours are the programs that use one of these maps. An earlier agent may have loaded them.
    pub fn of_programs_using(maps: &[u32]) -> Self {
        let ours = loaded_programs().flatten().filter_map(|program| {
            program.map_ids().ok()??.iter().find(|map| maps.contains(map))?;
            let is_it = |name: &str| name.bytes().take(NAME_LEN).eq(program.name().iter().copied());
            let probe = Probe::VARIANTS.iter().copied().find(|&probe| hooks::program_names(probe).any(is_it));
            // Only that one has programs which come and go.
            let probe = probe.unwrap_or(Probe::Io);
            Some((probe, program.fd().ok()?))
        });
        Self(ours.collect())
    }

    /// Empty before Linux 5.12, which does not count them.
    pub fn read(&self) -> BTreeMap<&'static str, u64> {
        let mut totals = BTreeMap::new();
        for (probe, count) in
            self.0.iter().filter_map(|(probe, program)| Some((probe, skipped_calls(program.as_fd())?)))
        {
            *totals.entry(probe.name()).or_default() += count;
        }
        totals
    }

    /// The skipped calls of the programs that count bytes.
    pub fn of_io(&self) -> u64 {
        let counts_bytes = |probe| matches!(probe, Probe::Io | Probe::Aio | Probe::IoUring | Probe::KernelWrites);
        self.0
            .iter()
            .filter(|(probe, _)| counts_bytes(*probe))
            .filter_map(|(_, program)| skipped_calls(program.as_fd()))
            .sum()
    }
}
