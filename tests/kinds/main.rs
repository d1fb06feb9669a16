//! Each kind of job and site in the table of docs/reference/htcondor.md, run in the guest by `make kinds-test`.
//!
//! A test whose name starts with `from_25` needs what HTCondor 23.9 lacks.

mod apptainer;
mod docker;
mod gaps;
mod lives;
mod machines;
mod pilots;
mod scratch;
mod shell_job;
mod site_policies;
mod slots;

const ENFORCE: &str = "mode = 'enforce'\ntasks = { max = 200, per_extra_cpu = 10 }\nhtcondor.poll_interval = '4s'\n\
    rules.disk_limit.min_margin = '5MiB'\n";
const MIB: u64 = 1 << 20;
