//! Puts advice and reasons into the words of `sbatch` and `scontrol`.

use super::{allocation::Allocation, comments};
use crate::{
    advice::{self, Recommendation},
    model::{Action, Advice, Change, JobState, JobView, Request, Verdict, printable},
    scheduler::sentences::{self, Words},
};

const RECORD_START: &str = "slotguard ended run ";

/// For one node, in whole hundreds of mebibytes if that takes a division.
fn size(bytes: u64, nodes: u32) -> String {
    match bytes.div_ceil(u64::from(nodes) << 20).next_multiple_of(if nodes > 1 { 100 } else { 1 }) {
        mebibytes if mebibytes.is_multiple_of(1024) => format!("{}G", mebibytes >> 10),
        mebibytes => format!("{mebibytes}M"),
    }
}

/// The options that make one of `all` the changes, and what the owner must know besides.
fn options(change: Change, all: &[Change], request: &Request) -> Option<(String, &'static str)> {
    let nodes = request.layout.map_or(1, |layout| layout.nodes.max(1));
    let memory_is_per_cpu = request.layout.is_some_and(|layout| layout.memory_is_per_cpu);
    Some(match change {
        Change::Memory(bytes) | Change::MemoryOnRetry(bytes) => (
            format!("--mem={}", size(bytes, nodes)),
            match (nodes > 1, memory_is_per_cpu) {
                (false, false) => "",
                (false, true) => " (in place of any --mem-per-cpu)",
                (true, false) => " (for each node)",
                (true, true) => " (for each node, in place of any --mem-per-cpu)",
            },
        ),
        Change::Cpus(cpus) => {
            let (option, remark) = match request.layout.and_then(|layout| layout.ranks) {
                Some(ranks) if cpus >= ranks => (format!("--cpus-per-task={}", cpus.div_ceil(ranks.max(1))), ""),
                Some(_) => (format!("--ntasks={cpus}"), " (if its program can do with fewer tasks)"),
                None if nodes > 1 => {
                    (format!("--cpus-per-task={}", cpus.div_ceil(nodes)), " (with one task on each node)")
                }
                None => (format!("--cpus-per-task={cpus}"), " (with one task)"),
            };
            // Fewer CPUs would otherwise bring less memory, which nothing has shown to be enough.
            let loses_memory =
                memory_is_per_cpu && Some(cpus) < request.cpus && !all.iter().any(|it| matches!(it, Change::Memory(_)));
            match request.memory_bytes.filter(|_| loses_memory) {
                Some(bytes) => (format!("{option} --mem={}", size(bytes, nodes)), remark),
                None => (option, remark),
            }
        }
        Change::Disk(bytes) => (format!("--tmp={}", size(bytes, nodes)), ""),
        Change::Gpus(0) => ("--gres=none".into(), ""),
        Change::Gpus(count) => (format!("--gres=gpu:{}", count.div_ceil(nodes)), ""),
        Change::Nodes(count) => (format!("--nodes={count}"), ""),
        Change::OneNumaNode => ("--sockets-per-node=1".into(), ""),
        Change::WorkInScratch => return None,
    })
}

fn directive((options, _): (String, &str)) -> String {
    format!("#SBATCH {options}")
}

pub fn directives(changes: &[Change], request: &Request) -> Vec<String> {
    changes.iter().filter_map(|&change| options(change, changes, request)).map(directive).collect()
}

pub fn in_words(pieces: &[Recommendation], request: &Request) -> Vec<Advice> {
    let all: Vec<_> = pieces.iter().filter_map(|piece| piece.change).collect();
    let word = |piece: &Recommendation| {
        let options = piece.change.and_then(|change| options(change, &all, request));
        let line = options.as_ref().map(|(options, remark)| format!("{options}{remark}")).unwrap_or_default();
        let in_scratch = "work on the node's own disk, with a copy of its inputs there";
        let text = sentences::of(piece, &Words { line: &line, in_scratch, pool: "cluster" });
        Advice { topic: piece.finding.topic(), text, submit: options.map(directive) }
    };
    pieces.iter().map(word).collect()
}

/// The line in an evicted job's output.
pub fn for_the_owner(job: &JobView, verdict: &Verdict, run: &Allocation) -> String {
    let remedy = advice::remedy(job).and_then(|change| options(change, &[], &job.request));
    let remedy = remedy.map(|(options, remark)| format!(" Try {options}{remark}.")).unwrap_or_default();
    let outcome = match verdict.action {
        _ if !run.is_batch => "The job is cancelled.".into(),
        _ if !run.may_be_requeued => "The job may not be requeued, so it is cancelled.".into(),
        Action::Hold => format!("The job is held: `scontrol release {}` lets it run again.", run.whole.0),
        _ => "The job is requeued.".into(),
    };
    let reason = printable(verdict.reason.trim_end_matches('.'));
    format!("slotguard on {}: {reason}.{remedy} {outcome}", run.node)
}

pub fn withdrawal(run: &Allocation) -> String {
    format!("slotguard on {}: that order has been withdrawn, and the job goes on.", run.node)
}

/// It names the run, since a requeued job keeps its `AdminComment`.
pub fn for_the_record(verdict: &Verdict, run: &Allocation) -> String {
    format!("{RECORD_START}{} on {}: {}", run.restarts + 1, run.node, comments::line(&verdict.reason))
}

pub fn is_for_the_record(comment: &str) -> bool {
    comment.starts_with(RECORD_START)
}

/// What `explain` says of a job that waits for Slurm.
pub fn outlook(job: &JobView) -> Option<&'static str> {
    Some(match job.eviction {
        Some(_) if job.retiring => "Slurm is ending it. Waiting for its processes to exit, or for KillWait to pass.",
        Some(_) if job.eviction_at_once => "It is frozen. Waiting for slurmctld to take the order to end it.",
        Some(_) => "Waiting for slurmctld to take the order to end it.",
        None if job.state == JobState::Starting => "It has this node, and has started no step here yet.",
        None => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Layout;

    #[test]
    fn requests_are_for_each_node_and_task_and_fewer_cpus_keep_their_memory() {
        let lines = |changes: &[Change], nodes, ranks, memory_is_per_cpu| {
            let layout = Some(Layout { nodes, ranks, asked_cpus: 16, memory_is_per_cpu });
            let request = Request { cpus: Some(16), memory_bytes: Some(8 << 30), layout, ..Request::default() };
            directives(changes, &request).join("\n").replace("#SBATCH ", "")
        };
        assert_eq!(lines(&[Change::Cpus(8), Change::Gpus(2)], 2, Some(4), false), "--cpus-per-task=2\n--gres=gpu:1");
        assert_eq!(lines(&[Change::Cpus(2)], 1, Some(16), false), "--ntasks=2");
        assert_eq!(lines(&[Change::Cpus(2)], 1, Some(1), true), "--cpus-per-task=2 --mem=8G");
        assert_eq!(
            lines(&[Change::Cpus(2), Change::Memory(900 << 20)], 2, None, true),
            "--cpus-per-task=1\n--mem=500M"
        );
        assert_eq!(lines(&[Change::WorkInScratch, Change::Gpus(0)], 1, None, true), "--gres=none");
    }
}
