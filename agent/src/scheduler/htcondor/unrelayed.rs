//! Gets evictions to a startd that runs no relay, as from the moment that it begins to shut down.
//!
//! The drop-in includes a file in which each eviction extends the policy's macros, and SIGHUP makes the startd read
//! that. Unlike HTCondor's tools, this needs no authorisation that a site could have withheld.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use anyhow::{Context, Result};
use tokio::{sync::watch, time::Instant};
use tracing::{info, warn};

use super::{attributes::quoted, daemons, poller::Settings, standing::Standing, wording};
use crate::{
    control::{Link, RELAY_HEARD_WITHIN},
    model::{Action, EvictionOrder, Snapshot},
    scheduler::last_failure::LastFailure,
};

pub const FILE: &str = "/run/slotguard/evictions.conf";

pub async fn run(link: Link, settings: watch::Receiver<Settings>) {
    // Until then, a relay may just not have called yet.
    let relays_known_at = Instant::now() + RELAY_HEARD_WITHIN;
    let mut snapshots = link.snapshots.subscribe();
    // By slot. `None` stands for what an earlier agent has left in the file.
    let mut delivered = (!Path::new(FILE).exists()).then(BTreeMap::new);
    let mut failure = LastFailure::default();
    while snapshots.changed().await.is_ok() {
        let snapshot = snapshots.borrow_and_update().clone();
        let orders = link.evictions.borrow().clone();
        let is_in_use = delivered.as_ref().is_none_or(|delivered| !delivered.is_empty());
        if Instant::now() < relays_known_at || (!is_in_use && orders.is_empty()) {
            continue;
        }
        let startds: Vec<Standing> =
            settings.borrow().startds.iter().filter(|startd| startd.reads_unrelayed).cloned().collect();
        if !is_in_use && startds.iter().all(|startd| startd.has_a_relay(&link.relays)) {
            continue;
        }
        let wanted: BTreeMap<String, String> = orders
            .iter()
            .filter_map(|order| Some((order.job.slot.clone()?, lines(&with_its_remedy(order, &snapshot))?)))
            .collect();
        let mut busy_slots = snapshot.jobs.iter().filter_map(|job| job.busy_slot());
        if delivered.as_ref() != Some(&wanted) {
            // The lines of a job that has ended match no slot, and are not worth a reconfig.
            let matters = delivered.as_ref().is_none_or(|old| {
                wanted.iter().any(|(slot, lines)| old.get(slot) != Some(lines))
                    || busy_slots.any(|slot| old.get(slot) != wanted.get(slot))
            });
            let error = deliver(&wanted, if matters { &startds } else { &[] }).err();
            if let Some(cause) = failure.note(error) {
                warn!("an eviction cannot reach a startd that runs no relay: {cause}");
            }
            if failure.cause().is_some() {
                continue;
            }
            delivered = Some(wanted);
        }
        link.delivered_evictions.send_replace(orders);
    }
}

fn with_its_remedy(order: &EvictionOrder, snapshot: &Snapshot) -> EvictionOrder {
    let mut order = order.clone();
    if let Some(job) = snapshot.jobs.iter().find(|job| job.identity.is_same_run(&order.job)) {
        order.verdict.reason = wording::reason(job, &order.verdict);
    }
    order
}

fn deliver(evictions: &BTreeMap<String, String>, startds: &[Standing]) -> Result<()> {
    save(&evictions.values().cloned().collect::<String>()).with_context(|| format!("cannot write {FILE}"))?;
    for (name, pid) in startds.iter().filter_map(|startd| Some((&startd.name, startd.pid?))) {
        daemons::reconfigure(pid).with_context(|| format!("cannot signal {name}"))?;
        info!("{name} was told to read its config again, for the evictions in {FILE}");
    }
    Ok(())
}

/// Every HTCondor program on the node reads the file, so none may see a part of it.
fn save(text: &str) -> std::io::Result<()> {
    let partial = format!("{FILE}.partial");
    fs::write(&partial, text)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o644))?;
    fs::rename(partial, FILE)?;
    if text.is_empty() { fs::remove_file(FILE) } else { Ok(()) }
}

/// The lines that extend the macros of `policy.conf` for one order.
fn lines(EvictionOrder { job, verdict, at_once, is_retired }: &EvictionOrder) -> Option<String> {
    // HTCondor would take a dollar sign in a job's text for a macro.
    let text = |text: &str| quoted(text).replace('$', "$(DOLLAR)");
    let (start, id) = (job.started_at?, text(job.global_id.as_ref()?));
    let is_this_run = format!("(MY.JobStart =?= {start} && eval(\"MY.GlobalJobId\") =?= {id})");
    let values = [("VERDICT", verdict.rule.name()), ("REASON", &verdict.reason)].map(|(name, value)| {
        format!("SLOTGUARD_{name} = ifThenElse({is_this_run}, {}, $(SLOTGUARD_{name}))\n", text(value))
    });
    let conditions = [
        ("EVICT", true),
        ("HOLD", verdict.action == Action::Hold),
        ("AT_ONCE", *at_once),
        ("RETIRED", *at_once || *is_retired),
    ];
    let conditions = conditions.into_iter().filter(|(_, holds)| *holds);
    let conditions = conditions.map(|(name, _)| format!("SLOTGUARD_{name} = ({is_this_run} || $(SLOTGUARD_{name}))\n"));
    Some(values.into_iter().chain(conditions).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::htcondor::attributes::samples::bomb;

    #[test]
    fn a_reason_stays_one_string_and_names_no_macro() {
        let mut job = bomb(Some(Action::Requeue));
        job.identity.started_at = Some(7);
        job.verdict.as_mut().unwrap().reason = "$(LOG) \"\nSTART = $ENV(HOME) \\".into();
        let verdict = crate::model::Verdict { action: Action::Requeue, ..job.verdict.unwrap() };
        let text = lines(&EvictionOrder { job: job.identity, verdict, at_once: false, is_retired: false }).unwrap();
        assert!(text.contains(", \"$(DOLLAR)(LOG) '?START = $(DOLLAR)ENV(HOME) /\", "), "{text}");
        let names: Vec<_> = text.lines().map(|line| line.split(' ').next().unwrap()).collect();
        assert_eq!(names, ["SLOTGUARD_VERDICT", "SLOTGUARD_REASON", "SLOTGUARD_EVICT"]);
    }
}
