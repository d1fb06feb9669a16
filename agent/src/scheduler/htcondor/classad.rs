//! The records that the relay prints for the startd to merge into slot ads.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::figures;
use crate::model::{JobState, JobView, NodeView, PermitState, Source, printable};

pub const GROWTH_PREFIX: &str = "SlotguardGrowth_";
/// Between two batches of readings. Each record makes the startd rebuild its ads.
const BATCH_EVERY: Duration = Duration::from_secs(3);
/// A change too small to matter is sent after this long.
const SMALL_CHANGES_AFTER: Duration = Duration::from_secs(300);
const MEBIBYTE: f64 = (1 << 20) as f64;

/// Which of the two cron jobs this is. The startd treats records with job metrics differently.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Audience {
    #[default]
    Slot,
    JobAd,
}

#[derive(Clone, PartialEq)]
enum Value {
    /// Any change is sent at once.
    Fact(String),
    /// A change matters from this size on.
    Reading { number: f64, step: f64 },
    /// Of a job that has run for that many seconds. It goes with the rest, and at longer and longer intervals.
    Summary { literal: String, seconds: f64 },
}

/// What is absent is undefined.
type Attributes = BTreeMap<String, Value>;

/// Remembers what the startd has been told, since merging never deletes an attribute.
#[derive(Default)]
pub struct Publisher {
    audience: Audience,
    sent: BTreeMap<String, (Instant, Attributes)>,
    next_batch: Option<Instant>,
    node: Option<(Instant, Attributes)>,
    /// Something was sent that matchmaking depends on.
    pub is_urgent: bool,
}

impl Publisher {
    pub fn new(audience: Audience) -> Self {
        Self { audience, ..Self::default() }
    }

    /// A record for each slot whose attributes have changed enough.
    pub fn update(&mut self, jobs: &[JobView], now: Instant) -> String {
        let mut slots: BTreeMap<String, Option<&JobView>> = self.sent.keys().map(|slot| (slot.clone(), None)).collect();
        for job in jobs.iter().filter(|job| job.identity.source == Source::Htcondor) {
            let Some(slot) = &job.identity.slot else { continue };
            let current = slots.entry(slot.clone()).or_default();
            if job.state != JobState::Ended {
                *current = Some(job);
            }
        }
        let batch_is_due = self.next_batch.is_none_or(|due| now >= due);
        let mut records = String::new();
        for (slot, job) in slots {
            let new = job.map(if self.audience == Audience::Slot { of_slot } else { of_job_ad }).unwrap_or_default();
            let old = self.sent.get(&slot);
            let is_due = old.is_none_or(|(sent_at, old)| {
                let is_overdue = now - *sent_at >= SMALL_CHANGES_AFTER && new != *old;
                facts_differ(old, &new) || (batch_is_due && (is_overdue || readings_differ(old, &new)))
            });
            if is_due {
                // The startd does not count the metrics in the first record of a tag.
                let copies = if old.is_none() && self.audience == Audience::JobAd { 2 } else { 1 };
                records += &self.record(&slot, &new).repeat(copies);
                self.is_urgent |= old.and_then(|(_, old)| old.get(PERMITS)) != new.get(PERMITS);
                self.sent.insert(slot, (now, new));
            }
        }
        if batch_is_due && !records.is_empty() {
            self.next_batch = Some(now + BATCH_EVERY);
        }
        records
    }

    /// One record for every slot. With no `node`, the agent is down.
    pub fn update_node(&mut self, node: Option<&NodeView>, restart_pending: bool, now: Instant) -> String {
        let new = of_node(node, restart_pending);
        let has_new_facts = self.node.as_ref().is_none_or(|(_, old)| facts_differ(old, &new));
        let has_new_readings =
            |(sent_at, old): &(Instant, _)| now - *sent_at >= BATCH_EVERY && readings_differ(old, &new);
        if self.audience == Audience::JobAd || !(has_new_facts || self.node.as_ref().is_some_and(has_new_readings)) {
            return String::new();
        }
        self.is_urgent |= has_new_facts;
        let record = format!("{}- node\n", body(NODE_ATTRIBUTES, &new));
        self.node = Some((now, new));
        record
    }

