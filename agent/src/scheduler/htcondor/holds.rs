//! What a job's ad says of the hold or the eviction that ended its last run.

use super::{ad::Ad, job_times};
use crate::{
    advice::lacked_under,
    model::{Action, GivenVerdict, Hold, JobView, Mode, QueueStatus, Rule, Topic, Verdict},
    policy::RULES,
    units::parse_size,
};

/// The starter's code for a job that has passed its request, and the subcodes that later versions and site policies give.
const OUT_OF_RESOURCES: u64 = 34;
const OUT_OF_MEMORY: u64 = 102;
const OUT_OF_DISK: u64 = 104;
/// The code of a hold by the node's policy, such as slotguard's.
const BY_THE_STARTD: u64 = 21;
const HELD: u64 = 5;

/// Release and removal move a hold's attributes to others, which then stay through every later run.
fn attributes(ad: &Ad, status: QueueStatus) -> Option<[&'static str; 3]> {
    let was_held_last = ad.number("LastJobStatus") == Some(HELD) || job_times::runs(ad) <= 1;
    match status {
        QueueStatus::Held => Some(["HoldReason", "HoldReasonCode", "HoldReasonSubCode"]),
        QueueStatus::Removed | QueueStatus::Idle if was_held_last && ad.number("LastHoldReasonCode").is_some() => {
            Some(["LastHoldReason", "LastHoldReasonCode", "LastHoldReasonSubCode"])
        }
        QueueStatus::Evicted | QueueStatus::Idle => Some(["VacateReason", "VacateReasonCode", "VacateReasonSubCode"]),
        _ => None,
    }
}

/// Adds to `job` what the reason tells. A job that is held is gone before its figures can reach its ad.
pub fn read(ad: &Ad, status: QueueStatus, job: &mut JobView) -> Option<Hold> {
    let [reason, code, subcode] = attributes(ad, status)?;
    let (reason, code, subcode) =
        (ad.text(reason).filter(|text| !text.is_empty()), ad.number(code), ad.number(subcode));
    let text = reason.as_deref().unwrap_or_default();
    let rule = take_verdict(text, job);
    let lacked = match (&rule, code, subcode) {
        (Some(rule), ..) => lacked_under(rule),
        (_, Some(OUT_OF_RESOURCES | BY_THE_STARTD), Some(OUT_OF_DISK)) => Some(Topic::Disk),
        (_, Some(OUT_OF_RESOURCES), _) if text.contains("request_disk") => Some(Topic::Disk),
        (_, Some(OUT_OF_RESOURCES), _) | (_, Some(BY_THE_STARTD), Some(OUT_OF_MEMORY)) => Some(Topic::Memory),
        _ => None,
    };
    if code == Some(OUT_OF_RESOURCES) && lacked == Some(Topic::Memory) {
        job.sample.memory.oom_kills = job.sample.memory.oom_kills.max(Some(1));
    }
    let advised =
        text.rsplit_once(" Try request_").and_then(|(_, line)| line.split_once(" = ")).filter(|_| rule.is_some());
    let advised_bytes = advised.and_then(|(_, size)| parse_size(&format!("{}iB", size.trim_end_matches('.'))).ok());
    let is_a_hold = status != QueueStatus::Idle && status != QueueStatus::Evicted;
    (is_a_hold || lacked.is_some() || rule.is_some()).then_some(Hold { reason, lacked, advised_bytes })
}

/// Adds the verdicts for which the job has been held to those that it was given, even if it has run again since.
pub fn note_as_given(ad: &Ad, job: &mut JobView) {
    let of_each_kind = [
        ("LastHoldReason", "LastHoldReasonCode", "LastVacateTime"),
        ("HoldReason", "HoldReasonCode", "EnteredCurrentStatus"),
        ("VacateReason", "VacateReasonCode", "LastVacateTime"),
    ];
    for (reason, _, time) in of_each_kind.into_iter().filter(|(_, code, _)| ad.number(code) == Some(BY_THE_STARTD)) {
        let Some(verdict) = ad.text(reason).and_then(|text| verdict_in(&text)) else { continue };
        let time = [time, "EpochWriteDate", "EnteredCurrentStatus"].into_iter().find_map(|name| ad.number(name));
        let is_the_same = |given: &GivenVerdict| {
            (&given.verdict.rule, given.verdict.action, given.mode) == (&verdict.rule, Action::Hold, Mode::Enforce)
        };
        if !job.verdicts_given.iter().any(is_the_same) {
            job.verdicts_given.extend(time.map(|time| GivenVerdict { time, mode: Mode::Enforce, verdict }));
        }
    }
}

/// `None` if the reason is not one of slotguard's.
fn verdict_in(reason: &str) -> Option<Verdict> {
    // HTCondor puts the slot's name before it.
    let own = reason.strip_prefix("Error from ").and_then(|rest| rest.split_once(": ")).map_or(reason, |(_, own)| own);
    let rule = RULES.iter().find(|rule| own.split_once(": ").is_some_and(|(name, _)| name == rule.name()))?.clone();
    Some(Verdict { rule, action: Action::Hold, reason: own.into() })
}

/// If the reason is one of slotguard's, gives the job that verdict and the sizes in it.
fn take_verdict(reason: &str, job: &mut JobView) -> Option<Rule> {
    let verdict = verdict_in(reason)?;
    let size_after = |words| {
        let mut words = verdict.reason.split_once(words)?.1.split([' ', ',']);
        parse_size(&format!("{}{}", words.next()?, words.next()?.trim_end_matches('.'))).ok()
    };
    job.sample.disk.peak_bytes = job.sample.disk.peak_bytes.max(size_after("disk_limit: the job holds "));
    job.sample.memory.needed_bytes = job.sample.memory.needed_bytes.max(size_after("it needs about "));
    job.verdicts = vec![verdict.clone()];
    Some(job.verdict.insert(verdict).rule.clone())
}
