//! Finds out why jobs' CPUs stand idle, by samples of their threads. A thread of its own takes the samples, at random times,
//! so that they fall in step with no job's rhythm.

mod calls;
mod family;
mod moment;
#[cfg(test)]
mod tests;
mod waits;

use std::{
    collections::BTreeMap,
    ffi::CStr,
    fs,
    os::unix::ffi::OsStrExt,
    sync::{Arc, Mutex, MutexGuard},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::Result;
use foldhash::HashMap;
use slotguard_common::listing_stride;

use self::{moment::Moment, waits::Awaited};
use super::{
    clock,
    probes::{Thread, ThreadLister},
};
use crate::model::{CgroupId, Holdups, JobKey, Target};

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// While every job is old, this many samples in each one's age so far are enough.
const SAMPLES_IN_AN_AGE: u32 = 600;
const LONGEST_PAUSE_FOR_AGE: Duration = Duration::from_secs(2);
/// The pause grows with the cost of a sample, which keeps the sampler's share of a CPU the same on any node.
const PAUSE_FOR_EACH_TASK: Duration = Duration::from_micros(700);
const PAUSE_FOR_EACH_RECORD: Duration = Duration::from_millis(7);
const INSTALMENTS: u32 = 16;
/// A sample can be this late on a busy node. After a longer gap, the agent has been stopped.
const LONGEST_DELAY: Duration = Duration::from_secs(10);
const LONGEST_PATH: usize = 256;

struct Followed {
    cgroups: Vec<CgroupId>,
    cpus: u32,
    since: Duration,
    sampled_until: Duration,
    news: News,
    local_service_mark: u64,
}

/// What has been seen of a job since it was last asked for.
#[derive(Default)]
pub struct News {
    pub holdups: Holdups,
    pub has_used_a_local_service: bool,
}

#[derive(Default)]
struct Jobs {
    by_key: BTreeMap<JobKey, Followed>,
    by_cgroup: HashMap<CgroupId, JobKey>,
}

pub struct IdleSampler {
    jobs: Arc<Mutex<Jobs>>,
    thread: JoinHandle<()>,
}

fn lock(jobs: &Mutex<Jobs>) -> MutexGuard<'_, Jobs> {
    jobs.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl IdleSampler {
    pub fn start(lister: ThreadLister) -> Result<Self> {
        let jobs = Arc::<Mutex<Jobs>>::default();
        let shared = jobs.clone();
        Ok(Self {
            jobs,
            thread: thread::Builder::new().name("idle-sampler".into()).spawn(move || run(lister, &shared))?,
        })
    }

    /// Samples these cgroups as one job from now on. With none, the job is forgotten.
    pub fn follow(&self, job: JobKey, cgroups: Vec<CgroupId>, cpus: u32) {
        let (mut jobs, now) = (lock(&self.jobs), clock::uptime());
        let Jobs { by_key, by_cgroup } = &mut *jobs;
        by_cgroup.retain(|_, owner| *owner != job);
        by_cgroup.extend(cgroups.iter().map(|&cgroup| (cgroup, job)));
        let fresh =
            Followed { cgroups, cpus, since: now, sampled_until: now, news: News::default(), local_service_mark: 0 };
        match by_key.remove(&job) {
            _ if fresh.cgroups.is_empty() => return,
            Some(known) => by_key.insert(job, Followed { cgroups: fresh.cgroups, cpus, ..known }),
            None => by_key.insert(job, fresh),
        };
        self.thread.thread().unpark();
    }

    /// `None` unless this is the first cgroup of a job that is followed.
    pub fn take_news(&self, cgroup: CgroupId) -> Option<News> {
        let Jobs { by_key, by_cgroup } = &mut *lock(&self.jobs);
        let job = by_key.get_mut(by_cgroup.get(&cgroup)?).filter(|job| job.cgroups[0] == cgroup)?;
        Some(std::mem::take(&mut job.news))
    }
}

/// Time is cut into slices of one pause, and each has one sample at a random moment. A slice is known by its start.
fn run(mut lister: ThreadLister, jobs: &Mutex<Jobs>) {
    let (mut phase, mut sampled_slice, mut pause_for_cost) = (0.0, Duration::ZERO, Duration::ZERO);
    let mut debt = Duration::ZERO;
    loop {
        let (now, youngest) = (clock::uptime(), lock(jobs).by_key.values().map(|job| job.since).max());
        let Some(youngest) = youngest else {
            thread::park();
            continue;
        };
        let pause_for_age = now.saturating_sub(youngest) / SAMPLES_IN_AN_AGE;
        let pause = pause_for_age.clamp(SHORTEST_PAUSE, LONGEST_PAUSE_FOR_AGE).max(pause_for_cost);
        let due_at = sampled_slice + pause.mul_f64(1.0 + phase);
        if now < due_at {
            // A new job ends the wait, and shortens the pause.
            thread::park_timeout(due_at - now + SHORTEST_PAUSE / 50);
            if clock::uptime() < due_at {
                continue;
            }
        }
        phase = fastrand::f64();
        sampled_slice = (sampled_slice + pause).max(clock::uptime().saturating_sub(pause));
        // A sample that fails leaves its time unknown.
        let Ok(threads) = lister.list() else { continue };
        let records: usize = threads.iter().map(|thread| 1 + thread.files.len()).sum();
        // A large job is in only some listings, so the cost of one is paid off over the next several.
        debt += PAUSE_FOR_EACH_RECORD * records as u32;
        let instalment = debt / INSTALMENTS;
        debt -= instalment;
        pause_for_cost = PAUSE_FOR_EACH_TASK * rustix::system::sysinfo().procs.into() + instalment;
        take_sample(jobs, threads, sampled_slice + pause / 2, pause);
    }
}

/// A job's sample stands for the time since its last. The lock is never held for long, since the driver's loop takes it too.
fn take_sample(jobs: &Mutex<Jobs>, mut threads: Vec<Thread>, at: Duration, pause: Duration) {
    let (now, known) = (clock::monotonic_nanoseconds(), lock(jobs).by_cgroup.clone());
    let owner = |thread: &Thread| known.get(&CgroupId(thread.listed.job)).copied();
    threads.sort_by_cached_key(owner);
    for threads in threads.chunk_by(|a, b| a.listed.job == b.listed.job || owner(a) == owner(b)) {
        let Some((key, cpus)) = owner(&threads[0]).and_then(|key| Some((key, lock(jobs).by_key.get(&key)?.cpus)))
        else {
            continue;
        };
        let Moment { shares, local_service_mark } = moment::of(threads, cpus, now);
        let targets: Vec<_> = shares.iter().filter_map(|&(_, awaited, share)| Some((name(awaited?)?, share))).collect();
        let longest = 3 * pause * listing_stride(threads.len() as u32) + LONGEST_DELAY;

        let mut jobs = lock(jobs);
        let Some(job) = jobs.by_key.get_mut(&key) else { continue };
        let seconds = at.saturating_sub(job.sampled_until).min(longest).as_secs_f64();
        job.sampled_until = job.sampled_until.max(at);
        let News { holdups, has_used_a_local_service } = &mut job.news;
        holdups.sampled_seconds += seconds;
        shares.iter().for_each(|&(cause, _, share)| *holdups.seconds.entry(cause).or_default() += share * seconds);
        targets.into_iter().for_each(|(target, share)| holdups.add_target(target, share * seconds));
        if local_service_mark != 0 {
            *has_used_a_local_service |=
                std::mem::replace(&mut job.local_service_mark, local_service_mark) != local_service_mark;
        }
    }
}

/// Reading a descriptor's link asks nothing of its file system, so a dead server cannot delay it.
fn name(awaited: Awaited) -> Option<Target> {
    match awaited {
        Awaited::Peer(peer) => Some(Target::Peer(peer)),
        Awaited::File { thread, descriptor, name } => {
            let path = fs::read_link(format!("/proc/{thread}/fd/{descriptor}")).ok()?;
            let start = CStr::from_bytes_until_nul(&name).map_or(&name[..], CStr::to_bytes);
            let text = path.file_name()?.as_bytes().starts_with(start).then(|| path.to_string_lossy())?;
            Some(Target::File(text.chars().take(LONGEST_PATH).collect()))
        }
    }
}
