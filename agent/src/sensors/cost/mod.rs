//! Times what each probe adds to a job's calls on this machine.
//!
//! The process loads a copy of the probes for which its own cgroup is a job, so a running agent's stay as they are. It then
//! takes the probes off one by one, and times a probe's calls just before and just after.

mod calls;

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{AtFlags, CWD, StatxFlags, statx},
    thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
};
use serde::Serialize;
use slotguard_common::{FileKey, Gate};

use self::calls::{Call, Caller};
use super::{CgroupTree, Probes, mounts, probes};
use crate::{
    config::Config,
    model::{CgroupId, Probe, Watch},
};

/// A probe, one of its calls, and the functions with a hook of that probe's that the call passes.
const TIMED: [(Probe, Call, u8); 16] = [
    (Probe::Io, Call::Read, 1),
    (Probe::Io, Call::Write, 1),
    (Probe::Io, Call::Pipe, 0),
    (Probe::Sendfile, Call::Sendfile, 1),
    (Probe::Files, Call::Create, 2),
    (Probe::Mmap, Call::MappedWrite, 1),
    (Probe::Growth, Call::Open, 1),
    (Probe::Mounts, Call::StatHere, 1),
    (Probe::Mounts, Call::StatElsewhere, 1),
    (Probe::Mounts, Call::Switch, 0),
    (Probe::Sockets, Call::Packet, 0),
    (Probe::Forks, Call::Thread, 0),
    (Probe::ForkGate, Call::Thread, 1),
    (Probe::Programs, Call::Thread, 0),
    (Probe::Forks, Call::Program, 0),
    (Probe::MemoryPeak, Call::Program, 1),
];
/// Of each of the five rounds of a measurement. The quickest batch in it counts, since whatever disturbs a batch makes it slower.
const ROUND_LASTS: Duration = Duration::from_millis(20);
const BATCH_LASTS: Duration = Duration::from_micros(500);

#[derive(Serialize)]
pub struct Cost {
    pub calls: Vec<CallCost>,
    pub hooks: Vec<Hooks>,
    /// An agent's probes were attached throughout, and are a part of each call's own time.
    pub beside_an_agent: bool,
    /// What the kernel takes to reach the first program on a function. Beside an agent, the copy is the second, and this
    /// is added for it.
    pub first_hook_nanoseconds: Option<f64>,
}

#[derive(Serialize)]
pub struct CallCost {
    pub probe: Probe,
    pub call: &'static str,
    pub call_nanoseconds: f64,
    pub added_nanoseconds: f64,
    /// How far the rounds of each of the two measurements were apart, added up.
    pub noise_nanoseconds: f64,
}

#[derive(Serialize)]
pub struct Hooks {
    pub needed_by: String,
    pub hooks: String,
}

#[derive(Clone, Copy)]
struct Timing {
    nanoseconds: f64,
    noise: f64,
}

struct Trial {
    probes: Probes,
    caller: Caller,
    job: CgroupId,
}

/// `folder` gets a temporary one with two small files.
pub fn measure(config: &Config, folder: &Path) -> Result<Cost> {
    let allowed = sched_getaffinity(None)?;
    // A thread that wakes on another CPU takes far longer than any probe, and unevenly.
    let mut here = CpuSet::new();
    here.set(sched_getcpu());
    let (probes, folder) =
        (Probes::load(&config.wanted_probes(true), &config.probes, false), tempfile::tempdir_in(folder)?);
    sched_setaffinity(None, &here)?;
    let cost = Trial::prepare(probes, folder.path()).and_then(Trial::run);
    sched_setaffinity(None, &allowed)?;
    cost
}

