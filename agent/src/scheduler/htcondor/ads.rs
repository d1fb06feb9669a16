//! What the startd and the collector say of the slots and of their jobs.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::{ad::Ad, attributes::GROWTH_PREFIX, cgroups, checkpoints, pool_limits::Holding};
use crate::model::{
    Activity, Finished, GpuUse, Identity, JobSpec, Listed, PoolCount, Preference, Request, Scratch, Source,
};

pub const SLOT_ATTRIBUTES: &str = "Name,State,Activity,JobId,GlobalJobId,JobStart,RemoteUser,AccountingGroup,Cpus,Memory,Disk,\
    CondorVersion,RequestDisk,DiskUsage,DiskUsage_RAW,TransferInputSizeMB,AssignedGPUs,JobUniverse,InteractiveJob,SlotguardPlacement,\
    SubmitVersion,GPUs_DevicePciBusId,BackfillSlot,SlotTypeID,TotalCpus,HasDocker,SlotguardHealthy,Cmd,\
    WantFTOnCheckpoint,WantCheckpointSignal,TransferCheckpoint,\
    GPUs,GPUsAverageUsage,GPUsUsage,DeviceGPUsAverageUsage,MonitorSelfAge,MonitorSelfTime,MyCurrentTime";
const PARALLEL_UNIVERSE: u64 = 11;
pub const HISTORY_ATTRIBUTES: &str = "RemoteHost,ClusterId,ProcId,GlobalJobId,JobStartDate,Owner,AccountingGroup,CpusProvisioned,MemoryProvisioned,JobPid,Cmd";

/// The attributes whose names differ between a slot ad and a job's history.
struct Names {
    slot: &'static str,
    owner: &'static str,
    start: &'static str,
    cpus: &'static str,
    memory: &'static str,
}

const IN_A_SLOT_AD: Names =
    Names { slot: "Name", owner: "RemoteUser", start: "JobStart", cpus: "Cpus", memory: "Memory" };
const IN_HISTORY: Names = Names {
    slot: "RemoteHost",
    owner: "Owner",
    start: "JobStartDate",
    cpus: "CpusProvisioned",
    memory: "MemoryProvisioned",
};

impl Ad {
    fn job(&self, id: String, Names { slot, owner, start, cpus, memory }: Names) -> Option<Listed> {
        let identity = Identity {
            id: Some(id),
            global_id: Some(self.text("GlobalJobId")?),
            slot: Some(self.text(slot)?),
            owner: self.name(owner),
            group: self.name("AccountingGroup"),
            source: Source::Htcondor,
            started_at: Some(self.number(start)?),
        };
        let request = Request {
            disk_bytes: self.bytes("RequestDisk", 1024).max(self.bytes("Disk", 1024)),
            disk_stated: self.has_stated_its_disk() == Some(true),
            cpus: self.number(cpus).and_then(|cpus| cpus.max(1).try_into().ok()),
            memory_bytes: self.bytes(memory, 1 << 20),
            ..Request::default()
        };
        // A MIG slice's id need not name its card. The slot has that, if all its GPUs are on one.
        let card = self.text("GPUs_DevicePciBusId");
        let gpus = self
            .text("AssignedGPUs")
            .map(|gpus| card.filter(|_| gpus.contains("MIG")).unwrap_or(gpus))
            .unwrap_or_default();
        let gpu = self.gpu_use(self.number("GPUs")).map(|gpu| GpuUse { busy_seconds: self.gpu_busy_seconds(), ..gpu });
        let cgroup_endings = cgroups::endings(identity.slot.as_ref()?);
        let spec = JobSpec {
            identity,
            request,
            program: self.program(),
            scratch: Some(Scratch::AskScheduler),
            preference: self.text("SlotguardPlacement").as_deref().and_then(Preference::named),
            gpus: gpus.split([',', ' ']).filter(|name| !name.is_empty()).map(String::from).collect(),
            interactive: self.is("InteractiveJob"),
            shares_cpus: self.is("BackfillSlot")
                || self.get(cpus).and_then(Value::as_f64).is_some_and(|cpus| cpus < 1.0),
            parallel: self.number("JobUniverse") == Some(PARALLEL_UNIVERSE),
            at_risk_from_updates: checkpoints::can_fail_by_an_update(self),
            ..JobSpec::default()
        };
        Some(Listed { spec, activity: self.activity(), cgroup_endings, gaps: Vec::new(), gpu })
    }

    /// The startd publishes only averages: since its own start, as of now, and since the job's.
    fn gpu_busy_seconds(&self) -> Option<f64> {
        let total = |average, start: Option<f64>| Some(self.real(average)? * (self.real("MyCurrentTime")? - start?));
        let startd_start = self.real("MonitorSelfTime").zip(self.real("MonitorSelfAge")).map(|(time, age)| time - age);
        total("DeviceGPUsAverageUsage", startd_start).or(total("GPUsAverageUsage", self.real("JobStart")))
    }

