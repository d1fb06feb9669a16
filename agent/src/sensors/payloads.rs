//! Reads each of a pilot's sub-cgroups that has processes.

use std::{path::Path, sync::Arc};

use super::{Cgroup, Probes};
use crate::model::{Payload, Probe};

const LONGEST_NAME: usize = 120;

/// Lists the payloads, without the probes' counts. The pilot decides how long that takes.
pub fn list(pilot: &[Arc<Cgroup>], first_pid: Option<u32>) -> Vec<Payload> {
    let processes: Vec<i32> = pilot.iter().flat_map(|cgroup| cgroup.processes()).collect();
    let first =
        first_pid.map(|pid| pid as i32).filter(|pid| processes.contains(pid)).or(processes.iter().min().copied());
    let (first, mut home, mut found) = (first.unwrap_or(0).to_string(), None, Vec::new());
    for (holder, cgroup) in pilot.iter().flat_map(|holder| holder.sub_cgroups().map(move |cgroup| (holder, cgroup))) {
        let threads = cgroup.read("cgroup.threads").unwrap_or_default();
        if threads.is_empty() {
            continue;
        }
        if threads.lines().any(|thread| thread == first) {
            home = Some(cgroup.path.clone());
        }
        let payload = Payload {
            name: name(&cgroup.path[holder.path.len() + 1..]),
            tasks: threads.lines().count() as u64,
            cpu_seconds: cgroup.cpu_seconds(),
            memory_bytes: cgroup.number("memory.current"),
            cgroup: cgroup.id,
            holder: holder.id,
            ..Payload::default()
        };
        found.push((cgroup.path, payload));
    }
    let holds_the_pilot = |path: &str| home.as_ref().is_some_and(|home| Path::new(home).starts_with(path));
    found.into_iter().map(|(path, payload)| Payload { is_pilot: holds_the_pilot(&path), ..payload }).collect()
}

/// `x.slice/x.scope` is shown as `x.slice`, and a long name by its end.
fn name(path: &str) -> String {
    let slice = path.rsplit_once('/').filter(|(slice, scope)| {
        scope.strip_suffix(".scope").is_some_and(|stem| slice.ends_with(&format!("{stem}.slice")))
    });
    let path = slice.map_or(path, |(slice, _)| slice);
    path.chars().skip(path.chars().count().saturating_sub(LONGEST_NAME)).collect()
}

pub fn add_counts(payload: &mut Payload, probes: &Probes) {
    let Some((counters, bytes)) = probes.payload(payload.cgroup) else { return };
    payload.forks = Some(counters.processes);
    if probes.is_up(Probe::Io) {
        payload.read_bytes = Some(bytes.read);
        payload.write_bytes = Some(bytes.written);
    }
    if probes.gate(payload.holder).is_some_and(|gate| gate.serial == counters.serial) {
        payload.barred_forks = counters.barred;
    }
}
