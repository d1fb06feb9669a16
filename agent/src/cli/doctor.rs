use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;

use super::{
    output::{print, print_json},
    process::require_root,
};
use crate::{
    config::Config,
    control,
    model::{Failure, Finding, NodeView, printable},
    scheduler::htcondor::checkup,
    sensors::{CgroupTree, Probes, topology},
};

/// Show what works on this node, and how to mend the rest
#[derive(clap::Args)]
#[command(after_help = "Exits with 1 only if the agent could not start here.\n\nExample:\n  slotguard doctor --json")]
pub struct Arguments {
    /// [default: /etc/slotguard/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print {"checks": [...]}
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Check {
    name: String,
    ok: bool,
    detail: String,
    effect: Option<&'static str>,
    fix: Option<&'static str>,
}

#[derive(Serialize)]
struct Checks {
    checks: Vec<Check>,
}

impl From<Finding> for Check {
    fn from(Finding { name, outcome, effect, fix }: Finding) -> Self {
        let (ok, detail) = (outcome.is_ok(), outcome.unwrap_or_else(|error| format!("{error:#}")));
        Self { name, ok, detail, effect: (!ok).then_some(effect), fix: (!ok).then_some(fix) }
    }
}

impl Checks {
    fn text(&self) -> String {
        let lines = |check: &Check| {
            let advice = [("so", check.effect), ("fix", check.fix)]
                .map(|(label, text)| Some(format!("{:24}{label}: {}\n", "", text?)));
            let verdict = if check.ok { "ok" } else { "NO" };
            format!(
                "{verdict}  {:20}{}\n{}",
                check.name,
                printable(&check.detail),
                advice.into_iter().flatten().collect::<String>()
            )
        };
        self.checks.iter().map(lines).collect()
    }
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    let config = Config::load(arguments.config.as_deref())?;
    require_root("doctor")?;
    let tree = CgroupTree::find();
    let can_start = tree.is_ok();
    let mut findings = of_cgroups(tree);
    findings.extend(of_probes(&config));
    findings.push(Finding {
        name: "topology".into(),
        outcome: topology::of_this_machine()
            .map(|machine| format!("CPUs {}, memory nodes {}", machine.cpus(), machine.mems())),
        effect: "jobs get no CPUs of their own",
        fix: "check that `lstopo` works",
    });

    let node = control::call::<NodeView>(&control::Request::Node).await;
    let mode = node.as_ref().map_or(config.mode, |node| node.mode);
    if let Ok(node) = &node {
        findings.extend(of_the_running_agent(node).await);
    }
    findings.push(Finding {
        name: "agent".into(),
        outcome: node.map(|node| format!("running in {} mode", node.mode.name())),
        effect: "no job is measured or guarded",
        fix: "run `systemctl start slotguard`",
    });
    if config.htcondor.enabled {
        findings.extend(checkup::run(&Config { mode, ..config }).await);
    }

    let checks = Checks { checks: findings.into_iter().map(Check::from).collect() };
    if arguments.json {
        print_json(&checks)?
    } else {
        print(&checks.text())?
    };
    Ok(if can_start { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn of_cgroups(tree: Result<CgroupTree>) -> Vec<Finding> {
    let offered =
        tree.as_ref().ok().and_then(|tree| tree.open("/").ok()?.read("cgroup.controllers")).unwrap_or_default();
    let fix = "boot with systemd.unified_cgroup_hierarchy=1";
    let outcome = tree.map(|tree| tree.directory("").display().to_string());
    let mut findings = vec![Finding { name: "cgroup v2".into(), outcome, effect: "the agent cannot start", fix }];
    for (name, effect) in [
        ("pids", "jobs get no task limit"),
        ("cpuset", "jobs get no CPUs of their own"),
        ("memory", "memory use and NUMA locality are null"),
        ("io", "block I/O is null"),
    ] {
        let found = offered.split_whitespace().find(|controller| *controller == name);
        let outcome = found.map(|_| "available".into()).context("not in the cgroup v2 tree");
        findings.push(Finding { name: format!("controller {name}"), outcome, effect, fix });
    }
    findings
}

fn of_probes(config: &Config) -> impl Iterator<Item = Finding> {
    Probes::load(&config.wanted_probes(true), &config.probes, false).statuses.into_iter().map(|status| Finding {
        name: format!("probe {}", status.probe.name()),
        outcome: status.failure.map_or(Ok("attaches".into()), |cause| Err(anyhow!(cause))),
        effect: status.probe.loss(),
        fix: match config.probes.disable.contains(&status.probe) {
            true => "remove it from probes.disable",
            false => "use a kernel with BTF that lets root attach tracing programs; SLOTGUARD_LOG=debug shows the verifier's log",
        },
    })
}

async fn of_the_running_agent(node: &NodeView) -> Vec<Finding> {
    const JOBS_NAMED: usize = 5;

    let mut findings = vec![Finding {
        name: "agent health".into(),
        outcome: node.healthy.then(|| "healthy".into()).context("one of its probes is down, or an eviction is overdue"),
        effect: "some jobs are not measured, or not ended",
        fix: "see `journalctl -u slotguard`",
    }];
    let jobs = control::running_jobs().await.unwrap_or_default();
    for Failure { change, cause } in &node.failures {
        let failing = jobs.iter().filter(|job| job.failures.iter().any(|failure| failure.change == *change));
        let names: Vec<&str> = failing.filter_map(|job| job.identity.id.as_deref().or(job.cgroup.as_deref())).collect();
        let subject = match names.split_at_checked(JOBS_NAMED) {
            Some((first, rest @ [_, ..])) => format!("for {} and {} more: ", first.join(", "), rest.len()),
            _ if names.is_empty() => String::new(),
            _ => format!("for {}: ", names.join(", ")),
        };
        findings.push(Finding {
            name: format!("change {change}"),
            outcome: Err(anyhow!("{subject}{cause}")),
            effect: "what slotguard has decided is not in force",
            fix: "remove the cause; the agent tries again every 30 s at the latest",
        });
    }
    findings
}
