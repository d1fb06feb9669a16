//! What `doctor` checks on HTCondor's side.

use anyhow::{Context, Result, bail, ensure};

use super::{
    daemons::{self, Daemon},
    drop_in,
    knobs::{self, Knobs},
    prompts, slot_policy, tools,
};
use crate::{
    config::Config,
    model::{Finding, Mode, in_brief},
};

const WRITE_DROP_IN: &str =
    "run `slotguard condor config --write /etc/condor/config.d/99-slotguard.conf`, then `systemctl reload condor`";
/// Each of these lists must still hold the drop-in's part once every file has been read.
const EXTENDED_LISTS: [&str; 2] = ["STARTD_CRON_JOBLIST", "STARTD_JOB_ATTRS"];

/// The checks of a second startd have its name or its number after theirs.
pub async fn run(config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (index, startd) in daemons::startds().iter().enumerate() {
        let suffix = if index == 0 {
            String::new()
        } else {
            format!(" {}", startd.local_name.clone().unwrap_or((index + 1).to_string()))
        };
        let own = of_startd(config, startd).await;
        findings.extend(own.into_iter().map(|finding| Finding { name: finding.name + &suffix, ..finding }));
    }
    findings
}

async fn of_startd(config: &Config, startd: &Daemon) -> Vec<Finding> {
    let mut findings = vec![Finding {
        name: "htcondor".into(),
        outcome: answers(startd).await,
        effect: "HTCondor's jobs get no name and no verdict",
        fix: "install and start HTCondor with BASE_CGROUP set, or set htcondor.enabled = false",
    }];
    if !tools::is_installed() {
        return findings;
    }
    findings.extend([
        Finding {
            name: "drop-in".into(),
            outcome: drop_in_is_current(config, startd).await,
            effect: "HTCondor does not do what the config says",
            fix: WRITE_DROP_IN,
        },
        Finding {
            name: "drop-in order".into(),
            outcome: drop_in_is_last(startd).await,
            effect: "evictions can be late, or never happen",
            fix: slot_policy::FIX,
        },
        Finding {
            name: "relay".into(),
            outcome: relay(startd),
            effect: "slot ads have no readings, and each eviction costs the startd a reconfig",
            fix: "run `systemctl reload condor`, and look in the StartLog",
        },
        Finding {
            name: "collector updates".into(),
            outcome: collector_updates(startd).await,
            effect: "each verdict and real change in disk usage costs the startd a reconfig, and other readings reach the \
                collector only every UPDATE_INTERVAL",
            fix: "give the node's own token WRITE at its startd, or take HTCondor 24.0.21, 25.0.11 or later",
        },
        Finding {
            name: "htcondor affinity".into(),
            outcome: affinity(config, startd).await,
            effect: "jobs get no CPUs of their own",
            fix: "remove ASSIGN_CPU_AFFINITY and ENFORCE_CPU_AFFINITY, or set placement.enabled = false",
        },
    ]);
    if config.mode == Mode::Enforce && config.wrapper.enabled && config.placement.enabled {
        findings.push(Finding {
            name: "job environment".into(),
            outcome: job_environment(startd).await,
            effect: "Open MPI may refuse to start a job's ranks in its cpuset",
            fix: "set the site's variables in the plain STARTER_JOB_ENVIRONMENT, in a file that comes before the drop-in",
        });
    }
    findings
}

async fn answers(startd: &Daemon) -> Result<String> {
    ensure!(tools::is_installed(), "its tools are not on PATH");
    let knobs = Knobs::read(startd).await?;
    ensure!(!knobs.get("BASE_CGROUP").is_empty(), "BASE_CGROUP is empty, so jobs have no cgroups");
    let slots = tools::output("condor_status", &["-direct", &knobs.startd_address()?, "-af", "Name"]).await?;
    Ok(format!("the startd answers; slots: {}", slots.lines().count()))
}

async fn drop_in_is_current(config: &Config, startd: &Daemon) -> Result<String> {
    let source =
        knobs::ask(startd, "STARTD", &["-verbose", "SLOTGUARD_MODE"]).await.ok().context("HTCondor reads none")?;
    let file = source
        .lines()
        .find_map(|line| line.split_once("# at: ")?.1.rsplit_once(", line"))
        .context("HTCondor reads none")?
        .0;
    let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?;
    let wanted = drop_in::text(config, &std::env::current_exe()?.to_string_lossy());
    ensure!(text.trim() == wanted.trim(), "{file} is not what this config gives in {} mode", config.mode.name());
    Ok(file.into())
}

async fn drop_in_is_last(startd: &Daemon) -> Result<String> {
    for name in EXTENDED_LISTS {
        let list = knobs::ask(startd, "STARTD", &["-macro", &format!("[$({name})]")]).await?;
        ensure!(list.to_lowercase().contains("slotguard"), "slotguard's part is missing from {name}");
    }
    let trials = slot_policy::try_out(&Knobs::read(startd).await?.startd_address()?, None).await?;
    let failed: Vec<_> = trials.iter().filter(|trial| !trial.failed.is_empty()).collect();
    let Some(first) = failed.first() else { return Ok(format!("the policy obeys slotguard; slots: {}", trials.len())) };
    let slots: Vec<&str> =
        failed.iter().filter(|trial| trial.failed == first.failed).map(|trial| &*trial.slot).collect();
    bail!("slotguard's part is missing from {} on {}", first.failed.join(", "), in_brief(&slots))
}

fn relay(startd: &Daemon) -> Result<String> {
    let is_relay = |words: Vec<String>| words.iter().skip(1).take(2).eq(["condor", "relay"]);
    let processes = procfs::process::all_processes()?.flatten();
    let children = processes.filter(|process| process.status().is_ok_and(|status| Some(status.ppid) == startd.pid));
    let mut relays = children.filter(|process| process.cmdline().is_ok_and(is_relay));
    let relay = relays.find_map(|process| process.stat().ok()).context("the startd does not run it")?;
    ensure!(relay.state != 'T', "process {} is stopped", relay.pid);
    Ok(format!("process {}", relay.pid))
}

async fn collector_updates(startd: &Daemon) -> Result<String> {
    let knobs = Knobs::read(startd).await?;
    if !knobs.needs_prompts() {
        return Ok("the relay asks for them".into());
    }
    prompts::update_machine_ad(startd, Some(&knobs.startd_address()?)).await?;
    Ok("the startd can be prompted".into())
}

async fn affinity(config: &Config, startd: &Daemon) -> Result<String> {
    let is_on = Knobs::read(startd).await?.set_affinity();
    ensure!(!(is_on && config.mode == Mode::Enforce && config.placement.enabled), "HTCondor sets its own");
    Ok(if is_on { "on" } else { "off" }.into())
}

async fn job_environment(startd: &Daemon) -> Result<String> {
    ensure!(
        Knobs::read(startd).await?.give_our_environment(),
        "slotguard's part is missing from STARTER_JOB_ENVIRONMENT"
    );
    Ok("has the variables for Open MPI".into())
}
