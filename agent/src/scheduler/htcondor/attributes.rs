//! The attributes that the relay publishes, and when a change to them is worth sending.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::{job_ads, wording};
use crate::model::{AgentView, JobView, NodeView, PermitState, in_one_line, printable};
use crate::scheduler::figures;

pub const GROWTH_PREFIX: &str = "SlotguardGrowth_";
/// A change too small to matter is sent after this long.
pub const SMALL_CHANGES_AFTER: Duration = Duration::from_secs(300);
const MEBIBYTE: f64 = (1 << 20) as f64;

#[derive(Clone, PartialEq)]
pub enum Value {
    /// Any change is sent at once.
    Fact(String),
    /// A change matters from this size on.
    Reading { number: f64, step: f64 },
    /// Of a job that has run for that many seconds. It goes with the rest, and at longer and longer intervals.
    Summary { literal: String, seconds: f64 },
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fact(literal) | Self::Summary { literal, .. } => literal.fmt(f),
            Self::Reading { number, .. } => number.fmt(f),
        }
    }
}

/// What is absent is undefined.
pub type Attributes = BTreeMap<String, Value>;

pub fn by_slot(jobs: &[JobView]) -> BTreeMap<&str, &JobView> {
    jobs.iter().filter_map(|job| Some((job.busy_slot()?, job))).collect()
}

pub const EVICTION: &str = "SlotguardEviction";
pub const AT_ONCE: &str = "SlotguardAtOnce";
pub const RETIRED: &str = "SlotguardRetired";
pub const DISK_USAGE: &str = "SlotguardDiskUsage";
pub const SLOT_ATTRIBUTES: [&str; 18] = [
    "SlotguardJob",
    "SlotguardJobStart",
    "SlotguardVerdict",
    "SlotguardReason",
    EVICTION,
    AT_ONCE,
    RETIRED,
    DISK_USAGE,
    "SlotguardForks",
    "SlotguardTasks",
    "SlotguardReadBytes",
    "SlotguardWriteBytes",
    "SlotguardIoLowerBound",
    "SlotguardNumaLocality",
    "SlotguardMemoryPeak",
    "SlotguardOomKills",
    "SlotguardOperations",
    job_ads::FIGURES,
];
pub const PEAK_SCRATCH: &str = "SlotguardScratchUsage";
pub const RECENT_SCRATCH: &str = "RecentSlotguardScratchUsage";

pub const NODE_ATTRIBUTES: [&str; 14] = [
    "SlotguardVersion",
    "SlotguardMode",
    "SlotguardBothModes",
    "SlotguardListen",
    "SlotguardTls",
    "SlotguardHealthy",
    "SlotguardProblem",
    "SlotguardRestartPending",
    "SlotguardClosed",
    "SlotguardNumaFreeCpus",
    "SlotguardScratchFree",
    "SlotguardCpuPressure",
    "SlotguardMemoryPressure",
    "SlotguardIoPressure",
];
/// The negotiator counts this too, and the job's own `ConcurrencyLimits` stay as they are.
pub const PERMITS: &str = "PreemptingConcurrencyLimits";

/// In place of the node, the relay may have the reason why it knows nothing of it.
pub fn of_node(node: Result<&NodeView, &str>, agent: Option<&AgentView>, restart_pending: bool) -> Attributes {
    let problem = node.map_or_else(|cause| Some(cause.into()), |node| in_one_line(&node.problems));
    let node = node.ok();
    let pressure = node.map(|node| node.readings.pressure).unwrap_or_default();
    let [cpu, memory, io] = pressure.map(|share| share.map(|share| reading(share, 0.0, 0.1)));
    let free_cpus = node.and_then(|node| node.domains.iter().filter_map(|domain| domain.free_cpus).max());
    let values = [
        Some(Value::Fact(quoted(agent.map_or(env!("CARGO_PKG_VERSION"), |agent| &agent.version)))),
        node.map(|node| Value::Fact(quoted(node.mode.name()))),
        node.filter(|node| node.has_both_modes).map(|_| flag(true)),
        agent.map(|agent| Value::Fact(quoted(&agent.listen))),
        agent.map(|agent| flag(agent.has_tls)),
        Some(flag(node.is_some_and(|node| node.healthy))),
        problem.map(|causes| Value::Fact(quoted(&causes))),
        Some(flag(restart_pending)),
        node.map(|node| flag(node.closed)),
        free_cpus.map(|cpus| reading(cpus as f64, 0.0, 1.0)),
        node.and_then(|node| node.unreserved_scratch_bytes).map(|bytes| reading((bytes >> 10) as f64, 0.02, 102_400.0)),
        cpu,
        memory,
        io,
    ];
    named(NODE_ATTRIBUTES, values).collect()
}

fn flag(value: bool) -> Value {
    Value::Fact(value.to_string())
}

