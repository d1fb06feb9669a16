//! What each job has used since the last snapshot that was looked at.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use foldhash::HashMap;

use crate::{
    advice,
    model::{Identity, JobState, JobView, Snapshot},
};

/// A running job can be left out of a few snapshots, and must not then be counted from its start again.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// A job's pace is an average over about this long.
const PACE_SECONDS: f64 = 180.0;

/// The running totals of a job.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Total {
    Seconds,
    /// Those in which the job was not suspended, once its CPU time is known.
    RunnableSeconds,
    CpuSeconds,
    Forks,
    IoBytes,
    IdleGpuSeconds,
    /// By what the time was spent on.
    IdleCpuSeconds(&'static str),
    PeerWaitSeconds(SocketAddr),
    MountBytes(String),
    MountOperations(String),
    MountWaitSeconds(String),
}

pub type Totals = BTreeMap<Total, f64>;

fn totals(job: &JobView) -> impl Iterator<Item = (Total, f64)> {
    let (sample, count) = (&job.sample, |count: Option<u64>| count.map(|count| count as f64));
    let idle_gpus = sample.gpu.and_then(|gpu| Some(f64::from(gpu.count) * (1.0 - gpu.utilization?)));
    let plain = [
        (Total::Seconds, job.run_seconds),
        (Total::RunnableSeconds, sample.cpu_seconds.and(job.runnable_seconds())),
        (Total::CpuSeconds, sample.cpu_seconds),
        (Total::Forks, count(sample.forks.processes)),
        (Total::IoBytes, count(sample.io.read_bytes.zip(sample.io.write_bytes).map(|(read, written)| read + written))),
        (Total::IdleGpuSeconds, idle_gpus.zip(job.run_seconds).map(|(gpus, seconds)| gpus * seconds)),
    ];
    let watched = sample.io.volumes.iter().flatten().filter(|volume| volume.operations.is_some());
    let of_mounts = watched.flat_map(move |volume| {
        [
            (Total::MountBytes(volume.mount.clone()), count(Some(volume.read_bytes + volume.write_bytes))),
            (Total::MountOperations(volume.mount.clone()), count(volume.operations)),
            (Total::MountWaitSeconds(volume.mount.clone()), volume.wait_seconds),
        ]
    });
    let mut idle = Totals::new();
    for (on, seconds) in advice::idle_cpu_seconds(job) {
        *idle.entry(Total::IdleCpuSeconds(on.name())).or_default() += seconds;
    }
    let of_peers = sample
        .network
        .peers
        .iter()
        .map(|peer| (Total::PeerWaitSeconds(peer.socket()), peer.wait_seconds.filter(|&seconds| seconds > 0.0)));
    plain.into_iter().chain(of_mounts).chain(of_peers).filter_map(|(total, value)| Some((total, value?))).chain(idle)
}

pub type RunKey = (Option<String>, Option<String>, Option<String>, Option<u64>);

pub fn key(job: &Identity) -> RunKey {
    (job.id.clone(), job.slot.clone(), job.global_id.clone(), job.started_at)
}

pub struct Run {
    pub first_seen: Duration,
    last_seen: Duration,
    has_ended: bool,
    /// An earlier agent has counted the first part of it. `None` until the job's age is known.
    is_taken_over: Option<bool>,
    counted: Totals,
    /// The growth of each total, of which the older parts count less and less.
    recent: Totals,
}

impl Run {
    /// The recent growth of some totals, for each second of the job's run.
    pub fn pace(&self, counts: impl Fn(&Total) -> bool) -> f64 {
        let growth: f64 = self.recent.iter().filter(|(total, _)| counts(total)).map(|(_, growth)| growth).sum();
        self.recent.get(&Total::Seconds).map_or(0.0, |seconds| growth / seconds.max(1.0))
    }

    fn take(&mut self, job: &JobView, now: Duration) -> Totals {
        let kept = (-now.saturating_sub(self.last_seen).as_secs_f64() / PACE_SECONDS).exp();
        self.recent.values_mut().for_each(|growth| *growth *= kept);
        self.last_seen = now;
        self.has_ended = job.state == JobState::Ended;
        self.is_taken_over = self.is_taken_over.or(job.run_seconds.map(|age| age > now.as_secs_f64() + 1.0));
        let Some(is_taken_over) = self.is_taken_over else { return Totals::new() };
        let mut growths = Totals::new();
        for (total, value) in totals(job) {
            let counted = self.counted.entry(total.clone()).or_insert(if is_taken_over { value } else { 0.0 });
            let growth = (value - *counted).max(0.0);
            *counted += growth;
            *self.recent.entry(total.clone()).or_default() += growth;
            growths.insert(total, growth);
        }
        // A job can have ever new peers.
        let is_current =
            |total: &Total, _: &mut f64| !matches!(total, Total::PeerWaitSeconds(_)) || growths.contains_key(total);
        self.counted.retain(is_current);
        self.recent.retain(is_current);
        growths
    }
}

#[derive(Default)]
pub struct Runs(HashMap<RunKey, Run>);

impl Runs {
    /// Passes on each named job, with the growth of its totals. `now` is the time since the agent's start.
    pub fn observe(&mut self, snapshot: &Snapshot, now: Duration, mut visit: impl FnMut(&JobView, &Totals)) {
        for job in snapshot.jobs.iter().filter(|job| job.identity.id.is_some()) {
            let run = self.0.entry(key(&job.identity)).or_insert_with(|| Run {
                first_seen: now,
                last_seen: now,
                has_ended: false,
                is_taken_over: None,
                counted: Totals::new(),
                recent: Totals::new(),
            });
            visit(job, &run.take(job, now));
        }
        self.0.retain(|_, run| run.last_seen == now || (!run.has_ended && now < run.last_seen + REMEMBERED_FOR));
    }

    pub fn get(&self, key: &RunKey) -> Option<&Run> {
        self.0.get(key)
    }
}