    fn activity(&self) -> Activity {
        match (self.text("State").as_deref(), self.text("Activity").as_deref()) {
            (_, Some("Suspended")) => Activity::Suspended,
            (Some("Preempting"), _) | (_, Some("Retiring")) => Activity::Retiring,
            _ => Activity::Running,
        }
    }
}

pub fn ads(json: &str) -> Result<impl Iterator<Item = Ad>> {
    // With no ad to print, the tools print nothing and not `[]`.
    let json = if json.trim().is_empty() { "[]" } else { json };
    let ads: Vec<Map<String, Value>> = serde_json::from_str(json).context("the answer is not a JSON list of ads")?;
    Ok(ads.into_iter().map(|ad| Ad(ad.into_iter().collect())))
}

#[derive(Default)]
pub struct Slots {
    /// The type of each busy slot, and its job.
    pub busy: Vec<(i64, Listed)>,
    /// The name of a lasting slot of each type.
    pub examples: BTreeMap<i64, String>,
    pub total_cpus: Option<u64>,
    pub has_docker: bool,
    pub has_relay: bool,
}

pub fn slots(json: &str) -> Result<Slots> {
    let mut slots = Slots::default();
    for ad in ads(json)? {
        let (name, slot_type) =
            (ad.text("Name").unwrap_or_default(), ad.get("SlotTypeID").and_then(Value::as_i64).unwrap_or(0));
        // A partitionable slot's name is shorter than those that are carved from it.
        let example = slots.examples.entry(slot_type).or_insert(name.clone());
        if name.len() < example.len() {
            *example = name;
        }
        slots.busy.extend(ad.text("JobId").and_then(|id| ad.job(id, IN_A_SLOT_AD)).map(|job| (slot_type, job)));
        slots.total_cpus = slots.total_cpus.or(ad.number("TotalCpus"));
        slots.has_docker |= ad.is("HasDocker");
        slots.has_relay |= ad.get("SlotguardHealthy").is_some();
    }
    Ok(slots)
}

pub fn finished_jobs(json: &str) -> Result<Vec<Finished>> {
    let finished = |ad: Ad| {
        let job = ad.job(ad.job_id()?, IN_HISTORY)?;
        Some(Finished { first_pid: Some(ad.number("JobPid")?.try_into().ok()?), job })
    };
    Ok(ads(json)?.filter_map(finished).collect())
}

/// Each slot's share of a concurrency limit, counted as the negotiator does.
pub fn holdings(json: &str, limit: &str) -> Result<Vec<Holding>> {
    let holding = |ad: Ad| {
        let lists = ["ConcurrencyLimits", "PreemptingConcurrencyLimits"].map(|name| ad.text(name).unwrap_or_default());
        let units = lists.iter().map(|list| weight_in(list, limit)).sum();
        let growth = ad.get(&format!("{GROWTH_PREFIX}{limit}")).and_then(Value::as_i64);
        (units > 0.0).then_some(Holding { units, growth_bytes: growth })
    };
    Ok(ads(json)?.filter_map(holding).collect())
}

/// The relay publishes claims as `PreemptingConcurrencyLimits`, which leaves the job's own limits alone.
pub fn pool_count(json: &str, name: &str, limit: f64) -> Result<PoolCount> {
    let mut count = PoolCount { limit, ..PoolCount::default() };
    for ad in ads(json)? {
        let units = |list| weight_in(&ad.text(list).unwrap_or_default(), name);
        count.submitted += units("ConcurrencyLimits");
        count.taken_by_slot.insert(ad.text("Name").unwrap_or_default(), units("PreemptingConcurrencyLimits"));
    }
    Ok(count)
}

