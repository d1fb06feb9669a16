//! Reads what `condor_history -json` and `condor_q -json` print, one job at a time.

use std::{
    cell::Cell,
    fmt,
    io::{self, BufReader, Read},
};

use anyhow::{Result, anyhow};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::error::Category;

use super::{ad::Ad, figures};
use crate::model::{AdFacts, Identity, JobState, JobView, Request};

const MAX_AD_BYTES: usize = 16 << 20;
const ATTRIBUTES: [&str; 41] = [
    "AccountingGroup",
    "AcctGroup",
    "ClusterId",
    "Cmd",
    "CompletionDate",
    "CpusProvisioned",
    "CumulativeRemoteSysCpu",
    "CumulativeRemoteUserCpu",
    "DiskProvisioned",
    "DiskUsage",
    "EnteredCurrentStatus",
    "ExitBySignal",
    "ExitCode",
    "GlobalJobId",
    "GPUsAverageUsage",
    "GPUsProvisioned",
    "GPUsUsage",
    "HoldReasonCode",
    "HoldReasonSubCode",
    "JobCurrentStartDate",
    "JobStatus",
    "JobUniverse",
    "LastRemoteHost",
    "MemoryProvisioned",
    "MemoryUsage",
    "MyType",
    "Owner",
    "ProcId",
    "RemoteHost",
    "RemoteSysCpu",
    "RemoteUserCpu",
    "RemoteWallClockTime",
    "RequestCpus",
    "RequestDisk",
    "RequestGPUs",
    "RequestMemory",
    "ResidentSetSize",
    "ResidentSetSize_RAW",
    "ServerTime",
    "SlotguardScratchUsage",
    figures::ATTRIBUTE,
];

const RUNNING: u64 = 2;
const REMOVED: u64 = 3;
const COMPLETED: u64 = 4;
const HELD: u64 = 5;
const TRANSFERRING_OUTPUT: u64 = 6;
const SUSPENDED: u64 = 7;
/// The jobs of these universes run on the access point, and hold no slot.
const SCHEDULER_UNIVERSE: u64 = 7;
const LOCAL_UNIVERSE: u64 = 12;
/// A hold's code and subcode.
const OUT_OF_RESOURCES: u64 = 34;
const OUT_OF_DISK: u64 = 104;

/// Several lists may follow each other, as from several access points.
pub fn each_job(input: impl Read, mut visit: impl FnMut(JobView)) -> Result<()> {
    // A name in an ad is whatever bytes its owner gave it.
    let text = DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(input);
    let progress = Progress::default();
    let mut json = serde_json::Deserializer::from_reader(BufReader::with_capacity(1 << 16, Metered(text, &progress)));
    while json.end().is_err() {
        json.deserialize_any(Jobs { visit: &mut visit, progress: &progress }).map_err(|error| {
            let whole = progress.ads.get();
            match error.classify() {
                Category::Io => anyhow!("after {whole} ads: {error}"),
                Category::Eof => anyhow!("it is cut short at line {}, after {whole} whole ads", error.line()),
                _ => anyhow!("it is not what `condor_history -json` prints, after {whole} ads: {error}"),
            }
        })?;
    }
    Ok(())
}

#[derive(Default)]
struct Progress {
    ads: Cell<u64>,
    bytes_since: Cell<usize>,
}

/// Keeps one endless ad from taking all memory.
struct Metered<'a, R>(R, &'a Progress);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.bytes_since.get() > MAX_AD_BYTES {
            return Err(io::Error::other("an ad is larger than 16 MiB"));
        }
        self.0.read(buffer).inspect(|bytes| self.1.bytes_since.update(|since| since + bytes))
    }
}

/// A list of ads, or one.
struct Jobs<'a> {
    visit: &'a mut dyn FnMut(JobView),
    progress: &'a Progress,
}

impl<'de> DeserializeSeed<'de> for Jobs<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Jobs<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a job's ad")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut ads: A) -> Result<(), A::Error> {
        while ads.next_element_seed(Jobs { visit: self.visit, progress: self.progress })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut attributes: A) -> Result<(), A::Error> {
        let mut ad = Ad::default();
        while let Some(name) = attributes.next_key::<String>()? {
            if ATTRIBUTES.iter().any(|wanted| wanted.eq_ignore_ascii_case(&name)) && ad.get(&name).is_none() {
                ad.0.push((name, attributes.next_value()?));
            } else {
                attributes.next_value::<IgnoredAny>()?;
            }
        }
        let names_a_job = ["ClusterId", "GlobalJobId", "Owner"].iter().any(|name| ad.get(name).is_some());
        if !names_a_job || ad.text("MyType").is_some_and(|kind| !kind.eq_ignore_ascii_case("Job")) {
            return Err(Error::custom("no job's ad ends"));
        }
        (self.visit)(view(&ad));
        self.progress.ads.update(|ads| ads + 1);
        self.progress.bytes_since.set(0);
        Ok(())
    }
}

