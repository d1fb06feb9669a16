//! A cgroup's programs, from the probe's table.

use std::sync::Arc;

use slotguard_common::{ProgramTable, ProgramUse};

use super::census::process_name;
use crate::model::{MOST_PROGRAMS, OTHER_PROGRAMS, Program, main_programs};

/// Without `knows_memory`, the table has no peaks.
pub fn list(table: &ProgramTable, knows_memory: bool) -> Arc<[Program]> {
    let program = |name: String, used: &ProgramUse| Program {
        name,
        // A program that began before the probe, or outside the job, has no exec.
        runs: used.runs.max(1),
        cpu_seconds: (used.cpu_nanoseconds / 1000) as f64 / 1e6,
        peak_memory_bytes: knows_memory.then(|| used.peak_pages * procfs::page_size()),
        peak_run_seconds: (used.peak_pid != 0).then_some(used.peak_run_seconds.into()),
    };
    let has_run = |used: &&ProgramUse| used.runs | used.cpu_nanoseconds != 0;
    let named = table.places.iter().filter(has_run).map(|used| program(process_name(&used.name.bytes()), used));
    let others = Some(&table.others).filter(has_run).map(|used| program(OTHER_PROGRAMS.into(), used));
    main_programs(named.chain(others).collect(), MOST_PROGRAMS)
}
