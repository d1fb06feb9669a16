//! Runs the core: gathers its inputs and carries out its effects, with tokio, the clock and threads. It decides nothing.

mod cgroups;
mod effects;
mod event_loop;
mod log;
mod machine;
mod mount_table;
mod records;
mod schedulers;
mod scratches;
pub mod single;
mod spare_records;
mod workers;

pub use event_loop::{Driver, Parts};
pub use records::RecordFiles;
