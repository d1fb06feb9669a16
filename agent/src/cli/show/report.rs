//! What `slotguard report` tells a job's owner.

use super::{
    document::{Block, Section},
    html, table, terminal, time_use,
};
use crate::{
    advice::{self, Basis, Resource, Sizing},
    model::{AdFacts, Failed, GpuUse, JobState, JobView, NodeUse, QueueStatus, Topic, in_brief},
    scheduler::Vocabulary,
    units::{round_size, time_in_words},
};

pub fn text(job: &JobView) -> String {
    terminal::text(&sections(job))
}

pub fn web_page(job: &JobView) -> String {
    html::page(&format!("Job {}", job.identity.id.as_deref().unwrap_or("unknown")), &sections(job))
}

fn sections(job: &JobView) -> Vec<Section> {
    let verdicts = job.verdicts.iter().map(|verdict| Block::Note(format!("Verdict {}", verdict.reason)));
    let findings = [
        Section::of([Block::Paragraph(heading(job))]),
        requests(job),
        nodes(job),
        time_use::by_cause(job),
        time_use::over_time(job),
        time_use::by_program(job),
        time_use::by_peer(job),
        time_use::by_lock(job),
        writes(job),
        Section::of(verdicts),
    ];
    findings.into_iter().chain(advice(job)).flatten().collect()
}

