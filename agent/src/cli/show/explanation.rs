//! What `explain` and `history` tell a person.

use std::time::{Duration, SystemTime};

use super::{table, time_use};
use crate::{
    model::{Check, Entry, Event, GapKind, JobState, JobView, Mode, PermitState, Rule, Source, printable},
    scheduler::{htcondor, slurm},
};

pub fn history(entries: &[Entry]) -> String {
    if entries.is_empty() {
        return "Nothing has been recorded.\n".into();
    }
    let row = |entry: &Entry| {
        let identity = &entry.job.identity;
        let [id, slot, owner] = [identity.id.as_deref(), identity.short_slot(), identity.owner.as_deref()]
            .map(|text| text.unwrap_or("-").into());
        [time(entry.time), id, slot, owner, entry.event.name().into(), entry.actor.clone(), summary(entry)]
    };
    table::plain(["TIME", "JOB", "SLOT", "OWNER", "EVENT", "BY", "WHAT"], entries.iter().map(row))
}

/// `entries` are the job's own.
pub fn of_job(job: &JobView, checks: &[Check], entries: &[Entry]) -> String {
    let identity = &job.identity;
    let [id, slot, owner] =
        [&identity.id, &identity.slot, &identity.owner].map(|text| text.as_deref().unwrap_or("unknown"));
    let mut lines = vec![format!("Job {id} of {owner} on {slot}: {}", job.state.name())];
    lines.extend(job.verdicts.iter().map(|verdict| format!("Verdict ({}) {}", verdict.action.name(), verdict.reason)));
    lines.extend(outlook(job));
    lines.extend(table::oom_kills(job));
    lines.extend(job.advice.iter().map(|advice| format!("Advice: {}", advice.text)));
    let mut text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    if !checks.is_empty() {
        let row = |check: &Check| {
            [check.rule.name().into(), check.action.name().into(), check.reading.clone(), check.threshold.clone()]
        };
        text += &format!("\n{}", table::plain(["RULE", "ACTION", "READING", "THRESHOLD"], checks.iter().map(row)));
    }
    text.extend([table::mounts(job), table::payloads(job)].into_iter().flatten().map(|table| format!("\n{table}")));
    text += &time_use::text(job);
    if !entries.is_empty() {
        let row = |entry: &Entry| [time(entry.time), entry.actor.clone(), summary(entry)];
        text += &format!("\n{}", table::plain(["TIME", "BY", "WHAT"], entries.iter().map(row)));
    }
    text
}

/// Why nothing more has happened, or what comes next.
fn outlook(job: &JobView) -> Vec<String> {
    let by_its_scheduler = match job.identity.source {
        Source::Htcondor => htcondor::outlook(job),
        Source::Slurm => slurm::wording::outlook(job),
        _ => None,
    };
    let standing = match job.eviction {
        _ if matches!(job.state, JobState::Ended | JobState::Unguarded) => None,
        _ if job.state == JobState::Starting && by_its_scheduler.is_none() => {
            Some("It has no process: its files are being transferred, or its image is.")
        }
        Some(_) if job.eviction_overdue => Some("Its eviction is overdue: run `slotguard doctor`."),
        _ if by_its_scheduler.is_some() => by_its_scheduler,
        Some(_) => Some("Waiting for its processes to exit."),
        None if job.verdicts.iter().any(|verdict| verdict.action.evicts()) => {
            Some("It is judged in watch mode, so it is left to run.")
        }
        None if job.swarming => {
            Some("Its processes are multiplying. It is a fork bomb only if they reach one of its limits.")
        }
        None if job.pardoned => Some("An admin has pardoned it, so no rule applies."),
        None if job.pilot => {
            Some("It is a pilot: unless pilots.evict is set, rules only report it, or end one payload.")
        }
        None if job.verdicts.is_empty() => Some("It breaks no rule."),
        None => None,
    };
    let permits = job.permits.iter().map(|permit| match permit.state {
        PermitState::Held => format!("It holds a claim on {}.", permit.name),
        _ => format!("Waiting for a free {}.", permit.name),
    });
    let failures = job
        .failures
        .iter()
        .map(|failure| format!("A change ({}) has failed, and is tried again: {}", failure.change, failure.cause));
    let gaps = job.gaps.iter().filter(|gap| gap.kind != GapKind::Limits).map(table::of_gap);
    standing.map(String::from).into_iter().chain(gaps).chain(permits).chain(failures).collect()
}

fn summary(entry: &Entry) -> String {
    match (&entry.verdict, entry.event) {
        (Some(verdict), Event::Verdict) => {
            let is_in_force =
                entry.mode == Mode::Enforce || (verdict.rule == Rule::ADMIN && entry.job.eviction.is_some());
            format!(
                "({}{}) {}",
                if is_in_force { "" } else { "watch mode, would " },
                verdict.action.name(),
                verdict.reason
            )
        }
        (_, Event::Ended) => format!("{}; {}", entry.detail, table::totals(&entry.job)),
        _ => entry.detail.clone(),
    }
}

pub fn time(seconds: u64) -> String {
    // Later times have no RFC 3339 form.
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(253_402_300_799)))
        .to_string()
}
