//! Text and screens for a person.

pub mod cpu_map;
pub mod explanation;
pub mod report;
pub mod screen;
pub mod table;
pub mod usage;
