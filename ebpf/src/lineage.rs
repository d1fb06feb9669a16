//! Tells how much of a process tree is multiplying, in constant work for each event.
//!
//! A *breeder* is a process that has forked. A breeder gains *rank* over its parent when a sibling breeds at the same
//! time, and only if it is a copy of its ancestors; a different command starts again from rank 0. So a chain has rank
//! 0 however deep it is, a pool's workers have rank 2 at most, and a compiler under `make` has none, whereas each
//! generation of a bomb ranks higher than the last.
//!
//! The *brood* is the living copies whose parent ranks [`BROOD_RANK`] or more. The *swarm* is the childless copies
//! whose parent ranks [`SWARM_RANK`] or more: the lines of descent that are multiplying now.
//!
//! On fast hardware `while (1) fork();` makes dozens of children in one time slice, so its tree stays shallow. It is
//! known by its *echo* instead: it forks from the very stack it was born with, having done nothing in between.
//! A process born of an echo stays in the swarm when it forks, and so do its children from the same place.

use slotguard_common::{FamilyCounters, Process};

/// Rank gained by a process that never called exec, or that runs an ancestor's exact command.
const SAME_COMMAND: u8 = 2;
/// Rank gained by one that runs its parent's program with other arguments, as a sub-make does.
const SAME_PROGRAM: u8 = 1;
const STRANGER: u8 = 0;

pub const BROOD_RANK: u8 = 2 * SAME_COMMAND;
pub const SWARM_RANK: u8 = 3 * SAME_COMMAND;

/// A fork write-protects every page, so the faults between two forks count the pages that the loop wrote. An
/// interpreter, whose stack looks the same at every fork, writes more than this.
const ECHO_MAX_FAULTS: u32 = 4;

/// The table of processes, which several CPUs update at once.
pub trait Family {
    /// Runs `change` on a process's entry, if it has one.
    fn with<T>(&self, key: u64, change: impl FnOnce(&mut Process) -> T) -> Option<T>;
    fn insert(&self, key: u64, process: &Process) -> bool;
    fn remove(&self, key: u64) -> bool;
    /// Adds atomically.
    fn add(counter: &mut i32, amount: i32);
}

/// What a process runs, as hashes.
#[derive(Clone, Copy)]
pub struct Image {
    pub program: u32,
    /// Program, arguments and working directory.
    pub command: u32,
}

/// Where in its code a process forks.
#[derive(Clone, Copy, Default)]
pub struct ForkSite {
    /// A hash of the top of its stack, or 0 if unknown.
    pub stack: u32,
    pub faults: u32,
}

/// Starts a line at a process whose parent is unknown or outside the job.
#[inline(always)]
pub fn found<F: Family>(family: &F, counters: &mut FamilyCounters, job: u64, key: u64) {
    if family.insert(key, &Process { job, holds: 1, ..Process::default() }) {
        F::add(&mut counters.records, 1);
    }
}

#[inline(always)]
pub fn fork<F: Family>(family: &F, counters: &mut FamilyCounters, parent_key: u64, child_key: u64, site: ForkSite) {
    family.with(parent_key, |parent| {
        if parent.has_forked == 0 {
            become_breeder(family, counters, parent_key, parent);
        }
        let idle_loop = site.faults.wrapping_sub(parent.faults_at_last_fork) <= ECHO_MAX_FAULTS;
        let echo = site.stack != 0 && site.stack == parent.birth_site && (idle_loop || parent.born_of_echo != 0);
        parent.faults_at_last_fork = site.faults;

        let [nearest, _] = parent.ancestral_commands;
        let mut child = Process {
            job: parent.job,
            parent: parent_key,
            program: parent.program,
            parent_program: parent.program,
            command: parent.command,
            ancestral_commands: if parent.command == nearest {
                parent.ancestral_commands
            } else {
                [parent.command, nearest]
            },
            birth_site: site.stack,
            generation: parent.generation.saturating_add(1),
            holds: 1,
            rank: parent.rank,
            likeness: SAME_COMMAND,
            born_of_echo: echo as u8,
            execs: parent.execs,
            ..Process::default()
        };
        child.in_brood = belongs(&child, BROOD_RANK) as u8;
        child.in_swarm = belongs(&child, SWARM_RANK) as u8;
        if family.insert(child_key, &child) {
            F::add(&mut parent.holds, 1);
            F::add(&mut counters.records, 1);
            count::<F>(counters, child.in_brood.into(), child.in_swarm.into());
            if child.in_brood != 0 && child.generation > counters.generations {
                counters.generations = child.generation;
            }
        }
    });
}