/// `list` is like `nfs_a:0.25, db`.
fn weight_in(list: &str, limit: &str) -> f64 {
    let entries = list.split([',', ' ']).map(|entry| entry.split_once(':').unwrap_or((entry, "1")));
    let weight =
        |text: &str| text.parse().ok().filter(|weight: &f64| weight.is_finite() && *weight > 0.0).unwrap_or(1.0);
    entries.filter(|(name, _)| name.eq_ignore_ascii_case(limit)).map(|(_, text)| weight(text)).sum()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::{Gpu, Topology};

    fn running_jobs(json: &str) -> Result<Vec<JobSpec>> {
        Ok(slots(json)?.busy.into_iter().map(|(_, job)| job.spec).collect())
    }

    #[test]
    fn reads_busy_slots_and_skips_idle_ones() {
        let jobs = running_jobs(
            r#"[{"Name": "slot1@node", "Cpus": 3},
                {"Name": "slot1_1@node", "JobId": "8.0", "GlobalJobId": "ap#8.0#5", "JobStart": 9, "CPUs": 2.0,
                 "RemoteUser": "ada@site", "AccountingGroup": "phys.ada@site", "Memory": "\/Expr(1 + 1)\/"}]"#,
        )
        .unwrap();
        let [job] = &jobs[..] else { panic!("{jobs:?}") };
        assert_eq!((job.identity.owner.as_deref(), job.identity.group.as_deref()), (Some("ada"), Some("phys.ada")));
        assert_eq!((job.request.cpus, job.request.memory_bytes), (Some(2), None));
    }

    #[test]
    fn a_disk_request_that_a_default_could_give_is_not_stated() {
        let request = |disk: &str| {
            let ad =
                format!(r#"[{{"Name": "s", "JobId": "1.0", "GlobalJobId": "g", "JobStart": 1, "Disk": 8, {disk}}}]"#);
            let request = running_jobs(&ad).unwrap().remove(0).request;
            (request.disk_bytes, request.disk_stated)
        };
        assert_eq!(request(r#""RequestDisk": "\/Expr(DiskUsage)\/""#), (Some(8192), false));
        assert_eq!(request(r#""RequestDisk": 7500, "DiskUsage_RAW": 5001"#), (Some(7500 << 10), false));
        assert_eq!(request(r#""RequestDisk": 7, "DiskUsage_RAW": 1, "DiskUsage": 900"#), (Some(8192), true));
        for (version, is_stated) in [("23.9.6", true), ("25.1.0", true), ("25.2.1", false), ("25.14.1", false)] {
            let ad =
                format!(r#""RequestDisk": 1048576, "DiskUsage": 1, "CondorVersion": "$CondorVersion: {version} $""#);
            assert_eq!(request(&ad), (Some(1 << 30), is_stated));
            let ad = format!(r#"{ad}, "SubmitVersion": "$CondorVersion: 26.0.0 2026-11-01 $""#);
            assert_eq!(request(&ad), (Some(1 << 30), false));
        }
    }

    #[test]
    fn gpu_use_is_for_each_gpu_and_unknown_without_a_monitor() {
        let gpu = |attributes: &str| {
            let ad = format!(
                r#"[{{"Name": "s", "JobId": "1.0", "GlobalJobId": "g", "JobStart": 900, "MyCurrentTime": 1000, {attributes}}}]"#
            );
            slots(&ad).unwrap().busy[0].1.gpu.map(|gpu| (gpu.count, gpu.utilization, gpu.busy_seconds))
        };
        assert_eq!(gpu(r#""GPUs": 0, "GPUsAverageUsage": 1"#), None);
        assert_eq!(gpu(r#""GPUs": 2"#), Some((2, None, None)));
        assert_eq!(gpu(r#""GPUs": 2, "GPUsAverageUsage": 0.5"#), Some((2, Some(0.25), Some(50.0))));
        assert_eq!(
            gpu(r#""GPUs": 1, "DeviceGPUsAverageUsage": 0.25, "MonitorSelfTime": 950, "MonitorSelfAge": 750"#),
            Some((1, None, Some(200.0)))
        );
    }

    #[test]
    fn a_mig_slice_is_near_its_card() {
        let card = |name: &str, cpu| Gpu {
            names: name.split(' ').map(String::from).collect(),
            near: [cpu].into_iter().collect(),
        };
        let topology = Topology {
            gpus: vec![card("0000:3b:00.0 gpu-aa11", 0), card("0000:40:00.0 gpu-bb22", 1)],
            ..Topology::default()
        };
        for (gpus, near) in [
            (r#""MIG-0caf1ce3-fcd4", "GPUs_DevicePciBusId": "0000:3B:00.0""#, "0"),
            (r#""MIG-GPU-aa11/1/0,MIG-GPU-bb22/0/0""#, "0-1"),
            (r#""GPU-bb""#, "1"),
        ] {
            let ad = format!(
                r#"[{{"Name": "s", "JobId": "1.0", "GlobalJobId": "g", "JobStart": 1, "AssignedGPUs": {gpus}}}]"#
            );
            assert_eq!(topology.cpus_near(&running_jobs(&ad).unwrap()[0].gpus).to_string(), near);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_value_of_any_attribute_is_an_error(
            name in proptest::sample::select(SLOT_ATTRIBUTES.split(',').collect::<Vec<_>>()),
            value in r#"-?[1-9][0-9]{0,25}(e[0-9]{1,2})?|"[a-z@:, .0-9]*"|null|true|\[\]"#,
        ) {
            let json = format!(r#"[{{"Name": "s", "JobId": "1.0", "GlobalJobId": "g", "JobStart": 1, "{name}": {value}}}]"#);
            prop_assert!(running_jobs(&json).unwrap().iter().all(|job| job.request.cpus != Some(0)));
        }
    }

    #[test]
    fn reads_each_slots_share_of_a_limit() {
        let json = r#"[{"ConcurrencyLimits": "db, OUT:2.5", "SlotguardGrowth_out": 7}, {"ConcurrencyLimits": "outer"},
                       {"ConcurrencyLimits": "out:-3", "PreemptingConcurrencyLimits": "out:nan"}]"#;
        let expected = [Holding { units: 2.5, growth_bytes: Some(7) }, Holding { units: 2.0, growth_bytes: None }];
        assert_eq!(holdings(json, "out").unwrap(), expected);
    }

    #[test]
    fn no_output_is_no_jobs_and_nonsense_is_an_error() {
        assert_eq!(running_jobs("\n").unwrap(), []);
        assert!(running_jobs("Error: communication failure").is_err());
    }
}
