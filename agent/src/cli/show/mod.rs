//! Text and screens for a person.

pub mod cpu_map;
pub mod explanation;
pub mod screen;
pub mod table;
