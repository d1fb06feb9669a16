//! Final figures and advice on a pool with HTCondor's default timers, run in the guest by `make advice-test`.

mod full_node;
mod states;

/// More slots than the guest has CPUs, for jobs that mostly sleep.
const MANY_SLOTS: &str = "NUM_CPUS = 24\nMEMORY = 24000\n";
