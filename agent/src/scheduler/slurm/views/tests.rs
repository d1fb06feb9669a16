//! The recordings are of Slurm 26.05 on one node, and of 24.11 on two. `make job-ads` renews them.

use serde_json::{Value, json};

use super::*;
use crate::scheduler::{job_lists, with_advice};

const ONE_NODE: &str = include_str!("../../../../../tests/job_ads/slurm/sacct.json");
const TWO_NODES: &str = include_str!("../../../../../tests/job_ads/slurm/sacct-nodes.json");

fn read(text: &[u8]) -> anyhow::Result<Vec<JobView>> {
    let mut jobs = Vec::new();
    job_lists::each_job(text, |job| jobs.push(with_advice(job))).map(|()| jobs)
}

/// The recorded job of that name, with these fields of its record replaced.
fn job(name: &str, changes: &[(&str, Value)]) -> JobView {
    let answers = [ONE_NODE, TWO_NODES].map(|text| serde_json::from_str::<Value>(text).unwrap());
    let mut record =
        answers.iter().flat_map(|it| it["jobs"].as_array().unwrap()).find(|job| job["name"] == name).unwrap().clone();
    changes.iter().for_each(|(field, value)| *record.pointer_mut(field).unwrap() = value.clone());
    read(json!({"jobs": [record]}).to_string().as_bytes()).unwrap().remove(0)
}

fn lines(job: &JobView) -> String {
    let mut lines: Vec<_> =
        job.advice.iter().map(|piece| piece.submit.as_deref().unwrap_or(piece.topic.into())).collect();
    lines.sort_unstable();
    lines.join(", ").replace("#SBATCH ", "")
}

#[test]
fn stored_figures_allow_less_memory_and_slurms_own_never_do() {
    let no_figures = [("/comment/system", json!(""))];
    assert_eq!(lines(&job("wide", &[])), "--cpus-per-task=1, --mem=300M");
    assert_eq!(
        [job("plain", &[]), job("wide", &no_figures)].map(|job| lines(&job)),
        ["--cpus-per-task=1 --mem=1200M"; 2]
    );
    assert_eq!([job("starved", &[]), job("starved", &no_figures)].map(|job| lines(&job)), ["--mem=400M"; 2]);
    assert!(!job("wide", &[("/restart_cnt", json!(1))]).has_final_figures(), "they are an earlier run's");
}

#[test]
fn only_a_run_that_completed_is_advised_anything_smaller() {
    for (states, status) in [
        (json!(["TIMEOUT"]), QueueStatus::Evicted),
        (json!(["PENDING", "REQUEUED"]), QueueStatus::Evicted),
        (json!(["CANCELLED"]), QueueStatus::Removed),
        (json!(["FAILED"]), QueueStatus::Failed),
        (json!(["A_LATER_RELEASES"]), QueueStatus::Failed),
        (json!(["RUNNING"]), QueueStatus::Running),
        (json!(["PENDING"]), QueueStatus::Idle),
    ] {
        let job = job("wide", &[("/state/current", states)]);
        assert_eq!((lines(&job), job.from_ad.unwrap().status), (String::new(), status));
    }
}

#[test]
fn a_record_without_its_steps_has_no_cpu_time_of_slurms() {
    let job = job("plain", &[("/steps", json!([]))]);
    assert_eq!((job.sample.cpu_seconds, lines(&job)), (None, String::new()));
}

#[test]
fn a_job_is_the_sum_of_its_nodes_only_if_none_that_worked_is_lacking() {
    let whole = job("uneven", &[]);
    let peaks = whole.from_ad.as_ref().unwrap().nodes.iter().map(|node| node.peak_used_bytes).sum();
    assert_eq!((whole.sample.memory.peak_used_bytes, lines(&whole)), (peaks, "--mem=400M, balance".into()));

    let comment = serde_json::from_str::<Value>(TWO_NODES).unwrap()["jobs"][0]["comment"]["system"].take();
    let half = job("uneven", &[("/comment/system", comment.as_str().unwrap().split(' ').next().into())]);
    assert_eq!((half.sample.memory.peak_used_bytes, lines(&half)), (None, "balance".into()));
    assert!(half.advice[0].text.contains("one task on exec1"), "{}", half.advice[0].text);
    assert_eq!(lines(&job("unused", &[])), "--nodes=1");
}

#[test]
fn answers_may_follow_each_other_in_any_encoding_and_a_bad_one_says_why() {
    let in_utf16: Vec<u8> =
        format!("\u{feff}{ONE_NODE}{TWO_NODES}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(&in_utf16).unwrap().len(), 5);
    let with_a_raw_name: Vec<u8> =
        ONE_NODE.replace("plain", "pl\x7fin").bytes().map(|byte| if byte == 0x7f { 0xff } else { byte }).collect();
    assert_eq!(read(&with_a_raw_name).unwrap()[0].program.as_deref(), Some("pl\u{fffd}in"));
    let complaint = |text: &str| format!("{:#}", read(text.as_bytes()).unwrap_err());
    assert!(complaint(&ONE_NODE[..5000]).contains("not the whole of what `sacct --json` prints: EOF"));
    assert!(complaint(r#"{"jobs": [{"job_id": 7, "job_state": []}]}"#).contains("missing field `time`"));
    assert!(
        complaint(r#"{"jobs": [], "errors": [{"description": "no slurmdbd"}]}"#).contains("sacct says: no slurmdbd")
    );
}
