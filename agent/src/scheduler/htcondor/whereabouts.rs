//! Finds a job anywhere in the pool, with no more than the caller may ask of HTCondor.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::{ad::Ad, ads, attributes::quoted, job_ads, tools};
use crate::model::{JobState, JobView};

/// What a name says of where to look.
#[derive(Debug, PartialEq)]
enum Name<'a> {
    Job { schedd: Option<&'a str>, id: &'a str },
    Slot(&'a str),
}

impl<'a> Name<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
        let is_an_id =
            |id: &str| id.split_once('.').is_some_and(|(cluster, process)| is_number(cluster) && is_number(process));
        match name.split('#').collect::<Vec<_>>()[..] {
            [id] if is_an_id(id) => Some(Self::Job { schedd: None, id }),
            [slot] if slot.contains('@') => Some(Self::Slot(slot)),
            // A tool would take a name that starts with a hyphen for an option.
            [schedd, id] | [schedd, id, _] if is_an_id(id) && !schedd.starts_with('-') => {
                Some(Self::Job { schedd: Some(schedd), id })
            }
            _ => None,
        }
    }
}

/// Whether HTCondor could be asked for a job of that name.
pub fn can_look_for(name: &str) -> bool {
    Name::parse(name).is_some() && tools::is_installed()
}

/// The job as its ad in the queue or the history has it, and while it runs, as its slot's has it.
pub async fn find(name: &str) -> Result<JobView> {
    let mut slot = None;
    let mut job_name = name.to_owned();
    if let Some(Name::Slot(slot_name)) = Name::parse(name) {
        let ad = slot.insert(slot_ad(slot_name).await?.context("the collector has no such slot")?);
        job_name = ad.text("GlobalJobId").context("the collector shows no job on that slot")?;
    }
    let Some(Name::Job { schedd, id }) = Name::parse(&job_name) else { bail!("{job_name:?} is no job id") };
    let mut ad = job_ad(schedd, id).await?.context("neither the queue nor the history has it")?;
    let global_id = ad.text("GlobalJobId");
    if job_name.matches('#').count() == 2 && global_id.as_ref() != Some(&job_name) {
        bail!("its access point has only another job with the id {id}");
    }
    let job = job_ads::view(&ad);
    if let (None, Some(slot_name), JobState::Running) = (&slot, &job.identity.slot, job.state) {
        // The job's own ad still tells a little.
        slot = slot_ad(slot_name).await.ok().flatten();
    }
    let is_this_jobs = |slot: &Ad| job.state == JobState::Running && slot.text("SlotguardJob") == global_id;
    let Some(slot) = slot.filter(is_this_jobs) else { return Ok(job) };
    for (of_slot, of_job) in [(job_ads::FIGURES, job_ads::FIGURES), ("Name", "RemoteHost")] {
        slot.text(of_slot).into_iter().for_each(|text| ad.0.insert(0, (of_job.into(), Value::from(text))));
    }
    Ok(with_readings(job_ads::view(&ad), &slot))
}

fn with_readings(mut job: JobView, slot: &Ad) -> JobView {
    let sample = &mut job.sample;
    sample.forks.processes = slot.number("SlotguardForks");
    sample.forks.live = slot.number("SlotguardTasks");
    sample.io.read_bytes = slot.number("SlotguardReadBytes");
    sample.io.write_bytes = slot.number("SlotguardWriteBytes");
    sample.io.lower_bound = slot.number("SlotguardIoLowerBound").is_some();
    sample.disk.bytes = slot.bytes("SlotguardDiskUsage", 1024);
    job
}

async fn slot_ad(name: &str) -> Result<Option<Ad>> {
    let answer =
        tools::output("condor_status", &["-json", "-constraint", &format!("Name == {}", quoted(name))]).await?;
    Ok(ads::ads(&answer)?.next())
}

async fn job_ad(schedd: Option<&str>, id: &str) -> Result<Option<Ad>> {
    let place = schedd.into_iter().flat_map(|name| ["-name", name]);
    let arguments: Vec<_> = place.chain([id, "-json", "-limit", "1"]).collect();
    for tool in ["condor_q", "condor_history"] {
        if let Some(ad) = ads::ads(&tools::output(tool, &arguments).await?)?.next() {
            return Ok(Some(ad));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_job_or_a_slot_and_never_an_option_or_a_constraint() {
        let job = |schedd| Some(Name::Job { schedd, id: "8.0" });
        assert_eq!(
            ["8.0", "b@ap#8.0", "b@ap#8.0#17"].map(Name::parse),
            [job(None), job(Some("b@ap")), job(Some("b@ap"))]
        );
        assert_eq!(Name::parse("slot1_2@node"), Some(Name::Slot("slot1_2@node")));
        assert!(
            ["8", "8.", "ada", "slot1_2", "-all#8.0", "ap#true", "-8.0", ""]
                .iter()
                .all(|name| Name::parse(name).is_none())
        );
    }
}
