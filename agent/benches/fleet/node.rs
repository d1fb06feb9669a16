//! A node of 48 slots, whose jobs come and go.
//!
//! A quarter of the slots run jobs of one to three minutes, and the rest jobs of ten minutes to two hours. Of the long jobs, one
//! in 20 gets a verdict that reports, one in 100 one that would hold it, and one in 50 stands out by its I/O. Three owners in
//! ten work on a shared mount.

use std::sync::{Arc, LazyLock};

use serde_json::json;
use slotguard::for_benchmarks::{JobState, JobView, NodeView, Probe, ProbeStatus, Snapshot};
use strum::VariantArray;

pub const SLOTS: usize = 48;
const OWNERS_IN_THE_POOL: usize = 300;

/// With every figure that the agent has of a job on a real node.
static JOB: LazyLock<JobView> = LazyLock::new(|| {
    let volume = |mount| json!({"mount": mount, "read_bytes": 0, "write_bytes": 0});
    let job = json!({
        "source": "htcondor", "placed": true, "own_cpus": "0", "memory_bytes": 1 << 30,
        "request": {"cpus": 1, "memory_bytes": 2u64 << 30, "disk_bytes": 8u64 << 30},
        "forks": {"processes": 0, "threads": 0, "refused": 0, "live": 3, "peak": 5, "limit": 4096},
        "io": {"read_bytes": 0, "write_bytes": 0, "volumes": [volume("/"), volume("/scratch")], "lower_bound": false},
        "block": {"read_bytes": 0, "write_bytes": 0},
        "disk": {"bytes": 0, "files": 9, "limit_bytes": 9u64 << 30, "method": "events", "drift_bytes": 0, "walks": 1},
        "numa": {"locality": 1.0, "cpu_seconds": [1.0]},
        "memory": {"used_bytes": 1 << 29, "cache_bytes": 1 << 29, "peak_used_bytes": 1 << 29, "oom_kills": 0},
        "pressure": {"cpu_seconds": 0, "memory_seconds": 0, "io_seconds": 0},
        "network": {"received_bytes": 0, "sent_bytes": 0, "peers": [{"address": "10.0.0.7", "port": 3128, "received_bytes": 0, "sent_bytes": 0}]},
        "idle": {},
    });
    serde_json::from_value(job).unwrap()
});

/// How a job's disk usage changes.
#[derive(Clone, Copy)]
pub enum Disks {
    /// It fetches its input in its first half minute, and then writes as much again over its life.
    Growing,
    /// It doubles or halves every five seconds.
    Swinging,
}

struct Job {
    view: JobView,
    began: u64,
    lasts: u64,
    input_bytes: u64,
    bytes_per_second: u64,
    /// Its action, and the age at which it comes.
    verdict: Option<(&'static str, u64)>,
}

pub struct Node {
    number: usize,
    random: fastrand::Rng,
    owners: Vec<usize>,
    disks: Disks,
    jobs: Vec<Job>,
    /// Those of the last minute, with the second of their end.
    ended: Vec<(u64, Arc<JobView>)>,
    pub starts: usize,
    pub view: NodeView,
}

impl Node {
    /// Each of its jobs is of any of that many owners.
    pub fn new(number: usize, owners: usize, disks: Disks) -> Self {
        let mut random = fastrand::Rng::with_seed(number as u64);
        let domain = |node: u32, cpus| json!({"mems": node.to_string(), "cpus": cpus, "free_cpus": 0});
        let view = json!({
            "mode": "watch", "healthy": true, "domains": [domain(0, "0-23"), domain(1, "24-47")], "pressure": [0.1, 0.0, 0.0],
            "mounts": [{"mount": "/home", "source": "nas:/home", "kind": "nfs4", "jobs": 1, "waiting_jobs": 0, "slow": false}],
            "scratch_size_bytes": 1u64 << 40, "scratch_free_bytes": 1u64 << 39, "unreserved_scratch_bytes": 1u64 << 38,
            "agent_cpu_seconds": 0, "agent_memory_bytes": 1 << 25,
        });
        let (owners, view) =
            (random.choose_multiple(0..OWNERS_IN_THE_POOL, owners), serde_json::from_value(view).unwrap());
        let mut node = Self { number, random, owners, disks, jobs: Vec::new(), ended: Vec::new(), starts: 0, view };
        for slot in 0..SLOTS {
            let mut job = node.new_job(slot, 0);
            job.lasts = node.random.u64(1..=job.lasts);
            node.jobs.push(job);
        }
        node
    }

