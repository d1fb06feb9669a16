//! A pool of three hosts, as its access point sees it. The tests share the pool, and leave it as they found it.

mod centre;
mod collector;
mod orders;
