use std::{
    collections::BTreeMap,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use nix::unistd::User;
use serde::Serialize;

use super::{
    output::{print, print_json},
    process::require_root,
    show,
};
use crate::{
    config::Config,
    control,
    model::{Failure, Finding, Gap, GapKind, JobView, NodeView, Probe, in_brief, in_one_line, printable},
    scheduler::{
        htcondor::{self, checkup, exercise::Exercise},
        slurm,
    },
    sensors::{
        CgroupTree, Probes,
        cost::{self, Cost},
        topology,
    },
};

/// The startd starts a relay again after 5 s.
const HEALTHY_WITHIN: Duration = Duration::from_secs(8);

/// Show what works on this node, and how to mend the rest
#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 unless the agent runs and the node is healthy, or if the exercise or the timing fails.\n\nExample:\n  slotguard doctor --exercise --schedd ap1.example.org"
)]
pub struct Arguments {
    /// [default: /etc/slotguard/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print {"checks": [...]}, and with --cost also "cost"
    #[arg(long)]
    json: bool,
    /// Also time a few seconds of small calls, to show what each probe adds here, and list the hooks
    #[arg(long)]
    cost: bool,
    /// Where those calls keep their two small files
    #[arg(long, value_name = "FOLDER", default_value = "/var/tmp", requires = "cost")]
    folder: PathBuf,
    /// Also send one small job to this node, and see it found, counted, placed and advertised
    #[arg(long)]
    exercise: bool,
    /// Who submits that job [default: whoever ran sudo, or nobody]
    #[arg(long, value_name = "NAME", requires = "exercise")]
    user: Option<String>,
    /// The access point that takes it [default: this machine's]
    #[arg(long, value_name = "NAME", requires = "exercise")]
    schedd: Option<String>,
    /// How long it may wait for a slot
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = crate::units::parse_time, requires = "exercise")]
    wait: Duration,
}

impl Arguments {
    fn exercise(&self) -> Result<Exercise> {
        let by_sudo = std::env::var("SUDO_USER").ok().filter(|name| name != "root");
        let name = self.user.clone().or(by_sudo).unwrap_or("nobody".into());
        let user = User::from_name(&name)?.with_context(|| format!("there is no user {name:?}"))?;
        Ok(Exercise { user, schedd: self.schedd.clone(), wait: self.wait })
    }
}

#[derive(Serialize)]
struct Check {
    name: String,
    ok: bool,
    detail: String,
    effect: Option<&'static str>,
    fix: Option<String>,
}

#[derive(Serialize)]
struct Checks {
    checks: Vec<Check>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost: Option<Cost>,
}

impl From<Finding> for Check {
    fn from(Finding { name, outcome, effect, fix }: Finding) -> Self {
        let (ok, detail) = (outcome.is_ok(), outcome.unwrap_or_else(|error| format!("{error:#}")));
        Self { name, ok, detail, effect: (!ok).then_some(effect), fix: (!ok).then(|| fix.into()) }
    }
}

impl Checks {
    fn text(&self) -> String {
        let lines = |check: &Check| {
            let advice = [("so", check.effect), ("fix", check.fix.as_deref())]
                .map(|(label, text)| Some(format!("{:24}{label}: {}\n", "", text?)));
            let verdict = if check.ok { "ok" } else { "NO" };
            format!(
                "{verdict}  {:20}{}\n{}",
                check.name,
                printable(&check.detail),
                advice.into_iter().flatten().collect::<String>()
            )
        };
        self.checks.iter().map(lines).chain(self.cost.iter().map(show::cost::text)).collect()
    }
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    let config = Config::load(arguments.config.as_deref())?;
    require_root("doctor")?;
    let exercise = arguments.exercise.then(|| arguments.exercise()).transpose()?;
    let mut findings = of_cgroups(CgroupTree::find());
    let node = settled_node().await;
    let mut succeeds = node.as_ref().is_ok_and(|node| node.healthy);
    findings.extend(of_probes(&config, node.as_ref().ok()));
    findings.push(Finding {
        name: "topology".into(),
        outcome: topology::of_this_machine()
            .map(|machine| format!("CPUs {}, memory nodes {}", machine.cpus(), machine.mems())),
        effect: "jobs get no CPUs of their own",
        fix: "check that `lstopo` works",
    });
    findings.push(Finding {
        name: "pressure".into(),
        outcome: std::fs::read("/proc/pressure/memory")
            .map(|_| "the kernel keeps it".into())
            .context("the kernel keeps no figures"),
        effect: "stall times are null, no CPUs are lent, and memory_limit goes by looks at the job's threads",
        fix: "boot with psi=1",
    });

    let config = Config { mode: node.as_ref().map_or(config.mode, |node| node.mode), ..config };
    let jobs = control::running_jobs().await.ok();
    if let Ok(node) = &node {
        findings.extend(of_the_running_agent(node, jobs.as_deref().unwrap_or_default()));
    }
    findings.push(Finding {
        name: "agent".into(),
        outcome: node.map(|node| format!("running in {} mode", node.mode.name())),
        effect: "no job is measured or guarded",
        fix: "run `systemctl start slotguard`",
    });
    let of_slurm = slurm::checkup::run(&config).await;
    if config.htcondor.enabled && (of_slurm.is_empty() || htcondor::tools::is_installed()) {
        findings.extend(checkup::run(&config).await);
    }
    findings.extend(of_slurm);
    let of_jobs = jobs.as_deref().map(of_jobs).unwrap_or_default();
    let mut checks = Checks { checks: findings.into_iter().map(Check::from).chain(of_jobs).collect(), cost: None };
    if let Some(exercise) = exercise {
        let findings = exercise.run(&config).await;
        succeeds &= findings.iter().all(|finding| finding.outcome.is_ok());
        checks.checks.extend(findings.into_iter().map(Check::from));
    }
    if arguments.cost {
        match cost::measure(&config, &arguments.folder) {
            Ok(cost) => checks.cost = Some(cost),
            Err(error) => {
                succeeds = false;
                let (effect, fix) = ("nothing has been timed", "remove the cause, or choose another --folder");
                checks.checks.push(Finding { name: "cost".into(), outcome: Err(error), effect, fix }.into());
            }
        }
    }

