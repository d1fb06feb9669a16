//! Puts advice into the words of an HTCondor submit file.

use crate::{
    advice::{self, Recommendation},
    model::{Advice, Change, JobView, Verdict},
    scheduler::sentences::{self, Words},
};

pub fn in_words(piece: &Recommendation) -> Advice {
    let submit = piece.change.map(submit_line);
    let line = submit.as_deref().unwrap_or_default();
    let in_scratch = format!("work in scratch, with {line} and its inputs in transfer_input_files");
    let text = sentences::of(piece, &Words { line, in_scratch: &in_scratch, pool: "pool" });
    Advice { topic: piece.finding.topic(), text, submit }
}

/// All the job's advice in one line, or `None` if there is none.
pub fn in_one_line(job: &JobView) -> Option<String> {
    let texts: Vec<_> = advice::of(job).iter().map(|piece| in_words(piece).text).collect();
    (!texts.is_empty()).then(|| texts.join(" "))
}

/// The verdict's reason. For a job that is evicted for a lack of something, it ends with the line to change.
pub fn reason(job: &JobView, verdict: &Verdict) -> String {
    match advice::remedy(job) {
        Some(change) => format!("{} Try {}.", verdict.reason, submit_line(change)),
        None => verdict.reason.clone(),
    }
}

pub fn submit_line(change: Change) -> String {
    let size = |bytes: u64| match bytes >> 20 {
        mebibytes if mebibytes.is_multiple_of(1024) => format!("{}G", mebibytes >> 10),
        mebibytes => format!("{mebibytes}M"),
    };
    match change {
        Change::Memory(bytes) => format!("request_memory = {}", size(bytes)),
        Change::MemoryOnRetry(bytes) => format!("retry_request_memory = {}", size(bytes)),
        Change::Disk(bytes) => format!("request_disk = {}", size(bytes)),
        Change::Cpus(count) => format!("request_cpus = {count}"),
        Change::Gpus(count) => format!("request_gpus = {count}"),
        Change::Nodes(count) => format!("machine_count = {count}"),
        Change::WorkInScratch => "should_transfer_files = YES".into(),
        Change::OneNumaNode => "+SlotguardPlacement = \"numa\"".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::advice::Finding;

    #[test]
    fn a_size_is_written_as_a_person_would_and_a_jobs_text_stays_text() {
        let sizes = [900 << 20, 4100 << 20, 128 << 30].map(|bytes| submit_line(Change::Memory(bytes)));
        assert_eq!(sizes, ["900M", "4100M", "128G"].map(|size| format!("request_memory = {size}")));
        let finding = Finding::RanOutOfMemory { asked: 1 << 30, victim: Some("a\x1b\n".into()) };
        assert_eq!(
            in_words(&finding.calls_for(Change::Memory(2100 << 20), 1.0)).text,
            "It ran out of its 1 GiB of memory, and the kernel killed a??: try request_memory = 2100M."
        );
    }
}
