//! Faults and scale: the guest tests that take long, run by `make soak-test`.

mod crashes;
mod faults;
mod scale;
mod startd;
