//! Reads slot ads and job history as HTCondor's tools print them in JSON.
//!
//! An attribute that is missing, or is an expression and not a literal, is unknown.

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::{
    export::classad::GROWTH_PREFIX,
    model::{Identity, JobSpec, Request, Source},
    policy::pool_limits::Holding,
};

pub const SLOT_ATTRIBUTES: &str =
    "Name,JobId,GlobalJobId,JobStart,RemoteUser,AccountingGroup,Cpus,Memory,Disk,RequestDisk";
pub const HISTORY_ATTRIBUTES: &str = "RemoteHost,ClusterId,ProcId,GlobalJobId,JobStartDate,Owner,AccountingGroup,CpusProvisioned,MemoryProvisioned,JobPid";

/// A job in the startd's history.
#[derive(Clone, Debug, PartialEq)]
pub struct Finished {
    pub first_pid: u32,
    pub job: JobSpec,
}

struct Ad(Map<String, Value>);

impl Ad {
    fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    fn text(&self, name: &str) -> Option<String> {
        self.get(name)?.as_str().filter(|text| !text.starts_with("/Expr(")).map(String::from)
    }

    /// A user's or group's name without its `@domain`.
    fn name(&self, name: &str) -> Option<String> {
        self.text(name).map(|text| text.rsplit_once('@').map_or(&*text, |(name, _)| name).to_owned())
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.get(name)?.as_f64().filter(|number| *number >= 0.0).map(|number| number.ceil() as u64)
    }

    fn job(&self, id: String, [slot, owner, start, cpus, memory]: [&str; 5]) -> Option<JobSpec> {
        let identity = Identity {
            id: Some(id),
            global_id: Some(self.text("GlobalJobId")?),
            slot: Some(self.text(slot)?),
            owner: self.name(owner),
            group: self.name("AccountingGroup"),
            source: Source::Htcondor,
            started_at: Some(self.number(start)?),
        };
        // HTCondor's default request is an expression.
        let stated_disk = self.number("RequestDisk");
        let request = Request {
            disk_bytes: stated_disk.max(self.number("Disk")).and_then(|kibibytes| kibibytes.checked_mul(1024)),
            disk_stated: stated_disk.is_some(),
            cpus: self.number(cpus).and_then(|cpus| cpus.max(1).try_into().ok()),
            memory_bytes: self.number(memory).and_then(|mebibytes| mebibytes.checked_mul(1 << 20)),
            ..Request::default()
        };
        Some(JobSpec { identity, request, ..JobSpec::default() })
    }
}

fn ads(json: &str) -> Result<impl Iterator<Item = Ad>> {
    // With no ad to print, the tools print nothing and not `[]`.
    let json = if json.trim().is_empty() { "[]" } else { json };
    let ads: Vec<Map<String, Value>> = serde_json::from_str(json).context("the answer is not a JSON list of ads")?;
    Ok(ads.into_iter().map(Ad))
}

pub fn running_jobs(json: &str) -> Result<Vec<JobSpec>> {
    let job = |ad: Ad| ad.job(ad.text("JobId")?, ["Name", "RemoteUser", "JobStart", "Cpus", "Memory"]);
    Ok(ads(json)?.filter_map(job).collect())
}

pub fn finished_jobs(json: &str) -> Result<Vec<Finished>> {
    let finished = |ad: Ad| {
        let id = format!("{}.{}", ad.number("ClusterId")?, ad.number("ProcId")?);
        let job = ad.job(id, ["RemoteHost", "Owner", "JobStartDate", "CpusProvisioned", "MemoryProvisioned"])?;
        Some(Finished { first_pid: ad.number("JobPid")?.try_into().ok()?, job })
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

/// `list` is like `nfs_a:0.25, db`.
fn weight_in(list: &str, limit: &str) -> f64 {
    let entries = list.split([',', ' ']).map(|entry| entry.split_once(':').unwrap_or((entry, "1")));
    let weight =
        |text: &str| text.parse().ok().filter(|weight: &f64| weight.is_finite() && *weight > 0.0).unwrap_or(1.0);
    entries.filter(|(name, _)| name.eq_ignore_ascii_case(limit)).map(|(_, text)| weight(text)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn only_a_literal_disk_request_is_stated() {
        let request = |disk: &str| {
            let ad =
                format!(r#"[{{"Name": "s", "JobId": "1.0", "GlobalJobId": "g", "JobStart": 1, "Disk": 8, {disk}}}]"#);
            let request = running_jobs(&ad).unwrap().remove(0).request;
            (request.disk_bytes, request.disk_stated)
        };
        assert_eq!(request(r#""RequestDisk": "\/Expr(DiskUsage)\/""#), (Some(8192), false));
        assert_eq!(request(r#""RequestDisk": 2"#), (Some(8192), true));
        assert_eq!(request(r#""RequestDisk": 10"#), (Some(10240), true));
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
