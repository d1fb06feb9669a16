use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;

use crate::{
    config::Config,
    export::control,
    model::NodeView,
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

#[derive(Default, Serialize)]
struct Findings {
    checks: Vec<Check>,
}

impl Findings {
    fn add(&mut self, name: impl Into<String>, outcome: Result<String>, effect: &'static str, fix: &'static str) {
        let failed = outcome.is_err();
        let detail = outcome.unwrap_or_else(|error| format!("{error:#}"));
        self.checks.push(Check {
            name: name.into(),
            ok: !failed,
            detail,
            effect: failed.then_some(effect),
            fix: failed.then_some(fix),
        });
    }

    fn text(&self) -> String {
        let lines = |check: &Check| {
            let advice = [("so", check.effect), ("fix", check.fix)]
                .map(|(label, text)| Some(format!("{:24}{label}: {}\n", "", text?)));
            let verdict = if check.ok { "ok" } else { "NO" };
            format!(
                "{verdict}  {:20}{}\n{}",
                check.name,
                check.detail,
                advice.into_iter().flatten().collect::<String>()
            )
        };
        self.checks.iter().map(lines).collect()
    }
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    let config = Config::load(arguments.config.as_deref())?;
    super::require_root("doctor")?;
    let mut findings = Findings::default();

    let tree = CgroupTree::find();
    let can_start = tree.is_ok();
    let controllers =
        tree.as_ref().ok().and_then(|tree| tree.open("/").ok()?.read("cgroup.controllers")).unwrap_or_default();
    let unified = "boot with systemd.unified_cgroup_hierarchy=1";
    findings.add(
        "cgroup v2",
        tree.map(|tree| tree.directory("").display().to_string()),
        "the agent cannot start",
        unified,
    );
    for (name, effect) in [
        ("pids", "jobs get no task limit"),
        ("cpuset", "jobs get no CPUs of their own"),
        ("memory", "memory use and NUMA locality are null"),
        ("io", "block I/O is null"),
    ] {
        let found = controllers.split_whitespace().find(|controller| *controller == name);
        findings.add(
            format!("controller {name}"),
            found.map(|_| "available".into()).context("not in the cgroup v2 tree"),
            effect,
            unified,
        );
    }

    let fix =
        "use a kernel with BTF that lets root attach tracing programs; SLOTGUARD_LOG=debug shows the verifier's log";
    for status in Probes::load(&config.wanted_probes(true), &config.probes, false).statuses {
        let fix = if config.probes.disable.contains(&status.probe) { "remove it from probes.disable" } else { fix };
        let outcome = status.failure.map_or(Ok("attaches".into()), |cause| Err(anyhow!(cause)));
        findings.add(format!("probe {}", status.probe.name()), outcome, status.probe.loss(), fix);
    }
    let shape =
        topology::of_this_machine().map(|machine| format!("CPUs {}, memory nodes {}", machine.cpus(), machine.mems()));
    findings.add("topology", shape, "jobs get no CPUs of their own", "check that `lstopo` works");

    let node = control::call::<NodeView>(&control::Request::Node).await;
    let mode = node.as_ref().map_or(config.mode, |node| node.mode);
    if let Ok(node) = &node {
        let health =
            node.healthy.then(|| "healthy".into()).context("one of its probes is down, or an eviction is overdue");
        findings.add(
            "agent health",
            health,
            "some jobs are not measured, or not ended",
            "see `journalctl -u slotguard`",
        );
    }
    let agent = node.map(|node| format!("running in {} mode", node.mode.name()));
    findings.add("agent", agent, "no job is measured or guarded", "run `systemctl start slotguard`");
    if config.htcondor.enabled {
        for finding in checkup::run(&Config { mode, ..config }).await {
            findings.add(finding.name, finding.outcome, finding.effect, finding.fix);
        }
    }

    if arguments.json {
        super::print_json(&findings)?
    } else {
        super::print(&findings.text())?
    };
    Ok(if can_start { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
