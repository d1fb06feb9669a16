//! `doctor`'s checks of Slurm.

use anyhow::Context;

use super::{cgroups, settings::Settings, tools::Tools};
use crate::{config::Config, model::Finding, scheduler::tools::is_on_path, sensors::CgroupTree};

const APPEND: &str = "append what `slotguard slurm config` prints to slurm.conf, and restart slurmctld and each slurmd";

/// None on a host that is no node of Slurm's.
pub async fn run(config: &Config) -> Vec<Finding> {
    let scopes = CgroupTree::find().map(|tree| cgroups::scopes(&tree)).unwrap_or_default();
    if !config.slurm.enabled || (scopes.is_empty() && !is_on_path("slurmd")) {
        return Vec::new();
    }
    let finding = |name: &str, outcome, effect, fix| Finding { name: format!("slurm {name}"), outcome, effect, fix };
    let unguarded = "Slurm's jobs are not measured or guarded";
    let scope = scopes.first().cloned().context("slurmd has made no slurmstepd.scope");
    let mut findings =
        vec![finding("scope", scope, unguarded, "start slurmd, with cgroup v2 and without CgroupPlugin=disabled")];
    let Some(tools) = Tools::find(&config.slurm) else {
        let outcome = None.context("squeue is not on PATH");
        findings.push(finding("tools", outcome, unguarded, "set slurm.bin to the folder of Slurm's commands"));
        return findings;
    };
    let settings = match Settings::ask(&tools).await {
        Ok(settings) => settings,
        Err(error) => {
            let effect = "new jobs have the limits of a guess, and no job can be evicted";
            findings.push(finding("controller", Err(error), effect, "see what `scontrol ping` says on this node"));
            return findings;
        }
    };
    let setting = |key: &str, is_right: bool| {
        let line = format!("{key}={}", settings.get(key).unwrap_or_default());
        if is_right { Ok(line) } else { Err(anyhow::anyhow!("slurm.conf has {line}")) }
    };
    let version = format!("answers, with Slurm {}", settings.get("SLURM_VERSION").unwrap_or("of an unknown version"));
    let json = tools.output("squeue", &["--json=list"]).await.map(|_| "its tools can print it".into());
    let scratch = config.slurm.scratch.as_ref().map(|pattern| pattern.0.display().to_string());
    let scratch = scratch.or(settings.private_tmp().map(|plugin| format!("each job's private /tmp, from {plugin}")));
    findings.extend([
        finding("controller", Ok(version), "", ""),
        finding(
            "JSON",
            json,
            "no job is named, so no rule applies",
            "install Slurm's JSON plugins, which it builds with json-c",
        ),
        finding("cgroups", setting("ProctrackType", settings.has_cgroups()), unguarded, APPEND),
        finding(
            "extern steps",
            setting("PrologFlags", settings.has_extern_steps()),
            "a job with no batch script on this node counts as ended 30 s after each step, and logins are not counted",
            APPEND,
        ),
        finding(
            "scratch",
            scratch.context("jobs have no private /tmp"),
            "disk usage is unknown, and has no limit",
            "set slurm.scratch, or have Slurm give each job a private /tmp",
        ),
    ]);
    let accounting = match settings.has_accounting() {
        true => tools.output("sacctmgr", &["--noheader", "show", "cluster"]).await.map(|_| "slurmdbd answers".into()),
        false => None.context("the cluster has no slurmdbd"),
    };
    let effect = "`sacct` has only Slurm's own figures, and a reason only where AdminComment was free";
    findings.push(finding("accounting", accounting, effect, "let this node reach AccountingStorageHost"));
    findings
}