/// Over all its runs.
fn times(ad: &Ad, is_running: bool) -> [Option<f64>; 2] {
    if matches!(ad.number("JobUniverse"), Some(SCHEDULER_UNIVERSE | LOCAL_UNIVERSE)) {
        return [None; 2];
    }
    let this_run = || Some((ad.real("ServerTime")? - ad.real("JobCurrentStartDate")?).max(0.0)).filter(|_| is_running);
    let sum = |parts: [Option<f64>; 2]| parts.into_iter().flatten().reduce(|a, b| a + b);
    let cpu = [["CumulativeRemoteUserCpu", "CumulativeRemoteSysCpu"], ["RemoteUserCpu", "RemoteSysCpu"]];
    let cpu = cpu.into_iter().filter_map(|names| sum(names.map(|name| ad.real(name)))).reduce(f64::max);
    [sum([ad.real("RemoteWallClockTime"), this_run()]), cpu]
}

fn view(ad: &Ad) -> JobView {
    let status = ad.number("JobStatus");
    let is_running = matches!(status, Some(RUNNING | TRANSFERRING_OUTPUT | SUSPENDED));
    let is_over = matches!(status, None | Some(REMOVED | COMPLETED | HELD));
    let given = |request, provision, unit| ad.bytes(request, unit).or(ad.bytes(provision, unit));
    // A request that the submitter left to HTCondor stays an expression, or is what the job happened to start with.
    let disk_bytes = ad.bytes("RequestDisk", 1024);
    let [run_seconds, cpu_seconds] = times(ad, is_running);
    let mut job = JobView {
        identity: Identity {
            id: ad.job_id(),
            global_id: ad.text("GlobalJobId"),
            slot: ad.text("RemoteHost").or(ad.text("LastRemoteHost")),
            owner: ad.name("Owner"),
            group: ad.name("AccountingGroup").or(ad.name("AcctGroup")),
            started_at: ad.number("JobCurrentStartDate"),
            ..Identity::default()
        },
        state: if is_running {
            JobState::Running
        } else if is_over {
            JobState::Ended
        } else {
            JobState::Starting
        },
        program: ad.program(),
        run_seconds,
        request: Request {
            cpus: given("RequestCpus", "CpusProvisioned", 1).and_then(|cpus| cpus.max(1).try_into().ok()),
            memory_bytes: given("RequestMemory", "MemoryProvisioned", 1 << 20),
            disk_bytes: disk_bytes.or(ad.bytes("DiskProvisioned", 1024)),
            disk_stated: disk_bytes.is_some(),
            tasks: None,
        },
        ..JobView::default()
    };
    let measured_seconds = ad.text(figures::ATTRIBUTE).and_then(|text| figures::decode(&text, &mut job));
    let sample = &mut job.sample;
    sample.cpu_seconds = cpu_seconds;
    sample.gpu = ad.gpu_use(given("RequestGPUs", "GPUsProvisioned", 1));
    sample.disk.peak_bytes = ad.bytes("SlotguardScratchUsage", 1024).or(ad.bytes("DiskUsage", 1024));
    // Such a job dies before its figures can reach its ad.
    if ad.number("HoldReasonCode") == Some(OUT_OF_RESOURCES) && ad.number("HoldReasonSubCode") != Some(OUT_OF_DISK) {
        sample.memory.oom_kills = sample.memory.oom_kills.max(Some(1));
    }
    // The schedd rounds the others up.
    let resident = ad.bytes("ResidentSetSize_RAW", 1024);
    let has_failed = ad.is("ExitBySignal") || ad.number("ExitCode") > Some(0);
    job.from_ad = Some(Box::new(AdFacts {
        peak_memory_bytes: resident
            .or(ad.bytes("MemoryUsage", 1 << 20))
            .or(ad.bytes("ResidentSetSize", 1024))
            .filter(|&bytes| bytes > 0),
        measured_seconds,
        cut_short: !is_running && (has_failed || !matches!(status, None | Some(COMPLETED))),
        ended_at: ad
            .number("CompletionDate")
            .filter(|&date| date > 0)
            .or(ad.number("EnteredCurrentStatus"))
            .filter(|_| is_over),
    }));
    job
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        advice::{self, Tally},
        model::Grouping,
        scheduler::with_advice,
    };

    /// An ad from a node without slotguard.
    const STOCK: &str = r#"{
      "ClusterId": 8, "ProcId": 0, "Owner": "ada", "Cmd": "/home/ada/sim", "JobStatus": 4, "ExitCode": 0,
      "RemoteWallClockTime": 3600.0, "RemoteUserCpu": 3500.0, "RemoteSysCpu": 100.0, "requestcpus": 8,
      "RequestMemory": 4096, "MemoryUsage": "\/Expr(((ResidentSetSize + 1023) / 1024))\/", "ResidentSetSize": 204800,
      "RequestGpus": 1, "GPUsAverageUsage": 0.25, "ToE": {"How": ["x"]}, "MyType": "Job"
    }"#;

    fn jobs(bytes: impl AsRef<[u8]>) -> Result<Vec<JobView>> {
        let mut jobs = Vec::new();
        each_job(bytes.as_ref(), |job| jobs.push(with_advice(job))).map(|()| jobs)
    }

    #[test]
    fn a_stock_ad_gives_its_waste_and_advice_and_the_rest_is_unknown() {
        let (job, mut tally) = (jobs(format!("[{STOCK}]")).unwrap().remove(0), Tally::new(Grouping::Program));
        let lines: Vec<_> = job.advice.iter().filter_map(|advice| advice.submit.as_deref()).collect();
        assert_eq!(lines, ["request_cpus = 1", "request_memory = 300M"]);
        tally.add(&job, &advice::of(&job));
        let row = tally.rows().remove(0);
        assert_eq!(
            (row.key.as_deref(), row.wasted_core_hours, row.wasted_gpu_hours),
            (Some("sim"), Some(7.0), Some(0.75))
        );
        assert_eq!((row.measured_jobs, row.mount_operations, row.oom_kills), (0, None, None));
    }

    #[test]
    fn no_input_is_no_jobs_and_lists_may_follow_each_other_however_they_were_saved() {
        let list = format!("[\r\n{STOCK}\r\n,{STOCK}]\r\n");
        let utf_16: Vec<u8> = format!("\u{feff}{list}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin_1 = list.replace("sim", "s#m").bytes().map(|byte| if byte == b'#' { 0xed } else { byte }).collect();
        for (bytes, count) in
            [(vec![], 0), (" \n[]".into(), 0), (list.repeat(2).into(), 4), (STOCK.into(), 1), (utf_16, 2), (latin_1, 2)]
        {
            assert_eq!(jobs(bytes).unwrap().len(), count);
        }
    }

    #[test]
    fn an_error_says_where() {
        let list = format!("[{STOCK},\n{STOCK}]");
        for (text, part) in [
            (&list[..list.len() - 40], "cut short at line 11, after 1 whole ads"),
            ("\nClusterId = 8\n", "at line 2 column 1"),
            (r#"{"jobs": []}"#, "no job's ad ends at line 1"),
            (r#"[{"MyType": "Machine", "GlobalJobId": "g"}]"#, "no job's ad ends at line 1"),
            (&format!("{list}\n-- Failed"), "after 2 ads"),
            ("[1]", "expected a job's ad at line 1"),
        ] {
            let error = jobs(text).unwrap_err().to_string();
            assert!(error.contains(part), "{error}");
        }
        let endless = br#"[{"Cmd": ""#.chain(io::repeat(b'a'));
        assert!(each_job(endless, drop).unwrap_err().to_string().contains("larger than 16 MiB"));
    }

    #[test]
    fn a_job_that_failed_or_whose_figures_stop_early_is_not_told_to_shrink_by_them() {
        let memory = |more: &str| {
            let job =
                jobs(STOCK.replace("204800", "3000000").replacen('{', &format!("{{{more},"), 1)).unwrap().remove(0);
            job.advice.into_iter().filter_map(|advice| advice.submit).find(|line| line.contains("memory"))
        };
        let figures = |seconds| {
            format!(r#""SlotguardJobUsage": "{{'version':1,'job':'8.0','seconds':{seconds},'peak_used':1000}}""#)
        };
        assert_eq!(memory(&figures(3500)).as_deref(), Some("request_memory = 100M"));
        assert_eq!(memory(&figures(10)), None);
        let with_cache = |bytes: u64| figures(3500).replace("'peak_used'", &format!("'peak':{bytes},'peak_used'"));
        assert_eq!([2000, 4 << 30].map(|bytes| memory(&with_cache(bytes)).is_some()), [false, true], "a late peak");
        assert_eq!(memory(&format!(r#""ExitCode": 1, {}"#, figures(3500))), None);
        assert_eq!(memory(r#""JobStatus": 5, "HoldReasonCode": 34"#).as_deref(), Some("request_memory = 8G"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn no_value_of_any_attribute_makes_a_figure_negative_or_not_a_number(
            name in proptest::sample::select(&ATTRIBUTES[..]).prop_filter("", |name| *name != "MyType"),
            value in r#"0|-?[1-9][0-9]{0,25}(e[0-9]{1,2})?|"[a-z@:, .0-9]*"|null|true|\[\]"#,
        ) {
            let mut tally = Tally::new(Grouping::Owner);
            tally.add(&jobs(STOCK.replacen('{', &format!(r#"{{"{name}": {value},"#), 1)).unwrap()[0], &[]);
            prop_assert!(advice::wasted_cores(&tally.rows()[0]) >= 0.0);
        }

        #[test]
        fn a_list_cut_anywhere_is_an_error(cut in 1..STOCK.len() + 2) {
            let list = format!("[{STOCK}]");
            prop_assert!(jobs(&list[..cut]).is_err());
        }
    }
}
