//! Where a job's time has gone: what has held it up, its timeline, and its use of GPUs.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use strum::EnumCount;

use super::{
    gpu_tally::GpuTally,
    recorder::{Interval, Recorder},
};
use crate::{
    model::{
        Cause, CgroupId, Holdups, Idle, LockWait, Network, Peer, Sample, Sign, Target, Timeline, Track, main_cause,
    },
    units::to_a_hundredth,
};

/// What a job is waiting for now is judged over this long.
const WINDOW_SECONDS: f64 = 4.0;
/// A job that waits for one peer for this share of its time is held up by it.
const WAITING: f64 = 0.5;
const MOST_LOCKS_SHOWN: usize = 4;
const MOST_SLOW_PEERS: usize = 8;
/// Over a shorter time the kernel's totals are too coarse for a rate, so it goes with the next.
const SHORTEST_INTERVAL_SECONDS: f64 = 0.01;

/// The part of a [`Profile`] that outlasts the agent. It changes at each reading, so it is saved only now and then.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProfileRecord {
    /// `None` until the job's threads have been sampled.
    holdups: Option<Holdups>,
    /// The peers that were slow for several jobs at some time when this job waited for them.
    slow_peers: Vec<SocketAddr>,
    recorder: Recorder,
    /// Each track's total, or its peak, at the end of the recorder's last interval.
    recorded: [Option<f64>; Track::COUNT],
    pub gpus: GpuTally,
}

#[derive(Default)]
pub struct Profile {
    pub record: ProfileRecord,
    /// The copy that is to be saved, and when it was made.
    pub checkpoint: Option<Arc<ProfileRecord>>,
    pub checkpoint_at: Option<Duration>,
    /// The CPUs and the cgroups with which the job's threads are being sampled.
    pub sampled_as: (u32, Vec<CgroupId>),
    window: Holdups,
    unrecorded_idle: [f64; Cause::COUNT],
    cause_now: Option<Cause>,
    pub awaited_peer: Option<SocketAddr>,
}

impl ProfileRecord {
    /// The part of the job's run that is in its timeline.
    pub fn seconds(&self) -> f64 {
        self.recorder.seconds()
    }
}

impl Profile {
    pub fn recover(&mut self, record: Arc<ProfileRecord>) {
        self.record = ProfileRecord::clone(&record);
        self.checkpoint = Some(record);
    }

    pub fn take_holdups(&mut self, latest: &Holdups) {
        self.record.holdups.get_or_insert_default().add(latest);
        latest.seconds.iter().for_each(|(&cause, seconds)| self.unrecorded_idle[cause as usize] += seconds);
        self.window.add(latest);
        if self.window.sampled_seconds >= WINDOW_SECONDS {
            let Holdups { sampled_seconds, seconds, targets } = std::mem::take(&mut self.window);
            self.cause_now = main_cause(seconds, sampled_seconds);
            self.awaited_peer = targets.into_iter().find_map(|(target, seconds)| match target {
                Target::Peer(peer) if seconds >= WAITING * sampled_seconds => Some(peer),
                _ => None,
            });
        }
    }

    /// Takes over the samples of a job that has turned out to be this one's next part.
    pub fn take_holdups_of(&mut self, part: &Self) {
        part.record.holdups.iter().for_each(|holdups| self.take_holdups(holdups));
    }

    /// For a job that has no process left.
    pub fn end_waits(&mut self) {
        self.cause_now = None;
        self.awaited_peer = None;
    }

    /// Returns true if that is news.
    pub fn note_slow_peer(&mut self, peer: SocketAddr) -> bool {
        let known = &mut self.record.slow_peers;
        let is_news = !known.contains(&peer) && known.len() < MOST_SLOW_PEERS;
        known.extend(is_news.then_some(peer));
        is_news
    }