#[inline(always)]
pub fn exec<F: Family>(family: &F, counters: &mut FamilyCounters, key: u64, image: Image) {
    family.with(key, |process| {
        let [nearest, further] = process.ancestral_commands;
        process.likeness = if image.command == nearest || image.command == further {
            SAME_COMMAND
        } else if image.program == process.parent_program {
            SAME_PROGRAM
        } else {
            STRANGER
        };
        process.program = image.program;
        process.command = image.command;
        process.birth_site = 0;
        process.born_of_echo = 0;
        if process.has_forked == 0 {
            enrol::<F>(counters, process, belongs(process, BROOD_RANK), belongs(process, SWARM_RANK));
        } else if process.likeness == STRANGER {
            process.rank = 0;
            enrol::<F>(counters, process, false, false);
        }
    });
}

/// Takes the kernel's count of a process's execs, and tells whether it has changed.
#[inline(always)]
pub fn note_execs<F: Family>(family: &F, key: u64, execs: u8) -> bool {
    family.with(key, |process| core::mem::replace(&mut process.execs, execs) != execs).unwrap_or(false)
}

/// The process ended or left the job. Its entry stays for as long as a child needs its rank. Tells whether it is news.
#[inline(always)]
pub fn exit<F: Family>(family: &F, counters: &mut FamilyCounters, key: u64) -> bool {
    let is_news = family.with(key, |process| {
        if process.has_exited != 0 {
            return false;
        }
        process.has_exited = 1;
        enrol::<F>(counters, process, false, false);
        let line_ends = process.has_forked != 0 && process.holds <= 1;
        let parent_key = process.parent;
        family.with(parent_key, |parent| {
            if line_ends {
                F::add(&mut parent.breeders, -1);
            }
            release(family, counters, parent_key, parent);
        });
        release(family, counters, key, process);
        true
    });
    is_news.unwrap_or(false)
}

/// Whether the process lies below a branching, so that the job does not end with it.
#[inline(always)]
pub fn is_one_of_many<F: Family>(family: &F, key: u64) -> bool {
    family.with(key, |process| process.in_brood != 0 || process.rank != 0).unwrap_or(false)
}

#[inline(always)]
pub fn is_in_brood<F: Family>(family: &F, key: u64) -> bool {
    family.with(key, |process| process.in_brood != 0).unwrap_or(false)
}

#[inline(always)]
fn become_breeder<F: Family>(family: &F, counters: &mut FamilyCounters, key: u64, process: &mut Process) {
    process.has_forked = 1;
    enrol::<F>(counters, process, process.in_brood != 0, process.born_of_echo != 0);
    family.with(process.parent, |parent| {
        F::add(&mut parent.breeders, 1);
        process.rank = parent.rank;
        if parent.breeders <= 1 {
            parent.sole_breeder = key;
        } else {
            promote(process);
            family.with(parent.sole_breeder, promote);
            parent.sole_breeder = 0;
        }
    });
    if process.likeness == STRANGER {
        process.rank = 0;
        process.generation = 0;
    }
}

#[inline(always)]
fn promote(process: &mut Process) {
    process.rank = process.rank.saturating_add(process.likeness);
}

/// Until a process forks, its rank is the one its parent had when it was born.
#[inline(always)]
fn belongs(process: &Process, rank: u8) -> bool {
    process.likeness != STRANGER && (process.rank >= rank || process.born_of_echo != 0)
}

#[inline(always)]
fn enrol<F: Family>(counters: &mut FamilyCounters, process: &mut Process, in_brood: bool, in_swarm: bool) {
    count::<F>(counters, in_brood as i32 - process.in_brood as i32, in_swarm as i32 - process.in_swarm as i32);
    process.in_brood = in_brood as u8;
    process.in_swarm = in_swarm as u8;
}

#[inline(always)]
fn count<F: Family>(counters: &mut FamilyCounters, brood: i32, swarm: i32) {
    F::add(&mut counters.brood, brood);
    F::add(&mut counters.swarm, swarm);
}

#[inline(always)]
fn release<F: Family>(family: &F, counters: &mut FamilyCounters, key: u64, process: &mut Process) {
    F::add(&mut process.holds, -1);
    if process.holds <= 0 && family.remove(key) {
        F::add(&mut counters.records, -1);
    }
}