fn heading(job: &JobView) -> String {
    let (identity, ad) = (&job.identity, job.from_ad.as_deref());
    let [id, owner] = [&identity.id, &identity.owner].map(|text| text.as_deref().unwrap_or("unknown"));
    let program = job.program.as_ref().map(|program| format!(" ({program})")).unwrap_or_default();
    let time =
        job.run_seconds.filter(|&seconds| seconds > 0.0 || job.state == JobState::Running || job.has_final_figures());
    let state = match (job.state, time.map(time_in_words)) {
        (JobState::Starting, None) => "is not running yet".into(),
        (JobState::Starting, Some(time)) => format!("ran for {time}, and waits to run again"),
        (JobState::Ended, Some(time)) => format!("ran for {time}"),
        (JobState::Ended, None) if job.interrupted => "did not run".into(),
        (JobState::Ended, None) => "has ended".into(),
        (_, Some(time)) => format!("has run for {time} so far"),
        (_, None) => "is running".into(),
    };
    let sentences = [
        Some(format!("Job {id}{program} of {owner} {state}.")),
        ad.and_then(|ad| ad.hosts)
            .filter(|&hosts| hosts > 1)
            .map(|hosts| format!("It had {hosts} hosts, and the figures are for each.")),
        job.request
            .layout
            .filter(|layout| layout.nodes > 1)
            .map(|layout| format!("It had {} nodes, and the figures are their sum.", layout.nodes)),
        ad.filter(|ad| ad.runs > 1).map(|ad| format!("That is the last of its {} runs.", ad.runs)),
        job.suspended_seconds
            .filter(|&seconds| seconds >= 1.0)
            .map(|seconds| format!("It was suspended for {} of that.", time_in_words(seconds))),
        outcome(job),
        ad.filter(|_| job.run_seconds > Some(0.0)).and_then(|ad| coverage(ad, Vocabulary::of(identity.source))),
    ];
    sentences.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn outcome(job: &JobView) -> Option<String> {
    let ad = job.from_ad.as_deref();
    let hold = ad.and_then(|ad| ad.hold.as_ref());
    let what = match (ad.map(|ad| ad.status), job.failed) {
        (Some(QueueStatus::Held), _) => "It is held",
        (Some(QueueStatus::Removed), _) if hold.is_some() => "It was held, and then removed",
        (Some(QueueStatus::Removed), _) => "It was removed",
        _ if job.interrupted || job.eviction.is_some() || hold.is_some() => "It was stopped",
        (_, Some(Failed::Code(code))) => return Some(format!("It failed, with code {code}.")),
        (_, Some(Failed::Signal(Some(signal)))) => return Some(format!("It failed, by signal {signal}.")),
        (_, Some(Failed::Signal(None))) => "It failed, by a signal",
        (Some(QueueStatus::Failed), None) => "It failed",
        _ => return None,
    };
    // One of slotguard's own is among the verdicts.
    let reason = hold.and_then(|hold| hold.reason.as_deref());
    let is_a_verdict = |reason: &&str| job.verdicts.iter().any(|verdict| reason.ends_with(&verdict.reason));
    Some(match reason.filter(|reason| !is_a_verdict(reason)) {
        Some(reason) => format!("{what}: {}.", reason.trim_end_matches('.')),
        None => format!("{what}."),
    })
}

fn coverage(ad: &AdFacts, Vocabulary { scheduler, record, .. }: Vocabulary) -> Option<String> {
    match ad.measured_seconds {
        _ if ad.is_final => None,
        None => Some(format!("Its {record} has only {scheduler}'s own figures, which are not final.")),
        Some(seconds) => {
            Some(format!("slotguard's figures in its {record} are not final: they stop at {}.", time_in_words(seconds)))
        }
    }
}

fn memory_used(job: &JobView) -> Option<String> {
    let peak = advice::peak_memory(job)?;
    let (size, is_own) = (round_size(peak), Some(peak) == job.sample.memory.peak_used_bytes);
    let lacks_cache = is_own || job.from_ad.as_ref().is_some_and(|ad| ad.peak_memory_lacks_cache);
    let is_bounded = job.has_final_figures() && job.sample.memory.peak_possible_bytes.is_some();
    Some(match advice::doubt_about_memory(job) {
        _ if !lacks_cache => format!("{size} when last seen, perhaps with page cache"),
        _ if !is_bounded => format!("{size} at least, page cache aside"),
        Some(most) => format!("from {size} to {}, page cache aside", round_size(most)),
        None => format!("{size} at most, page cache aside"),
    })
}

fn gpu_used(gpu: GpuUse) -> Option<String> {
    let parts = [
        gpu.utilization.map(|share| format!("busy for {:.0}% of the time", 100.0 * share)),
        gpu.peak_memory_bytes.map(|bytes| format!("{} of memory", round_size(bytes))),
        gpu.energy_joules.map(|joules| format!("{:.1} Wh", joules / 3600.0)),
    ];
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
}

fn requests(job: &JobView) -> Option<Section> {
    let (sample, request) = (&job.sample, &job.request);
    let disk_bound = if job.has_final_figures() && !sample.disk.lower_bound { "at most" } else { "at least" };
    let rows = [
        (
            "CPUs",
            request.cpus.map(|cpus| cpus.to_string()),
            job.average_cpus().map(|cpus| format!("{cpus:.1} on average")),
        ),
        ("Memory", request.memory_bytes.map(round_size), memory_used(job)),
        (
            "Huge pages",
            None,
            sample
                .memory
                .peak_huge_bytes
                .filter(|&bytes| bytes > 0)
                .map(|bytes| format!("{} from the node's pool", round_size(bytes))),
        ),
        (
            "Disk",
            request.disk_bytes.map(round_size),
            sample.disk.peak_bytes.map(|peak| format!("{} {disk_bound}", round_size(peak))),
        ),
        ("GPUs", sample.gpu.map(|gpu| gpu.count.to_string()), sample.gpu.and_then(gpu_used)),
    ];
    let rows = rows.into_iter().filter(|(_, asked, used)| asked.is_some() || used.is_some());
    let row = |(name, asked, used): (&str, Option<_>, Option<_>)| {
        [name.into(), asked.unwrap_or("-".into()), used.unwrap_or("unknown".into())]
    };
    let requests = Block::table(["", "Asked for", "Used"], rows.map(row));
    Section::of([requests].into_iter().chain(table::oom_kills(job).map(Block::Paragraph)))
}

fn nodes(job: &JobView) -> Option<Section> {
    let row = |node: &NodeUse| {
        let used = node.cpu_seconds.zip(job.cpu_measured_seconds()).map(|(used, all)| format!("{:.1}", used / all));
        let [used, memory] = [used, node.peak_used_bytes.map(round_size)].map(|cell| cell.unwrap_or("unknown".into()));
        [node.name.clone(), node.cpus.to_string(), used, memory]
    };
    let nodes = job.from_ad.as_ref().map(|ad| &ad.nodes).filter(|nodes| !nodes.is_empty())?;
    Section::of([Block::table(["Node", "CPUs", "Used", "Memory"], nodes.iter().map(row))])
}

fn writes(job: &JobView) -> Option<Section> {
    let volumes = || job.sample.io.volumes.iter().flatten();
    let list = |(title, items): (&str, Vec<String>)| {
        let items: Vec<_> = items.iter().map(String::as_str).collect();
        (!items.is_empty()).then(|| Block::Note(format!("{title}: {}.", in_brief(&items))))
    };
    let operations = volumes().filter_map(|volume| {
        Some(format!("{} on {} (at least {:.1} s of waiting)", volume.operations?, volume.mount, volume.wait_seconds?))
    });
    let written = |is_outside: Option<bool>| {
        let volumes = volumes().filter(|volume| volume.write_bytes > 0 && volume.outside_scratch == is_outside);
        let at_least = if job.sample.io.lower_bound { "at least " } else { "" };
        volumes
            .map(|volume| format!("{} ({at_least}{} written there)", volume.mount, round_size(volume.write_bytes)))
            .collect()
    };
    let lists = [
        ("File operations", operations.collect()),
        ("It wrote outside scratch on", written(Some(true))),
        ("It wrote on", written(None)),
    ];
    Section::of(lists.into_iter().filter_map(list))
}

/// Says which requests fit, and which cannot be judged, for a job that has run to its end.
fn fit(job: &JobView) -> Option<String> {
    let [cpus, memory] = [Resource::Cpus, Resource::Memory].map(|resource| resource.need(job).map(|need| need.basis));
    let unknown = match (cpus, memory) {
        (None, None) => "What it asked for is unknown, so there is no advice on its size.",
        (None, _) => "How many CPUs it asked for is unknown.",
        (_, None) => "How much memory it asked for is unknown.",
        (Some(Basis::PartOfARun), Some(Basis::PartOfARun)) => {
            "Its use was not measured to its end, so no smaller request is advised."
        }
        (Some(Basis::PartOfARun), _) => "Whether its request for CPUs fits is unknown.",
        (_, Some(Basis::PartOfARun)) => {
            let request = Vocabulary::of(job.identity.source).memory_request;
            &format!("Its peak of memory may have been missed, so no smaller {request} is advised.")
        }
        _ => return job.advice.is_empty().then(|| "It is well sized: no request needs to change.".into()),
    };
    let has_right_cpus = cpus == Some(Basis::WholeRun) && job.advice.iter().all(|advice| advice.topic != Topic::Cpu);
    Some(format!("{}{unknown}", if has_right_cpus { "Its request for CPUs is well sized. " } else { "" }))
}

fn advice(job: &JobView) -> [Option<Section>; 3] {
    let size = match advice::sizing(job) {
        Sizing::Possible => fit(job),
        Sizing::TooShort if job.runnable_seconds() >= Some(Resource::Memory.shortest_seconds()) => {
            Some("It is too short for advice on its CPUs.".into())
        }
        _ if !job.advice.is_empty() => None,
        Sizing::TooShort => Some("It is too short for advice on its size.".into()),
        Sizing::CutShort => {
            Some("Only a run that succeeds shows how much a job needs, so there is no advice on its size.".into())
        }
        Sizing::Unfinished => Some("Advice on its size comes when it has ended.".into()),
        Sizing::Unknown => Some("Too little is known of it for advice on its size.".into()),
    };
    let so_far = if job.state == JobState::Ended { "" } else { " so far" };
    let pieces = Block::Numbered(job.advice.iter().map(|advice| advice.text.clone()).collect());
    let lines = Block::Lines(job.advice.iter().filter_map(|advice| advice.submit.clone()).collect());
    [
        Section::of(size.map(Block::Paragraph)),
        Section::titled(format!("Advice{so_far}, the most valuable first"), [pieces]),
        Section::titled(format!("For the {}", Vocabulary::of(job.identity.source).submit_file), [lines]),
    ]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn report(job: &str) -> String {
        text(&crate::scheduler::with_advice(
            serde_json::from_str(&job.replacen('{', r#"{"source": "run", "#, 1)).unwrap(),
        ))
    }

    #[test]
    fn the_manual_shows_a_report_as_it_is_printed() {
        let steps = |early: Value, late: Value| [vec![early; 10], vec![late; 19]].concat();
        let tracks =
            json!({"cpus": steps(0.1.into(), 1.into()), "memory_bytes": steps(1.2e8.into(), (200 << 20).into())});
        let timeline =
            json!({"step_seconds": 256, "tracks": tracks, "waiting": steps("storage".into(), "unused".into())});
        let text = report(
            &r#"{"timeline": @, "id": "812.0", "owner": "ada", "program": "fit", "state": "ended", "final": true, "run_seconds": 7380, "cpu_seconds": 5000,
            "idle": {"sampled_seconds": 7380, "seconds": {"sleep": 80, "storage": 2300, "unused": 3750}},
            "programs": [{"name": "fit", "runs": 1, "cpu_seconds": 4100, "peak_memory_bytes": 205520896, "peak_run_seconds": 6480},
                {"name": "gzip", "runs": 240, "cpu_seconds": 900, "peak_memory_bytes": 1048576}],
            "request": {"cpus": 4, "memory_bytes": 4294967296, "disk_bytes": 1073741824}, "disk": {"peak_bytes": 52428800},
            "memory": {"peak_used_bytes": 209715200, "peak_possible_bytes": 209715200}, "pressure": {"cpu_seconds": 20, "memory_seconds": 0, "io_seconds": 0},
            "io": {"volumes": [{"mount": "/home", "read_bytes": 0, "write_bytes": 3145728, "operations": 4100000,
            "wait_seconds": 2300, "outside_scratch": true}]}}"#.replace('@', &timeline.to_string()),
        );
        assert!(include_str!("../../../../docs/owners.md").contains(&text), "{text}");
        assert!(text.lines().all(|line| line.chars().count() <= super::super::prose::WIDTH));
    }

    #[test]
    fn a_job_without_advice_is_told_why() {
        let known = r#"{"state": "ended", "final": true, "run_seconds": 600, "cpu_seconds": 1,
            "request": {"cpus": 1, "memory_bytes": 314572800}, "memory": {"peak_used_bytes": 9, "peak_possible_bytes": 9}}"#;
        for (old, new, part) in [
            ("", "", "It is well sized"),
            ("600", "3", "too short"),
            ("ended", "running", "when it has ended"),
            (r#""final": true"#, r#""eviction": "hold""#, "It was stopped."),
            (r#""final": true"#, r#""failed": {"code": 2}"#, "It failed, with code 2."),
            ("true", "false", "not measured to its end"),
            ("peak_possible_bytes", "peak_bytes", "CPUs is well sized. Its peak of memory may have been missed"),
            ("request", "nothing", "What it asked for is unknown"),
            (r#""cpu_seconds": 1,"#, "", "for CPUs fits is unknown"),
            (r#""run_seconds": 600,"#, "", "Too little is known"),
        ] {
            let text = report(&known.replacen(old, new, 1)).replace('\n', " ");
            assert!(text.contains(part) && text.contains("It is well sized") == old.is_empty(), "{text}");
        }
    }

    #[test]
    fn no_name_can_steer_the_terminal() {
        let job = r#"{"program": "@", "run_seconds": 60, "cpu_seconds": 1, "request": {"memory_bytes": 9},
            "programs": [{"name": "@", "runs": 1, "cpu_seconds": 1}],
            "idle": {"seconds": {"lock": 5}, "locks": [{"file": "@", "wait_seconds": 5}]},
            "memory": {"oom_kills": 1, "oom_victim": {"pid": 1, "name": "@"}},
            "io": {"volumes": [{"mount": "@", "read_bytes": 0, "write_bytes": 1, "operations": 1, "wait_seconds": 50}]}}"#;
        let text = report(&job.replace('@', r"\u001b[2J"));
        assert!(!text.contains('\x1b') && text.matches("?[2J").count() == 10, "{text}");
    }
}
