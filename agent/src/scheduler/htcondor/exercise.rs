//! `doctor --exercise`: sends one small job to this node through HTCondor, and follows it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::User;
use tokio::process::Command;

use super::{daemons, knobs::Knobs, tools};
use crate::{
    config::Config,
    control,
    model::{Finding, JobState, JobView, Mode},
    scheduler::tools::run,
};

const FORKS: u64 = 20;
const BYTES: u64 = 2 << 20;
/// The time that each check gets, after the job has started.
const SEEN_WITHIN: Duration = Duration::from_secs(45);

pub struct Exercise {
    pub user: User,
    /// The schedd to submit to. `None` is this machine's.
    pub schedd: Option<String>,
    /// How long to wait for a free slot.
    pub wait: Duration,
}

impl Exercise {
    /// It stops at the first check that fails. The job is removed, and also ends by itself.
    pub async fn run(&self, config: &Config) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut check = |name: &str, outcome: Result<String>, fix| {
            let effect = "the node is not proved from end to end";
            findings.push(Finding { name: format!("exercise {name}"), outcome, effect, fix });
            findings.last().and_then(|finding| finding.outcome.as_ref().ok().cloned())
        };
        let fix = "name an access point with --schedd, and with --user an account that may submit there";
        let Some(id) = check("job", self.submit().await, fix) else { return findings };
        let see_above = "mend the checks above, and see `journalctl -u slotguard`";
        let steps = async {
            let found = self.await_job(&id, self.wait, is_found).await;
            check("found", found, "if it stays idle, wait for a free slot, or see `condor_q -better-analyze`")?;
            check("counted", self.await_job(&id, SEEN_WITHIN, is_counted).await, see_above)?;
            let placed = match config.mode == Mode::Enforce && config.placement.enabled {
                true => self.await_job(&id, SEEN_WITHIN, is_placed).await,
                false => Ok("this config places no job".into()),
            };
            check("placed", placed, see_above)?;
            check(
                "advertised",
                patiently(SEEN_WITHIN, async || is_advertised(&self.find(&id).await?).await).await,
                see_above,
            )
        };
        tokio::select! {
            _ = steps => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        let removed = self.as_user("condor_rm", &[&id], "").await.map(|_| id);
        check("removed", removed, "remove it with `condor_rm`, or leave it to end by itself");
        findings
    }

    async fn as_user(&self, program: &str, arguments: &[&str], input: &str) -> Result<String> {
        let mut command = Command::new(program);
        command.uid(self.user.uid.as_raw()).gid(self.user.gid.as_raw()).env("HOME", &self.user.dir).current_dir("/tmp");
        run(command.args(self.schedd.iter().flat_map(|name| ["-name", name])).args(arguments), input).await
    }

    async fn submit(&self) -> Result<String> {
        let address = Knobs::read(&daemons::startds()[0]).await?.startd_address()?;
        let machines = tools::output("condor_status", &["-direct", &address, "-af", "Machine"]).await?;
        let machine = machines.lines().next().context("the startd has no slot")?;
        let (runs_for, gone_after) = (4 * SEEN_WITHIN.as_secs(), (self.wait + 4 * SEEN_WITHIN).as_secs());
        let forks = "/bin/true; ".repeat(FORKS as usize);
        let description = format!(
            "executable = /bin/sh\ntransfer_executable = false\nshould_transfer_files = yes\ntransfer_output_files = \"\"\n\
             arguments = \"-c '{forks}head -c {BYTES} /dev/zero > data; exec sleep {runs_for}'\"\n\
             request_cpus = 1\nrequest_memory = 64M\nrequest_disk = 16M\nrequirements = Machine == {machine:?}\n\
             batch_name = slotguard-exercise\n+SlotguardShort = true\nperiodic_remove = time() - QDate > {gone_after}\nqueue\n"
        );
        let range = self.as_user("condor_submit", &["-terse", "-"], &description).await?;
        Ok(range.split_whitespace().next().context("condor_submit named no job")?.into())
    }

    async fn find(&self, id: &str) -> Result<JobView> {
        let is_it = |job: &JobView| {
            job.identity.id.as_deref() == Some(id) && job.identity.owner.as_ref() == Some(&self.user.name)
        };
        control::running_jobs().await?.into_iter().find(is_it).context("the agent lists no such job")
    }

    async fn await_job(&self, id: &str, patience: Duration, check: fn(&JobView) -> Result<String>) -> Result<String> {
        patiently(patience, async || check(&self.find(id).await?)).await
    }
}

async fn patiently(patience: Duration, attempt: impl AsyncFn() -> Result<String>) -> Result<String> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(Duration::from_secs(1)).await,
            outcome => {
                return outcome.map_err(|error| anyhow!("after {}: {error:#}", humantime::format_duration(patience)));
            }
        }
    }
}

fn is_found(job: &JobView) -> Result<String> {
    let cause = job.gaps.first().map_or(job.state.name(), |gap| &gap.cause);
    ensure!(job.state == JobState::Running, "it has no cgroup: {cause}");
    Ok(format!("on {}", job.identity.slot.as_deref().unwrap_or_default()))
}

fn is_counted(job: &JobView) -> Result<String> {
    let counts = [job.sample.forks.processes, job.sample.io.write_bytes, job.sample.disk.bytes];
    let [forks, written, kept] = counts.map(|count| count.map_or("unknown".into(), |count| count.to_string()));
    let text = format!("forks {forks}, bytes written {written}, bytes on disk {kept}");
    // A site's wrapper adds to each.
    let is_enough = counts.into_iter().zip([FORKS, BYTES, BYTES]).all(|(count, least)| count >= Some(least));
    ensure!(is_enough, "{text}, but it made {FORKS} forks and a file of {BYTES} bytes");
    Ok(text)
}

fn is_placed(job: &JobView) -> Result<String> {
    let tasks = job.sample.forks.limit.context("it has no task limit")?;
    let own = job.own_cpus.as_ref().context("it has no CPUs of its own")?;
    let in_force = job.sample.numa.cpus.as_ref().is_some_and(|cpus| cpus.without(&job.borrowed_cpus) == *own);
    ensure!(in_force, "the kernel does not keep it to CPUs {own}");
    Ok(format!("CPUs {own}, {tasks} tasks at most"))
}

/// Checks that the collector's copy of the slot's ad has the job's figures.
async fn is_advertised(job: &JobView) -> Result<String> {
    let run = job.identity.global_id.as_deref().unwrap_or_default();
    let constraint = format!("SlotguardJob == {run:?} && SlotguardDiskUsage >= {}", BYTES >> 10);
    let usage = tools::output("condor_status", &["-constraint", &constraint, "-af", "SlotguardDiskUsage"]).await?;
    Ok(format!(
        "the collector has SlotguardDiskUsage = {}",
        usage.lines().next().context("the collector does not have its disk usage")?
    ))
}
