//! Sums up many jobs' idle time by cause, and by the peers that they waited for, in bounded memory.

use super::time::idle_cpu_seconds;
use crate::model::{IdleHours, JobView, PeerHours};

/// A new peer takes the place of the one that has been waited for least, so a peer's hours are a lower bound.
const MOST_PEERS: usize = 16;

pub fn add_idle_time(sum: &mut IdleHours, job: &JobView) {
    let hosts = f64::from(job.from_ad.as_ref().and_then(|ad| ad.hosts).unwrap_or(1));
    for (on, seconds) in idle_cpu_seconds(job) {
        let hours = hosts * seconds / 3600.0;
        match sum.idle_core_hours.get_mut(on.name()) {
            Some(total) => *total += hours,
            None => _ = sum.idle_core_hours.insert(on.name().into(), hours),
        }
    }
    let cpus = f64::from(job.request.cpus.unwrap_or(1));
    for peer in job.sample.network.peers.iter() {
        // An ad can claim any wait.
        let Some(seconds) = peer.wait_seconds.zip(job.run_seconds).map(|(wait, all)| wait.min(all)) else { continue };
        let wait_core_hours = cpus * seconds / 3600.0;
        if wait_core_hours > 0.0 {
            add_peer(&mut sum.peers, PeerHours { peer: peer.socket(), jobs: 1, wait_core_hours });
        }
    }
}

/// Keeps the list in order, the longest wait first.
fn add_peer(peers: &mut Vec<PeerHours>, more: PeerHours) {
    if let Some(known) = peers.iter_mut().find(|known| known.peer == more.peer) {
        known.jobs += more.jobs;
        known.wait_core_hours += more.wait_core_hours;
    } else {
        peers.truncate(MOST_PEERS - 1);
        peers.push(more);
    }
    peers.sort_by(|a, b| b.wait_core_hours.total_cmp(&a.wait_core_hours));
}

/// The peers of several sums together.
pub fn main_peers<'a>(sums: impl Iterator<Item = &'a IdleHours>) -> Vec<PeerHours> {
    let mut all: Vec<_> = sums.flat_map(|sum| &sum.peers).copied().collect();
    all.sort_by_key(|hours| hours.peer);
    let total = |same: &[PeerHours]| PeerHours {
        peer: same[0].peer,
        jobs: same.iter().map(|hours| hours.jobs).sum(),
        wait_core_hours: same.iter().map(|hours| hours.wait_core_hours).sum(),
    };
    let mut peers: Vec<_> = all.chunk_by(|a, b| a.peer == b.peer).map(total).collect();
    peers.sort_by(|a, b| b.wait_core_hours.total_cmp(&a.wait_core_hours));
    peers
}
