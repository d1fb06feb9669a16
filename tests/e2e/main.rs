//! End-to-end tests, run one at a time in the guest by `make guest-test`.

mod bombs;
mod counting;
mod daemon;
mod disk;
mod honest;
mod pool;
mod pool_disk;
mod run;
