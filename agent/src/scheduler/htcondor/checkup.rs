//! What `doctor` checks on HTCondor's side.

use anyhow::{Context, Result, bail, ensure};

use super::{drop_in, tools};
use crate::{
    config::Config,
    model::{Finding, Mode},
};

const WRITE_DROP_IN: &str =
    "run `slotguard condor config > /etc/condor/config.d/99-slotguard.conf`, then `condor_reconfig`";
/// Each must still hold the drop-in's part once every file has been read.
const EXTENDED_KNOBS: [&str; 8] = [
    "PREEMPT",
    "WANT_HOLD",
    "WANT_VACATE",
    "WANT_SUSPEND",
    "MAXJOBRETIREMENTTIME",
    "START",
    "STARTD_CRON_JOBLIST",
    "STARTD_JOB_ATTRS",
];

pub async fn run(config: &Config) -> Vec<Finding> {
    let mut findings = vec![Finding {
        name: "htcondor".into(),
        outcome: startd().await,
        effect: "HTCondor's jobs get no name and no verdict",
        fix: "install and start HTCondor with BASE_CGROUP set, or set htcondor.enabled = false",
    }];
    if tools::is_installed() {
        findings.extend([
            Finding {
                name: "drop-in".into(),
                outcome: drop_in_is_current(config).await,
                effect: "HTCondor does not do what the config says",
                fix: WRITE_DROP_IN,
            },
            Finding {
                name: "drop-in order".into(),
                outcome: drop_in_is_last().await,
                effect: "evictions can be late, or never happen",
                fix: "move those settings into a file that HTCondor reads before 99-slotguard.conf",
            },
            Finding {
                name: "relay".into(),
                outcome: relay(),
                effect: "slot ads are stale, and no job is evicted",
                fix: "run `condor_reconfig`, and look in the StartLog",
            },
            Finding {
                name: "htcondor affinity".into(),
                outcome: affinity(config).await,
                effect: "jobs get no CPUs of their own",
                fix: "remove ASSIGN_CPU_AFFINITY and ENFORCE_CPU_AFFINITY, or set placement.enabled = false",
            },
        ]);
    }
    findings
}

async fn startd() -> Result<String> {
    ensure!(tools::is_installed(), "its tools are not on PATH");
    let knobs = tools::Knobs::read().await?;
    ensure!(!knobs.get("BASE_CGROUP").is_empty(), "BASE_CGROUP is empty, so jobs have no cgroups");
    let slots = tools::output("condor_status", &["-direct", &knobs.startd_address()?, "-af", "Name"]).await?;
    Ok(format!("the startd answers; slots: {}", slots.lines().count()))
}

async fn drop_in_is_current(config: &Config) -> Result<String> {
    let source = tools::output("condor_config_val", &["-verbose", "SLOTGUARD_MODE"])
        .await
        .ok()
        .context("HTCondor reads none")?;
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

async fn drop_in_is_last() -> Result<String> {
    let macros = EXTENDED_KNOBS.map(|name| format!("$({name})")).join("\t");
    let values =
        tools::output("condor_config_val", &["-subsystem", "STARTD", "-macro", &format!("[{macros}]")]).await?;
    let lacking = EXTENDED_KNOBS
        .into_iter()
        .zip(values.split('\t'))
        .filter(|(_, value)| !value.to_lowercase().contains("slotguard"));
    match lacking.map(|(name, _)| name).collect::<Vec<_>>()[..] {
        [] => Ok("no later file undoes it".into()),
        ref names => bail!("slotguard's part is missing from {}", names.join(", ")),
    }
}

fn relay() -> Result<String> {
    let is_relay = |words: Vec<String>| words.iter().skip(1).take(3).eq(["condor", "relay", "--ads-per-minute"]);
    let mut relays =
        procfs::process::all_processes()?.flatten().filter(|process| process.cmdline().is_ok_and(is_relay));
    let relay = relays.find_map(|process| process.stat().ok()).context("the startd does not run it")?;
    ensure!(relay.state != 'T', "process {} is stopped", relay.pid);
    Ok(format!("process {}", relay.pid))
}

async fn affinity(config: &Config) -> Result<String> {
    let is_on = tools::Knobs::read().await?.set_affinity();
    ensure!(!(is_on && config.mode == Mode::Enforce && config.placement.enabled), "HTCondor sets its own");
    Ok(if is_on { "on" } else { "off" }.into())
}