impl Trial {
    fn prepare(mut probes: Probes, folder: &Path) -> Result<Self> {
        ensure!(TIMED.iter().any(|(probe, ..)| probes.is_up(*probe)), "no probe that could be timed is up");
        let path = CgroupTree::path_of(&procfs::process::Process::myself()?).filter(|path| path != "/");
        let path = path.context("this process is in no cgroup that could pass for a job; try `systemd-run --scope`")?;
        let cgroup = Arc::new(CgroupTree::find()?.open(&path)?);
        let (job, level) = (cgroup.id, path.matches('/').count());
        // The default gate never closes, whatever else runs in the cgroup.
        probes.watch(&[(Watch { prefix: path, level, name: None, only_jobs: false }, Gate::default())])?;
        probes.register(job, false)?;
        probes.count_traffic(cgroup).map_or(Ok(()), |attach| attach())?;

        let status = statx(CWD, folder, AtFlags::empty(), StatxFlags::INO)?;
        let device = mounts::device_of(&status);
        probes.follow_scratch(job, FileKey { inode: status.stx_ino, device, generation: 0 });
        probes.start_epoch(Default::default())?;
        probes.watch_mounts(&[device].into());
        let caller = Caller::in_folder(folder)?;
        probes.hook_open_files();
        Ok(Self { probes, caller, job })
    }

    fn run(mut self) -> Result<Cost> {
        let hooks =
            self.probes.describe_hooks()?.into_iter().map(|(needed_by, hooks)| Hooks { needed_by, hooks }).collect();
        let beside_an_agent = probes::are_pinned();
        let first_hook_nanoseconds = self.time_first_hook().ok();
        let for_each_hook = first_hook_nanoseconds.filter(|_| beside_an_agent).unwrap_or(0.0);
        let mut calls = Vec::new();
        // Each goes before the probe that it needs.
        for status in self.probes.statuses.clone().into_iter().rev().filter(|status| status.failure.is_none()) {
            let rows: Vec<_> = TIMED.iter().enumerate().filter(|(_, (probe, ..))| *probe == status.probe).collect();
            let with: Vec<Timing> = rows.iter().map(|(_, (_, call, _))| self.time(*call)).collect::<Result<_>>()?;
            self.probes.detach(status.probe, self.job);
            for ((place, &(probe, call, hooks)), with) in rows.into_iter().zip(with) {
                let without = self.time(call)?;
                let cost = CallCost {
                    probe,
                    call: call.in_words(),
                    call_nanoseconds: without.nanoseconds.round(),
                    added_nanoseconds: (with.nanoseconds - without.nanoseconds + f64::from(hooks) * for_each_hook)
                        .round(),
                    noise_nanoseconds: (with.noise + without.noise).ceil(),
                };
                calls.push((place, cost));
            }
        }
        calls.sort_by_key(|(place, _)| *place);
        let calls = calls.into_iter().map(|(_, cost)| cost).collect();
        Ok(Cost { calls, hooks, beside_an_agent, first_hook_nanoseconds })
    }

    /// How much more an empty program adds as the first on a function than as the second.
    fn time_first_hook(&mut self) -> Result<f64> {
        let bare = self.time(Call::Trivial)?.nanoseconds;
        let _first = self.probes.attach_empty_hook()?;
        let with_one = self.time(Call::Trivial)?.nanoseconds;
        let _second = self.probes.attach_empty_hook()?;
        let with_two = self.time(Call::Trivial)?.nanoseconds;
        Ok(((with_one - bare) - (with_two - with_one)).max(0.0).round())
    }

    fn time(&mut self, call: Call) -> Result<Timing> {
        let mut calls = 1;
        while self.time_batch(call, calls)? < BATCH_LASTS {
            calls *= 2;
        }
        let mut quickest = [Duration::MAX; 5];
        for quickest in &mut quickest {
            let began = Instant::now();
            while began.elapsed() < ROUND_LASTS {
                *quickest = self.time_batch(call, calls)?.min(*quickest);
            }
        }
        quickest.sort_unstable();
        // The slowest round is often the first, on cold caches.
        let [least, .., most, _] = quickest.map(|batch| batch.as_nanos() as f64 / f64::from(calls));
        Ok(Timing { nanoseconds: least, noise: most - least })
    }

    fn time_batch(&mut self, call: Call, calls: u32) -> Result<Duration> {
        let began = Instant::now();
        (0..calls)
            .try_for_each(|_| self.caller.make(call))
            .with_context(|| format!("cannot time \"{}\"", call.in_words()))?;
        Ok(began.elapsed())
    }
}