    /// Extends the timeline to `run_seconds`. Without `is_from_the_start`, the first totals are of a time that nobody saw.
    pub fn record(&mut self, sample: &Sample, run_seconds: f64, is_from_the_start: bool, now: Duration) {
        let ProfileRecord { recorder, recorded, gpus, .. } = &mut self.record;
        let (seconds, is_first) = (run_seconds - recorder.seconds(), recorder.seconds() == 0.0);
        if seconds < SHORTEST_INTERVAL_SECONDS {
            return;
        }
        let number = |bytes: Option<u64>| bytes.map(|bytes| bytes as f64);
        let mut interval = Interval { idle_seconds: std::mem::take(&mut self.unrecorded_idle), ..Interval::default() };
        let io_bytes = sample.io.read_bytes.zip(sample.io.write_bytes).map(|(read, written)| read + written);
        for (track, total) in [
            (Track::Cpus, sample.cpu_seconds),
            (Track::IoBytesPerSecond, number(io_bytes)),
            (Track::NetworkBytesPerSecond, number(sample.network.bytes())),
        ] {
            let before = std::mem::replace(&mut recorded[track as usize], total).or(is_from_the_start.then_some(0.0));
            interval.values[track as usize] = total.zip(before).map(|(total, before)| (total - before).max(0.0));
        }
        interval.values[Track::GpuUtilization as usize] = gpus.take_recent(now).map(|share| share * seconds);
        let (memory, mut peaks) = (&sample.memory, [None; Track::COUNT]);
        let used_bytes = memory.used_bytes.map(|bytes| bytes + memory.swap_bytes.unwrap_or(0));
        for (track, level, peak) in [
            (Track::MemoryBytes, used_bytes, memory.peak_used_bytes),
            (Track::DiskBytes, sample.disk.bytes, sample.disk.peak_bytes),
        ] {
            let has_risen = std::mem::replace(&mut recorded[track as usize], number(peak)) < number(peak);
            interval.values[track as usize] = number(level);
            peaks[track as usize] = number(peak).filter(|_| has_risen && (is_from_the_start || !is_first));
        }
        recorder.record(run_seconds, &interval, peaks);
    }

    pub fn timeline(&self) -> Option<Box<Timeline>> {
        self.record.recorder.timeline().map(Box::new)
    }

    pub fn idle(&self) -> Option<Idle> {
        let holdups = self.record.holdups.as_ref()?;
        let lock = |(target, seconds): &(Target, f64)| match target {
            Target::File(file) => Some(LockWait { file: file.clone(), wait_seconds: to_a_hundredth(*seconds) }),
            Target::Peer(_) => None,
        };
        let mut locks: Vec<_> = holdups.targets.iter().filter_map(lock).collect();
        locks.sort_by(|a, b| b.wait_seconds.total_cmp(&a.wait_seconds));
        locks.truncate(MOST_LOCKS_SHOWN);
        let mut seconds = holdups.seconds.clone();
        seconds.values_mut().for_each(|seconds| *seconds = to_a_hundredth(*seconds));
        Some(Idle { sampled_seconds: to_a_hundredth(holdups.sampled_seconds), seconds, locks, now: self.cause_now })
    }

    /// Gives each peer its wait.
    pub fn add_waits_to(&self, network: &mut Network) {
        let Some(holdups) = &self.record.holdups else { return };
        let waited = holdups.targets.iter().filter_map(|(target, seconds)| match *target {
            Target::Peer(peer) => Some((peer, to_a_hundredth(*seconds))),
            Target::File(_) => None,
        });
        let not_waited = network.peers.iter().map(|peer| (peer.socket(), 0.0));
        let peer = |(socket, seconds)| Peer {
            wait_seconds: Some(seconds),
            slow: self.record.slow_peers.contains(&socket),
            ..Peer::at(socket)
        };
        let peers: Vec<_> = waited.chain(not_waited).map(peer).collect();
        if !peers.is_empty() {
            network.merge_peers(peers, Sign::Plus);
        }
    }
}
