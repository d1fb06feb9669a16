//! What each program of a job has used.

use crate::ProcessName;

pub const PROGRAM_PLACES: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ProgramTable {
    pub places: [ProgramUse; PROGRAM_PLACES],
    /// The sum over the programs that have had to give up their places.
    pub others: ProgramUse,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ProgramUse {
    pub name: ProgramName,
    pub runs: u64,
    pub cpu_nanoseconds: u64,
    /// The most anonymous pages that one of its processes has had, resident or swapped out.
    pub peak_pages: u64,
    /// That process, and for how long it had run when it was last seen.
    pub peak_pid: u32,
    pub peak_run_seconds: u32,
}

/// A [`ProcessName`] as words, with only zeros after its end. All zeros is no name.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProgramName(pub u64, pub u64);

impl ProgramName {
    pub fn bytes(self) -> ProcessName {
        let words = [self.0.to_ne_bytes(), self.1.to_ne_bytes()];
        core::array::from_fn(|index| words[index / 8][index % 8])
    }
}

/// The program that a thread runs, and how much of the thread's CPU time has been added to some program's.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ThreadCharge {
    pub job: u64,
    pub run: Run,
    pub charged_nanoseconds: u64,
}

/// One process's run of one program.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Run {
    pub name: ProgramName,
    /// The process's last exec, or else its start, on the monotonic clock.
    pub began_at: u64,
}

impl ProgramTable {
    const UNUSED: ProgramUse = ProgramUse {
        name: ProgramName(0, 0),
        runs: 0,
        cpu_nanoseconds: 0,
        peak_pages: 0,
        peak_pid: 0,
        peak_run_seconds: 0,
    };
    pub const EMPTY: Self = Self { places: [Self::UNUSED; PROGRAM_PLACES], others: Self::UNUSED };
}