    fn record(&self, slot: &str, new: &Attributes) -> String {
        let earlier = self.sent.get(slot).into_iter().flat_map(|(_, old)| old.keys().map(String::as_str));
        let body = match self.audience {
            Audience::Slot => body(SLOT_ATTRIBUTES.into_iter().chain(earlier), new),
            Audience::JobAd => body([RECENT_SCRATCH], new),
        };
        let tag = slot.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        format!("SlotMergeConstraint = TARGET.Name =?= {}\n{body}- {tag}\n", quoted(slot))
    }
}

/// Those of `names` that have no value are undefined.
fn body<'a>(names: impl IntoIterator<Item = &'a str>, values: &'a Attributes) -> String {
    let mut lines: BTreeMap<&str, String> = names.into_iter().map(|name| (name, "undefined".into())).collect();
    lines.extend(values.iter().map(|(name, value)| match value {
        Value::Fact(literal) | Value::Summary { literal, .. } => (&**name, literal.clone()),
        Value::Reading { number, .. } => (&**name, number.to_string()),
    }));
    lines.iter().map(|(name, literal)| format!("{name} = {literal}\n")).collect()
}

/// A record that makes the startd update the collector. From 25.11 it sends only the slots that the record matches.
pub const PUSH: &str = "SlotMergeConstraint = true\n- push update:true\n";

const SLOT_ATTRIBUTES: [&str; 17] = [
    "SlotguardJob",
    "SlotguardJobStart",
    "SlotguardVerdict",
    "SlotguardReason",
    "SlotguardEviction",
    "SlotguardAtOnce",
    "SlotguardRetired",
    "SlotguardDiskUsage",
    "SlotguardForks",
    "SlotguardTasks",
    "SlotguardReadBytes",
    "SlotguardWriteBytes",
    "SlotguardNumaLocality",
    "SlotguardMemoryPeak",
    "SlotguardOomKills",
    "SlotguardOperations",
    figures::ATTRIBUTE,
];
const RECENT_SCRATCH: &str = "RecentSlotguardScratchUsage";

const NODE_ATTRIBUTES: [&str; 8] = [
    "SlotguardHealthy",
    "SlotguardRestartPending",
    "SlotguardClosed",
    "SlotguardNumaFreeCpus",
    "SlotguardScratchFree",
    "SlotguardCpuPressure",
    "SlotguardMemoryPressure",
    "SlotguardIoPressure",
];
/// The negotiator counts this too, and the job's own `ConcurrencyLimits` stay as they are.
const PERMITS: &str = "PreemptingConcurrencyLimits";

