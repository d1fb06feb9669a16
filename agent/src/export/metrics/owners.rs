//! Counters by owner, which outlive the jobs that add to them.

use std::{collections::BTreeMap, time::Duration};

use super::{
    families::Families,
    growth::{Total, Totals},
};
use crate::model::JobView;

/// An idle counter stays for longer than the five minutes over which the recording rules compare it.
const KEPT_FOR: Duration = Duration::from_secs(420);
const MOST_OWNERS: usize = 64;
const MOST_MOUNTS: usize = 8;
/// The label for those beyond either number. No user and no mount point has this name.
pub const OTHERS: &str = "(others)";

struct Counter {
    value: f64,
    used_at: Duration,
}

/// One owner's counters, by mount and family.
#[derive(Default)]
struct Counters(BTreeMap<Option<String>, BTreeMap<&'static str, Counter>>);

#[derive(Default)]
pub struct Owners(BTreeMap<String, Counters>);

impl Counters {
    fn add(&mut self, family: &'static str, mount: Option<&str>, growth: Option<f64>, now: Duration) {
        let Some(growth) = growth else { return };
        let mut mount = mount.map(String::from);
        if mount.is_some() && !self.0.contains_key(&mount) && self.0.len() > MOST_MOUNTS {
            mount = Some(OTHERS.into());
        }
        let counter = self.0.entry(mount).or_default().entry(family).or_insert(Counter { value: 0.0, used_at: now });
        counter.value += growth;
        counter.used_at = now;
    }
}

impl Owners {
    pub fn add(&mut self, job: &JobView, growths: &Totals, now: Duration) {
        let owner = job.identity.owner.as_deref().unwrap_or_default();
        let owner = if self.0.len() < MOST_OWNERS || self.0.contains_key(owner) { owner } else { OTHERS };
        let counters = self.0.entry(owner.into()).or_default();
        let (request, sample, growth) = (&job.request, &job.sample, |total| growths.get(&total).copied());
        let over_time = |bytes: Option<u64>| Some(bytes? as f64 * growth(Total::Seconds)?);
        let spare = |given: Option<u64>, used: Option<u64>| over_time(Some(given?.saturating_sub(used?)));
        let cpus_held = request.cpus.zip(growth(Total::RunnableSeconds));
        for (family, growth) in [
            ("owner_job_seconds_total", growth(Total::Seconds)),
            ("owner_cpu_seconds_total", growth(Total::CpuSeconds)),
            ("owner_requested_cpu_seconds_total", cpus_held.map(|(cpus, seconds)| f64::from(cpus) * seconds)),
            ("owner_io_bytes_total", growth(Total::IoBytes)),
            ("owner_disk_byte_seconds_total", over_time(sample.disk.bytes)),
            ("owner_spare_disk_byte_seconds_total", spare(request.disk_bytes, sample.disk.bytes)),
            ("owner_spare_memory_byte_seconds_total", spare(request.memory_bytes, sample.memory.peak_used_bytes)),
            ("owner_idle_gpu_seconds_total", growth(Total::IdleGpuSeconds)),
        ] {
            counters.add(family, None, growth, now);
        }
        // Most jobs only touch a mount as they start, and should not keep its series alive.
        for (total, &growth) in growths.iter().filter(|(_, growth)| **growth > 0.0) {
            let (family, mount) = match total {
                Total::MountBytes(mount) => ("owner_mount_bytes_total", mount),
                Total::MountOperations(mount) => ("owner_mount_operations_total", mount),
                Total::MountWaitSeconds(mount) => ("owner_mount_wait_seconds_total", mount),
                _ => continue,
            };
            counters.add(family, Some(mount), Some(growth), now);
        }
    }

    pub fn drop_idle_counters(&mut self, now: Duration) {
        for Counters(mounts) in self.0.values_mut() {
            mounts.values_mut().for_each(|counters| counters.retain(|_, counter| now < counter.used_at + KEPT_FOR));
            mounts.retain(|_, counters| !counters.is_empty());
        }
        self.0.retain(|_, Counters(mounts)| !mounts.is_empty());
    }

    pub fn series(&self) -> usize {
        self.0.values().flat_map(|Counters(mounts)| mounts.values()).map(BTreeMap::len).sum()
    }

    pub fn add_series(&self, families: &mut Families) {
        for (owner, Counters(mounts)) in &self.0 {
            for (mount, counters) in mounts {
                let labels: Vec<_> =
                    [("owner", &**owner)].into_iter().chain(mount.as_deref().map(|name| ("mount", name))).collect();
                counters.iter().for_each(|(family, counter)| families.add(family, &labels, Some(counter.value)));
            }
        }
    }
}