pub fn of_slot(job: &JobView) -> Attributes {
    let (sample, verdict) = (&job.sample, job.verdict.as_ref());
    let text = |text: &str| Value::Fact(quoted(text));
    let count = |count: Option<u64>, least| count.map(|count| reading(count as f64, 0.1, least));
    let values = [
        job.identity.global_id.as_deref().map(text),
        job.identity.started_at.map(|start| Value::Fact(start.to_string())),
        verdict.map(|verdict| text(verdict.rule.name())),
        verdict.map(|verdict| text(&wording::reason(job, verdict))),
        job.eviction.map(|action| text(action.name())),
        job.eviction.map(|_| flag(job.eviction_at_once)),
        job.eviction_retired.then(|| flag(true)),
        sample.disk.bytes.map(kibibytes),
        count(sample.forks.processes, 1.0),
        count(sample.forks.live, 1.0),
        count(sample.io.read_bytes, MEBIBYTE),
        count(sample.io.write_bytes, MEBIBYTE),
        sample.io.lower_bound.then(|| reading(1.0, 0.0, 1.0)),
        sample.numa.locality.map(|locality| reading(locality, 0.0, 0.05)),
        sample.memory.peak_used_bytes.map(|bytes| reading(bytes.div_ceil(1 << 20) as f64, 0.05, 16.0)),
        count(sample.memory.oom_kills, 1.0),
        count(sample.operations(), 1000.0),
        job.run_seconds
            .zip(figures::encode(job, None))
            .map(|(seconds, figures)| Value::Summary { literal: quoted(&figures), seconds }),
    ];
    let growth = sample
        .growth
        .iter()
        .map(|(volume, &bytes)| (format!("{GROWTH_PREFIX}{volume}"), reading(bytes as f64, 0.01, MEBIBYTE)));
    let permits: Vec<&str> =
        job.permits.iter().filter(|permit| permit.state != PermitState::Waiting).map(|permit| &*permit.name).collect();
    let permits = named([PERMITS], [(!permits.is_empty()).then(|| text(&permits.join(",")))]);
    named(SLOT_ATTRIBUTES, values).chain(growth).chain(permits).collect()
}

fn named<const N: usize>(names: [&str; N], values: [Option<Value>; N]) -> impl Iterator<Item = (String, Value)> {
    names.into_iter().zip(values).filter_map(|(name, value)| Some((name.to_owned(), value?)))
}

/// Matters when it moves by that share of itself, and by `least`.
fn reading(number: f64, share: f64, least: f64) -> Value {
    Value::Reading { number, step: (number.abs() * share).max(least) }
}

pub fn kibibytes(bytes: u64) -> Value {
    reading(bytes.div_ceil(1024) as f64, 0.01, 1024.0)
}

pub fn facts_differ(old: &Attributes, new: &Attributes) -> bool {
    let is_fact = |(_, value): &(&String, &Value)| matches!(value, Value::Fact(_));
    old.is_empty() != new.is_empty() || !old.iter().filter(is_fact).eq(new.iter().filter(is_fact))
}

pub fn readings_differ(old: &Attributes, new: &Attributes) -> bool {
    let has_moved = |pair| match pair {
        (&Value::Reading { number: was, step }, &Value::Reading { number, .. }) => (number - was).abs() >= step,
        (&Value::Summary { seconds: was, .. }, &Value::Summary { seconds, .. }) => {
            seconds - was >= (was / 2.0).max(10.0)
        }
        _ => false,
    };
    !old.keys().eq(new.keys()) || old.values().zip(new.values()).any(has_moved)
}

/// The old ClassAd syntax has no safe escape for a backslash or a line end.
pub fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(text).replace('"', "'").replace('\\', "/"))
}

#[cfg(test)]
pub mod samples {
    use crate::model::{Action, JobView, Rule, Verdict};

    pub fn using(kibibytes: u64) -> JobView {
        let mut job = JobView::default();
        job.identity.slot = Some("slot1_1@node".into());
        job.identity.global_id = Some("ap#1.0#5".into());
        job.sample.disk.bytes = Some(kibibytes * 1024);
        job.sample.growth.insert("out".into(), -5);
        job
    }

    pub fn bomb(eviction: Option<Action>) -> JobView {
        let verdict = Some(Verdict { rule: Rule::named("fork_bomb"), action: Action::Hold, reason: "why".into() });
        JobView { verdict, eviction, ..using(0) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_manual_lists_every_attribute() {
        let manual = include_str!("../../../../docs/reference/htcondor.md");
        for name in SLOT_ATTRIBUTES.into_iter().chain(NODE_ATTRIBUTES).chain([PEAK_SCRATCH, RECENT_SCRATCH, PERMITS]) {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_stays_one_string(text in r#"[a\\"\n\r\x00é =-]*"#) {
            let literal = quoted(&text);
            prop_assert!(!literal[1..literal.len() - 1].contains(['"', '\\', '\n', '\r', '\0']));
        }
    }
}