fn of_node(node: Option<&NodeView>, restart_pending: bool) -> Attributes {
    let pressure = node.map(|node| node.readings.pressure).unwrap_or_default();
    let [cpu, memory, io] = pressure.map(|share| share.map(|share| reading(share, 0.0, 0.1)));
    let free_cpus = node.and_then(|node| node.domains.iter().filter_map(|domain| domain.free_cpus).max());
    let values = [
        Some(flag(node.is_some_and(|node| node.healthy))),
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

fn of_slot(job: &JobView) -> Attributes {
    let (sample, verdict) = (&job.sample, job.verdict.as_ref());
    let text = |text: &str| Value::Fact(quoted(text));
    let count = |count: Option<u64>, least| count.map(|count| reading(count as f64, 0.1, least));
    let values = [
        job.identity.global_id.as_deref().map(text),
        job.identity.started_at.map(|start| Value::Fact(start.to_string())),
        verdict.map(|verdict| text(verdict.rule.name())),
        verdict.map(|verdict| text(&verdict.reason)),
        job.eviction.map(|action| text(action.name())),
        job.eviction.map(|_| flag(job.eviction_at_once)),
        job.eviction_retired.then(|| flag(true)),
        sample.disk.bytes.map(kibibytes),
        count(sample.forks.processes, 1.0),
        count(sample.forks.live, 1.0),
        count(sample.io.read_bytes, MEBIBYTE),
        count(sample.io.write_bytes, MEBIBYTE),
        sample.numa.locality.map(|locality| reading(locality, 0.0, 0.05)),
        sample.memory.peak_used_bytes.map(|bytes| reading(bytes.div_ceil(1 << 20) as f64, 0.05, 16.0)),
        count(sample.memory.oom_kills, 1.0),
        count(sample.operations(), 1000.0),
        job.run_seconds
            .zip(figures::encode(job))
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

fn of_job_ad(job: &JobView) -> Attributes {
    let disk = &job.sample.disk;
    named(
        ["UptimeSlotguardScratchPeakUsage", RECENT_SCRATCH],
        [disk.peak_bytes, disk.bytes].map(|bytes| bytes.map(kibibytes)),
    )
    .collect()
}

fn named<const N: usize>(names: [&str; N], values: [Option<Value>; N]) -> impl Iterator<Item = (String, Value)> {
    names.into_iter().zip(values).filter_map(|(name, value)| Some((name.to_owned(), value?)))
}

/// Matters when it moves by that share of itself, and by `least`.
fn reading(number: f64, share: f64, least: f64) -> Value {
    Value::Reading { number, step: (number.abs() * share).max(least) }
}

fn kibibytes(bytes: u64) -> Value {
    reading(bytes.div_ceil(1024) as f64, 0.01, 1024.0)
}

fn facts_differ(old: &Attributes, new: &Attributes) -> bool {
    let is_fact = |(_, value): &(&String, &Value)| matches!(value, Value::Fact(_));
    old.is_empty() != new.is_empty() || !old.iter().filter(is_fact).eq(new.iter().filter(is_fact))
}

fn readings_differ(old: &Attributes, new: &Attributes) -> bool {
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
fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(text).replace('"', "'").replace('\\', "/"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::{Action, Rule, Verdict};

    fn using(kibibytes: u64) -> JobView {
        let mut job = JobView::default();
        (job.identity.slot, job.identity.global_id) = (Some("slot1_1@node".into()), Some("ap#1.0#5".into()));
        job.sample.disk.bytes = Some(kibibytes * 1024);
        job.sample.growth.insert("out".into(), -5);
        job
    }

    fn bomb(eviction: Option<Action>) -> JobView {
        let verdict = Some(Verdict { rule: Rule::named("fork_bomb"), action: Action::Hold, reason: "why".into() });
        JobView { verdict, eviction, ..using(0) }
    }

    #[test]
    fn sends_a_verdict_at_once_and_withdraws_everything_with_the_job() {
        let (mut publisher, now) = (Publisher::default(), Instant::now());
        assert!(publisher.update(&[using(0)], now).contains("SlotguardGrowth_out = -5\n"));
        let first = publisher.update(&[bomb(Some(Action::Hold))], now);
        assert!(first.starts_with("SlotMergeConstraint = TARGET.Name =?= \"slot1_1@node\"\n"), "{first}");
        assert!(first.contains("SlotguardEviction = \"hold\"\n") && first.contains("Job = \"ap#1.0#5\"\n"), "{first}");
        assert_eq!(publisher.update(&[bomb(Some(Action::Hold))], now), "");
        assert_eq!(publisher.update(&[], now).matches("= undefined\n").count(), SLOT_ATTRIBUTES.len() + 1);
    }

    #[test]
    fn a_watched_verdict_asks_for_no_eviction() {
        let record = Publisher::default().update(&[bomb(None)], Instant::now());
        assert!(
            record.contains("SlotguardVerdict = \"fork_bomb\"") && record.contains("SlotguardEviction = undefined")
        );
    }

    #[test]
    fn readings_go_in_batches_and_small_changes_wait() {
        let (mut publisher, start) = (Publisher::default(), Instant::now());
        let steps = [(0, 50), (1, 5000), (3, 5000), (9, 6000), (10, 6024), (400, 6025), (800, 6025)];
        let sent = steps.map(|(second, kibibytes)| {
            let record = publisher.update(&[using(kibibytes)], start + Duration::from_secs(second));
            record.contains(&format!("SlotguardDiskUsage = {kibibytes}\n"))
        });
        assert_eq!(sent, [true, false, true, false, true, true, false]);
    }

    #[test]
    fn the_manual_lists_every_attribute() {
        let manual = include_str!("../../../../docs/htcondor.md");
        for name in SLOT_ATTRIBUTES.into_iter().chain(NODE_ATTRIBUTES).chain([RECENT_SCRATCH, PERMITS]) {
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
