//! End-to-end tests, run one at a time in the guest by `make guest-test`.

mod bombs;
mod counting;
mod daemon;
mod disk;
mod faults;
mod honest;
mod hooks;
mod loops;
mod memory;
mod mounts;
mod package;
mod placement;
mod pool;
mod pool_disk;
mod pool_eviction;
mod pool_lives;
mod pool_monitoring;
mod pool_placement;
mod pool_policy;
mod pool_relay;
mod pool_reports;
mod requests;
mod rules;
mod run;
mod upgrade;
