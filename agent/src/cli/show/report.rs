//! What `slotguard report` tells a job's owner, in 80 columns.

use std::time::Duration;

use super::table;
use crate::{
    advice::{self, Sizing},
    model::{JobState, JobView, TimeSpent, TimeUse, in_brief, printable},
    units::round_size,
};

const WIDTH: usize = 79;
const BAR: f64 = 30.0;

pub fn text(job: &JobView) -> String {
    let parts = [heading(job), requests(job), time(job), writes(job), verdicts(job), advice(job)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

fn paragraph(text: &str, first: &str, rest: &str) -> String {
    textwrap::fill(&printable(text), textwrap::Options::new(WIDTH).initial_indent(first).subsequent_indent(rest)) + "\n"
}

fn in_words(seconds: f64) -> String {
    let seconds = seconds.min(1e10) as u64;
    humantime::format_duration(Duration::from_secs(if seconds < 3600 { seconds } else { seconds / 60 * 60 }))
        .to_string()
}

fn heading(job: &JobView) -> String {
    let identity = &job.identity;
    let [id, owner] = [&identity.id, &identity.owner].map(|text| text.as_deref().unwrap_or("unknown"));
    let program = job.program.as_ref().map(|program| format!(" ({program})")).unwrap_or_default();
    let state = match (job.state, job.run_seconds.map(in_words)) {
        (JobState::Starting, _) => "is not running yet".into(),
        (JobState::Ended, Some(time)) => format!("ran for {time}"),
        (JobState::Ended, None) => "has ended".into(),
        (_, Some(time)) => format!("has run for {time} so far"),
        (_, None) => "is running".into(),
    };
    let source = match job.from_ad.as_ref().map(|ad| ad.measured_seconds) {
        Some(None) => " Its ad has only HTCondor's own figures.".into(),
        Some(Some(measured)) if Some(measured / 0.8) < job.run_seconds => {
            format!(" slotguard's figures in its ad are of {} of that.", in_words(measured))
        }
        _ => String::new(),
    };
    paragraph(&format!("Job {id}{program} of {owner} {state}.{source}"), "", "")
}

fn requests(job: &JobView) -> String {
    let (sample, request) = (&job.sample, &job.request);
    let cpus = sample.cpu_seconds.zip(job.run_seconds.filter(|&seconds| seconds > 0.0));
    let memory = advice::peak_memory(job).map(|peak| {
        let aside = if Some(peak) != job.from_ad.as_ref().and_then(|ad| ad.peak_memory_bytes) {
            ", page cache aside"
        } else {
            ""
        };
        format!("{} at most{aside}", round_size(peak))
    });
    let rows = [
        (
            "CPUs",
            request.cpus.map(|cpus| cpus.to_string()),
            cpus.map(|(cpu, seconds)| format!("{:.1} on average", cpu / seconds)),
        ),
        ("Memory", request.memory_bytes.map(round_size), memory),
        (
            "Disk",
            request.disk_bytes.map(round_size),
            sample.disk.peak_bytes.map(|peak| format!("{} at most", round_size(peak))),
        ),
        (
            "GPUs",
            sample.gpu.map(|gpu| gpu.count.to_string()),
            sample
                .gpu
                .and_then(|gpu| gpu.utilization)
                .map(|share| format!("busy for {:.0}% of the time", 100.0 * share)),
        ),
    ];
    let rows = rows.into_iter().filter(|(_, asked, used)| asked.is_some() || used.is_some());
    let row = |(name, asked, used): (&str, Option<_>, Option<_>)| {
        [name.into(), asked.unwrap_or("-".into()), used.unwrap_or("unknown".into())]
    };
    table::plain(["", "Asked for", "Used"], rows.map(row))
        + &table::oom_kills(job).map(|line| paragraph(&line, "", "")).unwrap_or_default()
}

fn time(job: &JobView) -> String {
    let line = |TimeSpent { on, share }: &TimeSpent| {
        let label = match on {
            TimeUse::Computing => "computing".into(),
            TimeUse::CpuWait => "waiting for a CPU".into(),
            TimeUse::MemoryWait => "waiting for memory".into(),
            TimeUse::DiskWait => "waiting for a local disk".into(),
            TimeUse::MountWait { mount } => format!("waiting for {}", printable(mount)),
            TimeUse::Idle => "idle".into(),
            TimeUse::Unknown => "waiting or idle".into(),
        };
        format!("  {:3.0}%  {label:32}  {}", 100.0 * share, "#".repeat((share * BAR).round() as usize))
            .trim_end()
            .to_owned()
            + "\n"
    };
    let spent = advice::time_spent(job);
    let lines: String =
        spent.iter().filter(|time| time.share >= 0.005 || time.on == TimeUse::Computing).map(line).collect();
    match job.request.cpus {
        _ if lines.is_empty() => lines,
        Some(cpus @ 2..) => format!("Where the time of its {cpus} CPUs went\n{lines}"),
        _ => format!("Where its time went\n{lines}"),
    }
}

fn writes(job: &JobView) -> String {
    let volumes = || job.sample.io.volumes.iter().flatten();
    let list = |title: &str, items: Vec<String>| match items.is_empty() {
        true => String::new(),
        false => paragraph(
            &format!("{title}: {}.", in_brief(&items.iter().map(String::as_str).collect::<Vec<_>>())),
            "",
            "  ",
        ),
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
    list("File operations", operations.collect())
        + &list("It wrote outside scratch on", written(Some(true)))
        + &list("It wrote on", written(None))
}

fn verdicts(job: &JobView) -> String {
    job.verdicts.iter().map(|verdict| paragraph(&verdict.reason, "Verdict ", "  ")).collect()
}

fn advice(job: &JobView) -> String {
    let so_far = if job.state == JobState::Ended { "" } else { " so far" };
    let is_known = job.sample.cpu_seconds.is_some() && advice::peak_memory(job).is_some();
    let size = match advice::sizing(job) {
        Sizing::TooShort => Some(format!("It is too short{so_far} for advice on its size.")),
        _ if !job.advice.is_empty() => None,
        Sizing::CutShort => Some("It did not finish, so there is no advice on its size.".into()),
        Sizing::Possible if is_known => Some(format!("It is well sized{so_far}: no request needs to change.")),
        _ => Some("Too little is known of it for advice on its size.".into()),
    };
    let mut text = size.map(|line| line + "\n").unwrap_or_default();
    if !job.advice.is_empty() {
        text += &format!("Advice{so_far}, the most valuable first\n");
        text.extend(
            job.advice
                .iter()
                .zip(1..)
                .map(|(advice, number)| paragraph(&advice.text, &format!("  {number}. "), "     ")),
        );
    }
    let lines: String =
        job.advice.iter().filter_map(|advice| Some(format!("  {}\n", advice.submit.as_ref()?))).collect();
    if lines.is_empty() { text } else { format!("{text}\nFor the submit file\n{lines}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(job: &str) -> String {
        text(&crate::scheduler::with_advice(
            serde_json::from_str(&job.replacen('{', r#"{"source": "run", "#, 1)).unwrap(),
        ))
    }

    #[test]
    fn the_manual_shows_a_report_as_it_is_printed() {
        let text = report(
            r#"{"id": "812.0", "owner": "ada", "program": "fit", "state": "ended", "run_seconds": 7380, "cpu_seconds": 5000,
            "request": {"cpus": 4, "memory_bytes": 4294967296, "disk_bytes": 1073741824}, "disk": {"peak_bytes": 52428800},
            "memory": {"peak_used_bytes": 209715200}, "pressure": {"cpu_seconds": 20, "memory_seconds": 0, "io_seconds": 0},
            "io": {"volumes": [{"mount": "/home", "read_bytes": 0, "write_bytes": 3145728, "operations": 4100000,
            "wait_seconds": 2300, "outside_scratch": true}]}}"#,
        );
        assert!(include_str!("../../../../docs/owners.md").contains(&text), "{text}");
        assert!(text.lines().all(|line| line.chars().count() <= WIDTH));
    }

    #[test]
    fn a_job_without_advice_is_told_why() {
        let ending = |more: &str| {
            let job = format!(r#"{{"state": "ended", "request": {{"cpus": 1, "memory_bytes": 314572800}}, {more}}}"#);
            report(&job).lines().last().unwrap().to_owned()
        };
        let known = r#""cpu_seconds": 1, "memory": {"peak_used_bytes": 209715200}"#;
        assert!(ending(&format!(r#"{known}, "run_seconds": 600"#)).contains("well sized"));
        assert!(ending(&format!(r#"{known}, "run_seconds": 3"#)).contains("too short"));
        assert!(ending(&format!(r#"{known}, "run_seconds": 600, "eviction": "hold""#)).contains("did not finish"));
        assert!(ending(r#""run_seconds": 600"#).contains("Too little is known"));
    }

    #[test]
    fn no_name_can_steer_the_terminal() {
        let job = r#"{"program": "@", "run_seconds": 60, "cpu_seconds": 1, "request": {"memory_bytes": 9},
            "memory": {"oom_kills": 1, "oom_victim": {"pid": 1, "name": "@"}},
            "io": {"volumes": [{"mount": "@", "read_bytes": 0, "write_bytes": 1, "operations": 1, "wait_seconds": 50}]}}"#;
        let text = report(&job.replace('@', r"\u001b[2J"));
        assert!(!text.contains('\x1b') && text.matches("?[2J").count() == 7, "{text}");
    }
}