    fn new_job(&mut self, slot: usize, second: u64) -> Job {
        self.starts += 1;
        let (random, mut view, is_short) = (&mut self.random, JOB.clone(), slot.is_multiple_of(4));
        let (owner, id) = (random.choice(&self.owners).unwrap(), format!("{}.{}", self.starts, self.number));
        view.identity.global_id = Some(format!("ap.example.org#{id}#1700000000"));
        view.identity.id = Some(id);
        view.identity.slot = Some(format!("slot1_{}@node{}.example.org", slot + 1, self.number));
        view.identity.owner = Some(format!("user{owner}"));
        view.identity.started_at = Some(1_700_000_000 + second);
        if owner % 10 < 3 {
            let home = json!({"mount": "/home", "read_bytes": 0, "write_bytes": 0, "operations": 0, "wait_seconds": 0});
            view.sample.io.volumes.as_mut().unwrap().push(serde_json::from_value(home).unwrap());
        }
        let lasts = if is_short { random.u64(60..180) } else { random.u64(600..7200) };
        let action = match random.usize(..100) {
            _ if is_short => None,
            0 => Some("hold"),
            1..=5 => Some("report"),
            _ => None,
        };
        Job {
            view,
            began: second,
            lasts,
            input_bytes: if is_short { random.u64(..1 << 22) } else { random.u64(..1 << 31) },
            bytes_per_second: if !is_short && random.usize(..50) == 0 { 200 << 20 } else { random.u64(..1 << 20) },
            verdict: action.map(|action| (action, random.u64(..lasts))),
        }
    }

    /// Returns true if a job or a verdict has come or gone.
    pub fn advance_to(&mut self, second: u64) -> bool {
        let mut has_news = false;
        self.ended.retain(|(end, _)| second < end + 60);
        self.view.readings.agent_cpu_seconds = Some(second as f64 * 0.004);
        for slot in 0..SLOTS {
            let end = self.jobs[slot].began + self.jobs[slot].lasts;
            if second >= end {
                let next = self.new_job(slot, end);
                let mut last = std::mem::replace(&mut self.jobs[slot], next);
                last.live_until(end, self.disks);
                self.ended.push((second, JobView { state: JobState::Ended, ..last.view }.into()));
                has_news = true;
            }
            has_news |= self.jobs[slot].live_until(second, self.disks);
        }
        has_news
    }

    pub fn running(&self) -> impl Iterator<Item = &JobView> {
        self.jobs.iter().map(|job| &job.view)
    }

    pub fn snapshot(&self) -> Snapshot {
        let zeros = |probes: &[Probe]| probes.iter().map(|probe| (probe.name(), 0)).collect();
        Snapshot {
            node: self.view.clone(),
            jobs: self.running().cloned().map(Arc::new).chain(self.ended.iter().map(|(_, job)| job.clone())).collect(),
            probes: Probe::VARIANTS.iter().map(|&probe| ProbeStatus { probe, failure: None }).collect(),
            events_lost: zeros(&[Probe::Jobs, Probe::Forks, Probe::Io, Probe::Files, Probe::Programs]),
            events_skipped: zeros(Probe::VARIANTS),
            actions: Vec::new(),
        }
    }
}

impl Job {
    /// Returns true if it has got its verdict.
    fn live_until(&mut self, second: u64, disks: Disks) -> bool {
        let (age, sample) = (second - self.began, &mut self.view.sample);
        self.view.run_seconds = Some(age as f64);
        sample.cpu_seconds = Some(0.9 * age as f64);
        sample.numa.cpu_seconds = Some(vec![0.9 * age as f64]);
        sample.pressure.cpu_seconds = Some(0.01 * age as f64);
        let shares = [("sleep", 0.03), ("network", 0.03), ("pipe", 0.005), ("lock", 0.005)];
        let seconds: serde_json::Map<_, _> =
            shares.into_iter().map(|(cause, share)| (cause.into(), json!(share * age as f64))).collect();
        self.view.idle = serde_json::from_value(json!({"sampled_seconds": age, "seconds": seconds})).unwrap();
        Arc::make_mut(&mut sample.network.peers)[0].wait_seconds = Some(0.03 * age as f64);
        sample.forks.processes = Some(age / 10);
        sample.io.read_bytes = Some(age * self.bytes_per_second);
        for volume in sample.io.volumes.iter_mut().flatten() {
            volume.read_bytes = age * self.bytes_per_second / 3;
            volume.operations = volume.operations.and(Some(5 * age));
            volume.wait_seconds = volume.wait_seconds.and(Some(0.01 * age as f64));
        }
        sample.disk.bytes = Some(match disks {
            Disks::Growing => self.input_bytes * age.min(30) / 30 + self.input_bytes * age / self.lasts,
            Disks::Swinging => (1 + age / 5 % 2) << 28,
        });
        let Some((action, _)) = self.verdict.take_if(|(_, at)| age >= *at) else { return false };
        self.view.verdict =
            serde_json::from_value(json!({"rule": "disk_limit", "action": action, "reason": "why"})).unwrap();
        self.view.verdicts = self.view.verdict.iter().cloned().collect();
        true
    }
}
