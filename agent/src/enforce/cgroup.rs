//! Writes to a job's cgroup, always through its held handle, so that none can reach the slot's next job.

use std::{collections::HashSet, fs, io::Write, path::Path, sync::Mutex, time::Duration};

use anyhow::{Context, Result, ensure};
use cgroups_rs::fs::{MaxValue, cpuset::CpuSetController, freezer::FreezerController, pid::PidController};
use procfs::process::Process;
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

use super::affinities;
use crate::{
    model::{Assignment, CgroupId, CpuLimits, IdSet, IoLimits, Occupancy},
    sensors::Cgroup,
};

/// Held around each write of `cpu.max`, so that a renewal cannot bring back a cap that has just been changed.
static CPU_CAPS: Mutex<()> = Mutex::new(());

/// The kernel lists a controller before it has made that controller's files, so nobody looks while another enables one.
static ENABLING: Mutex<()> = Mutex::new(());

fn write(directory: &Path, file: &str, value: &str) -> Result<()> {
    let outcome = fs::File::options()
        .write(true)
        .open(directory.join(file))
        .and_then(|mut file| file.write_all(value.as_bytes()));
    outcome.with_context(|| format!("writing {value} to {file}"))
}

/// Turns a controller on from the root down to the job. Schedulers seldom enable `cpuset`.
pub fn enable(job: &Cgroup, controller: &str) -> Result<()> {
    let _turn = ENABLING.lock();
    let offers = |up: usize| {
        let list = job.read(&format!("{}cgroup.controllers", "../".repeat(up)));
        list.is_some_and(|list| list.split_whitespace().any(|name| name == controller))
    };
    let depth = job.path.matches('/').count();
    let nearest =
        (0..=depth).find(|&up| offers(up)).with_context(|| format!("cgroup v2 has no {controller} controller here; check that the kernel has it, and that no cgroup v1 hierarchy holds it"))?;
    let turn_on = || {
        (1..=nearest).rev().try_for_each(|up| {
            let ancestor = "../".repeat(up);
            // The kernel would accept this for some controllers, and then let no process into the cgroups below.
            let is_empty = job.read(&format!("{ancestor}cgroup.procs")).is_some_and(|list| list.is_empty());
            ensure!(up == depth || is_empty, "a cgroup above the job has processes of its own, so the kernel enables no controller below it; move those into a leaf");
            write(&job.held_path().join(&ancestor), "cgroup.subtree_control", &format!("+{controller}"))
        })
    };
    if controller == "cpuset" && nearest > 0 { affinities::keep_across(turn_on) } else { turn_on() }
}

pub fn limit_tasks(job: &Cgroup, limit: Option<u64>) -> Result<()> {
    enable(job, "pids")?;
    let value = limit.map_or(MaxValue::Max, |limit| MaxValue::Value(limit as i64));
    Ok(PidController::new(job.held_path(), job.held_path(), true).set_pid_max(value)?)
}

/// Can block for seconds, while the kernel moves pages.
pub fn bind(job: &Cgroup, cpuset: Option<&Assignment>) -> Result<()> {
    enable(job, "cpuset")?;
    // A cpuset with processes in it cannot be emptied, so unbinding copies the parent's.
    let of_parent = |resource| job.read(&format!("../cpuset.{resource}.effective")).context("the parent has no cpuset");
    let (cpus, mems) = match cpuset {
        Some(cpuset) => (IdSet::from_iter([&cpuset.own, &cpuset.shared]).to_string(), cpuset.mems.to_string()),
        None => (of_parent("cpus")?, of_parent("mems")?),
    };
    let controller = CpuSetController::new(job.held_path(), job.held_path(), true);
    controller.set_cpus(&cpus)?;
    Ok(controller.set_mems(&mems)?)
}

/// `first_weight` is there if the job's weight or class has ever been changed.
pub fn limit_cpu(job: &Cgroup, limits: CpuLimits, first_weight: Option<u64>) -> Result<()> {
    // In microseconds. The kernel gives no less than that in a period, so a very low cap takes a longer one.
    const LEAST_QUOTA: f64 = 1000.0;
    let period = limits.cap.map_or(0.0, |cpus| LEAST_QUOTA / cpus).clamp(1e5, 1e6).round();
    enable(job, "cpu")?;
    let directory = job.held_path();
    let quota = limits.cap.map_or("max".into(), |cpus| (cpus * period).round().max(LEAST_QUOTA).to_string());
    let turn = CPU_CAPS.lock();
    write(&directory, "cpu.max", &format!("{quota} {period}"))?;
    drop(turn);
    let Some(first_weight) = first_weight else { return Ok(()) };
    // Before Linux 5.15 there is no idle class, and the least weight comes closest.
    let has_idle_class = write(&directory, "cpu.idle", if limits.idle { "1" } else { "0" }).is_ok();
    match limits.idle {
        true if has_idle_class => Ok(()),
        true => write(&directory, "cpu.weight", "1"),
        false => write(&directory, "cpu.weight", &limits.weight.unwrap_or(first_weight).to_string()),
    }
}

