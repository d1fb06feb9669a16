//! What the guest tests and the demo share: a shell, the agent, the pool and the demo's scenario.

pub mod agent;
pub mod fleet;
pub mod fleet_scenario;
pub mod job;
pub mod journal;
pub mod monitoring;
pub mod mounts;
pub mod pool;
pub mod scenario;
pub mod server;
pub mod shell;
pub mod slurm;
pub mod slurm_scenario;
pub mod swap;

/// Ends the process anywhere but in the throwaway guest.
pub fn require_guest() {
    if !std::path::Path::new("/etc/slotguard-test-guest").exists() {
        eprintln!("this harms the machine it runs on, so it starts only in the test guest: use `make guest-test`");
        std::process::exit(2);
    }
}