    if arguments.json {
        print_json(&checks)?
    } else {
        print(&checks.text())?
    };
    Ok(if succeeds { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// An agent or a startd that has just started needs a moment to give its evidence, so a node is unhealthy only if it
/// stays so.
async fn settled_node() -> Result<NodeView> {
    let deadline = Instant::now() + HEALTHY_WITHIN;
    loop {
        let node = control::call::<NodeView>(&control::Request::Node).await?;
        if node.healthy || Instant::now() >= deadline {
            return Ok(node);
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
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

fn of_probes(config: &Config, agent: Option<&NodeView>) -> Vec<Finding> {
    let probes = Probes::load(&config.wanted_probes(true), &config.probes, false);
    let cost = probes.is_up(Probe::Io).then(|| of_io_hooks(&probes, agent));
    let of_each = probes.statuses.into_iter().map(|status| Finding {
        name: format!("probe {}", status.probe.name()),
        outcome: status.failure.map_or(Ok("attaches".into()), |cause| Err(anyhow!(cause))),
        effect: status.probe.loss(),
        fix: match config.probes.disable.contains(&status.probe) {
            true => "remove it from probes.disable",
            false => "use a kernel with BTF that lets root attach tracing programs; SLOTGUARD_LOG=debug shows the verifier's log",
        },
    });
    of_each.chain(cost).collect()
}

fn of_io_hooks(probes: &Probes, agent: Option<&NodeView>) -> Finding {
    // The agent's stay for a mount that has gone.
    let general = probes.cause_of_general_io_hooks().or_else(|| agent?.readings.general_io_hooks.clone());
    let (outcome, effect) = match (general, probes.missing_general_io_hook()) {
        (Some(cause), Some(missing)) => (
            Err(anyhow!("the general ones, without {missing}, which this kernel lacks: {cause}")),
            "file I/O is a lower bound, and every read and write on the node costs 100 to 500 instructions more",
        ),
        (Some(cause), None) => (
            Err(anyhow!("the general ones: {cause}")),
            "counts stay exact, but every read and write on the node costs 100 to 500 instructions more, on pipes and \
             sockets too",
        ),
        (None, _) => {
            let second = probes.cause_of_second_io_hook().map(|cause| {
                format!("; beside SquashFS and its like, a read on ext4, XFS, NFS or FUSE passes two, since {cause}")
            });
            (Ok(format!("the file systems' own, so pipes and sockets pay nothing{}", second.unwrap_or_default())), "")
        }
    };
    let fix =
        "none is needed; if the cause can go, remove it and run `slotguard release` between two runs of the agent";
    Finding { name: "io hooks".into(), outcome, effect, fix }
}

fn name_of(job: &JobView) -> &str {
    job.identity.id.as_deref().or(job.cgroup.as_deref()).unwrap_or_default()
}

/// Gives one check for each cause of a gap. A failed change has a check of its own.
fn of_jobs(jobs: &[JobView]) -> Vec<Check> {
    let mut by_cause = BTreeMap::<&str, (&Gap, Vec<&str>)>::new();
    for job in jobs {
        for gap in job.gaps.iter().filter(|gap| gap.kind != GapKind::Limits) {
            by_cause.entry(&gap.cause).or_insert((gap, Vec::new())).1.push(name_of(job));
        }
    }
    let failed = |(gap, names): (&Gap, Vec<&str>)| Check {
        name: format!("jobs {}", gap.kind.name()),
        ok: false,
        detail: format!("for {}: {}", in_brief(&names), gap.cause),
        effect: Some(gap.kind.effect()),
        fix: Some(gap.fix.clone()),
    };
    let guarded = jobs.iter().filter(|job| job.gaps.is_empty()).count();
    let (ok, detail) = (guarded == jobs.len(), format!("{guarded} of {} fully guarded", jobs.len()));
    let all = Check { name: "jobs".into(), ok, detail, effect: None, fix: None };
    [all].into_iter().chain(by_cause.into_values().map(failed)).collect()
}

fn of_the_running_agent(node: &NodeView, jobs: &[JobView]) -> Vec<Finding> {
    let mut findings = vec![Finding {
        name: "agent health".into(),
        outcome: in_one_line(&node.problems).map_or(Ok("healthy".into()), |causes| Err(anyhow!(causes))),
        effect: "some jobs are not measured, or would not be ended",
        fix: "see the other checks that fail, and `journalctl -u slotguard`",
    }];
    for Failure { change, cause } in &node.failures {
        let failing = jobs.iter().filter(|job| job.failures.iter().any(|failure| failure.change == *change));
        let names: Vec<&str> = failing.map(name_of).collect();
        let subject = if names.is_empty() { String::new() } else { format!("for {}: ", in_brief(&names)) };
        findings.push(Finding {
            name: format!("change {change}"),
            outcome: Err(anyhow!("{subject}{cause}")),
            effect: "what slotguard has decided is not in force",
            fix: "remove the cause; the agent tries again every 30 s at the latest",
        });
    }
    findings
}