/// Gives a capped job its quota anew, as any write of `cpu.max` does, and returns the cap's period.
pub fn renew_cpu_quota(job: &Cgroup) -> Option<Duration> {
    let _turn = CPU_CAPS.lock();
    let cap = job.read("cpu.max").filter(|cap| !cap.starts_with("max"))?;
    write(&job.held_path(), "cpu.max", &cap).ok()?;
    Some(Duration::from_micros(cap.split_whitespace().nth(1)?.parse().ok()?))
}

/// Can block, while the kernel reclaims memory.
pub fn slow_memory_at(job: &Cgroup, bytes: Option<u64>) -> Result<()> {
    enable(job, "memory")?;
    write(&job.held_path(), "memory.high", &bytes.map_or("max".into(), |bytes| bytes.to_string()))
}

/// A `.slice` holds no process itself, so it needs one.
pub fn forbid_sub_cgroups(job: &Cgroup, forbid: bool) -> Result<()> {
    let fewest = if job.path.ends_with(".slice") { "1" } else { "0" };
    write(&job.held_path(), "cgroup.max.descendants", if forbid { fewest } else { "max" })
}

/// On every disk. The first limit on one makes the kernel drain its queue, which can take a while.
pub fn limit_io(job: &Cgroup, limits: IoLimits) -> Result<()> {
    enable(job, "io")?;
    let [rbps, wbps, riops, wiops] = [limits.read_bytes, limits.write_bytes, limits.reads, limits.writes]
        .map(|limit| limit.map_or("max".into(), |limit| limit.to_string()));
    let mut outcome = Ok(());
    for disk in fs::read_dir("/sys/block")?.flatten() {
        let [number, size] = ["dev", "size"].map(|file| fs::read_to_string(disk.path().join(file)).unwrap_or_default());
        if !number.is_empty() && size.trim() != "0" {
            let line = format!("{} rbps={rbps} wbps={wbps} riops={riops} wiops={wiops}", number.trim());
            outcome = outcome.and(write(&job.held_path(), "io.max", &line));
        }
    }
    outcome
}

fn freezer(job: &Cgroup) -> FreezerController {
    FreezerController::new(job.held_path(), job.held_path(), true)
}

pub fn freeze(job: &Cgroup) -> Result<()> {
    Ok(freezer(job).freeze()?)
}

pub fn thaw(job: &Cgroup) -> Result<()> {
    Ok(freezer(job).thaw()?)
}

pub fn kill(job: &Cgroup) -> Result<()> {
    if job.held_path().join("cgroup.kill").exists() {
        return write(&job.held_path(), "cgroup.kill", "1");
    }
    // Before Linux 5.14. Frozen processes cannot fork, and still die.
    freeze(job)?;
    signal(job, Signal::KILL, |_| true).and(thaw(job))
}

/// Each process is pinned and then found in the job again, so a reused process id is never signalled.
pub fn signal(job: &Cgroup, signal: Signal, chosen: impl Fn(&Process) -> bool) -> Result<()> {
    let list = || job.every_process().context("cannot list the job's processes");
    for batch in list()?.chunks(256) {
        let mut pinned = Vec::new();
        for pid in batch.iter().copied().filter_map(Pid::from_raw) {
            match pidfd_open(pid, PidfdFlags::empty()) {
                // It has exited since, and its id may be a thread's by now.
                Err(Errno::SRCH | Errno::NOENT | Errno::INVAL) => {}
                handle => pinned.push((pid.as_raw_pid(), handle.context("cannot pin a process")?)),
            }
        }
        let members: HashSet<i32> = list()?.into_iter().collect();
        for (pid, handle) in pinned {
            if members.contains(&pid) && Process::new(pid).is_ok_and(|process| chosen(&process)) {
                match pidfd_send_signal(handle, signal) {
                    Err(Errno::SRCH) => {}
                    outcome => outcome.with_context(|| format!("cannot signal process {pid}"))?,
                }
            }
        }
    }
    Ok(())
}

/// Kills the processes of the sub-cgroup with that id, if it is still there.
pub fn kill_sub_cgroup(job: &Cgroup, id: CgroupId) -> Result<()> {
    let mut outcome = Ok(());
    job.visit_all(|cgroup, _| {
        if cgroup.id == id {
            outcome = kill(cgroup)
                .or_else(|error| if cgroup.occupancy() == Occupancy::Removed { Ok(()) } else { Err(error) });
        }
        Ok(())
    })?;
    outcome
}

/// Removes an empty cgroup of our own making, with the sub-cgroups that its job made.
pub fn remove(job: &Cgroup, directory: &Path) -> Result<()> {
    Ok(job.visit_all(|_, path| fs::remove_dir(path.unwrap_or(directory)))?)
}

pub fn limit_memory(job: &Cgroup, bytes: u64) -> Result<()> {
    enable(job, "memory")?;
    write(&job.held_path(), "memory.max", &bytes.to_string())
}

/// Lets the job make sub-cgroups, as a batch system does. The limit files stay root's.
pub fn delegate(job: &Cgroup, uid: u32, gid: u32) -> Result<()> {
    let hand_over = |file: &&str| std::os::unix::fs::chown(job.held_path().join(file), Some(uid), Some(gid));
    Ok([".", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control"].iter().try_for_each(hand_over)?)
}
