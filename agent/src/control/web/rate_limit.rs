//! A token bucket for calls.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;

use crate::units::parse_time;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Section {
    interval: Option<String>,
    burst: u32,
}

impl Section {
    pub fn limit(self) -> Result<Option<RateLimit>> {
        let interval = self.interval.as_deref().map(parse_time).transpose().map_err(|cause| anyhow!(cause))?;
        let Some(interval) = interval.filter(|interval| !interval.is_zero()) else { return Ok(None) };
        ensure!(self.burst > 0, "with a burst of 0, every request would be refused");
        Ok(Some(RateLimit::new(interval, self.burst)))
    }
}

/// Admits one call in each interval, and saves up to `burst` of them.
pub struct RateLimit {
    interval: Duration,
    burst: f64,
    saved: Mutex<(f64, Instant)>,
}

impl RateLimit {
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst: burst.into(), saved: Mutex::new((burst.into(), Instant::now())) }
    }

    pub fn admits(&self) -> bool {
        let (calls, counted_at) = &mut *self.saved.lock().expect("no holder panics");
        let elapsed = std::mem::replace(counted_at, Instant::now()).elapsed();
        *calls = (*calls + elapsed.div_duration_f64(self.interval)).min(self.burst);
        let is_admitted = *calls >= 1.0;
        *calls -= f64::from(u8::from(is_admitted));
        is_admitted
    }
}
