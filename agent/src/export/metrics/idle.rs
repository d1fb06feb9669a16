//! The node's counters of idle CPU time, by cause and by the site's names for peers. Every job adds to them.

use std::collections::BTreeMap;

use super::{
    families::Families,
    growth::{Total, Totals},
    owners::OTHERS,
};
use crate::{config::Metrics, model::JobView};

/// A cause gets a series once it has this much, since every job has a trace of most.
const LEAST_SECONDS: f64 = 1.0;

#[derive(Default)]
pub struct IdleCounters {
    by_cause: BTreeMap<&'static str, f64>,
    by_peer: BTreeMap<String, f64>,
}

impl IdleCounters {
    pub fn add(&mut self, job: &JobView, growths: &Totals, settings: &Metrics) {
        for (total, growth) in growths {
            match total {
                Total::IdleCpuSeconds(cause) => *self.by_cause.entry(cause).or_default() += growth,
                Total::PeerWaitSeconds(peer) => {
                    let name = settings.name_of(*peer).unwrap_or(OTHERS);
                    *self.by_peer.entry(name.into()).or_default() += growth * f64::from(job.request.cpus.unwrap_or(1));
                }
                _ => {}
            }
        }
    }

    pub fn add_series(&self, families: &mut Families) {
        let known = |seconds: f64| Some(seconds).filter(|&seconds| seconds >= LEAST_SECONDS);
        for (cause, &seconds) in &self.by_cause {
            families.add("idle_cpu_seconds_total", &[("cause", cause)], known(seconds));
        }
        for (peer, &seconds) in &self.by_peer {
            families.add("peer_wait_cpu_seconds_total", &[("peer", peer)], known(seconds));
        }
    }
}
