//! Text and screens for a person.

pub mod cluster;
pub mod cpu_map;
pub mod digest;
pub mod explanation;
pub mod from_ads;
pub mod nodes;
mod prose;
pub mod report;
pub mod screen;
pub mod table;
pub mod usage;
