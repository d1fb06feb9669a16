//! Slurm on one machine, on its default timers: `make slurm-test`.

mod evictions;
mod identity;
mod outages;
mod reports;
mod scratch;
mod sites;

use slotguard_tests::{agent::Agent, scenario::FINISH};

/// For Slurm alone, though one of the guests has HTCondor too.
fn start_agent(config: &str) -> Agent {
    Agent::start(&format!("htcondor.enabled = false\n{config}"))
}

/// A line of bash that waits without a fork, until [`finish`].
fn waiting() -> String {
    let _ = std::fs::remove_file(FINISH);
    format!("exec 7<> <(:); until [ -e {FINISH} ]; do read -t 1 -u 7 || :; done")
}

fn finish() {
    std::fs::write(FINISH, "").unwrap();
}
