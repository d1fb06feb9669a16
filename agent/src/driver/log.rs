//! The log lines for what the core has decided.

use tracing::{info, warn};

use crate::{
    core::Level,
    model::{Entry, Event, Identity},
};

pub fn line(level: Level, job: Option<&Identity>, cgroup: Option<&str>, text: &str) {
    let [job, slot, owner] = job.map(|job| [&job.id, &job.slot, &job.owner].map(Option::as_deref)).unwrap_or_default();
    match level {
        Level::Info => info!(job, slot, owner, cgroup, "{text}"),
        Level::Warning => warn!(job, slot, owner, cgroup, "{text}"),
    }
}

pub fn entry(Entry { event, mode, actor, detail, verdict, job: view, .. }: &Entry) {
    let (job, slot, sample) = (view.identity.id.as_ref().or(view.cgroup.as_ref()), &view.identity.slot, &view.sample);
    let rule = verdict.as_ref().map(|verdict| verdict.rule.name());
    match (event, verdict) {
        (Event::Verdict, Some(verdict)) => {
            let (owner, action) = (&view.identity.owner, verdict.action.name());
            warn!(job, slot, owner, rule, action, mode = mode.name(), "{}", verdict.reason);
        }
        (Event::Ended, _) => info!(
            job,
            slot,
            processes = sample.forks.processes,
            peak_tasks = sample.forks.peak,
            read_bytes = sample.io.read_bytes,
            write_bytes = sample.io.write_bytes,
            peak_disk_bytes = sample.disk.peak_bytes,
            verdict = rule,
            "job ended"
        ),
        (Event::Pardon, _) => info!(job, by = actor, "job pardoned"),
        (Event::Moved, _) => info!(job, "job moved {detail}"),
        (Event::Overdue | Event::Payload | Event::Verdict, _) => warn!(job, slot, "{detail}"),
    }
}
