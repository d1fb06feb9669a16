//! Swap for the guest, which has none otherwise.

use crate::shell::{attempt, sh};

/// Turned off when dropped.
pub struct Swap;

impl Swap {
    pub fn on() -> Self {
        sh("[ -e /swap ] || { fallocate -l 1G /swap; chmod 600 /swap; mkswap -q /swap; }; swapon /swap");
        Self
    }

    pub fn with_zswap() -> Self {
        sh("echo 1 > /sys/module/zswap/parameters/enabled");
        Self::on()
    }
}

impl Drop for Swap {
    fn drop(&mut self) {
        attempt("swapoff /swap; echo 0 > /sys/module/zswap/parameters/enabled");
    }
}
