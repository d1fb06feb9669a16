//! Holds the reports of real programs to what strace has seen of the same run.

use std::{collections::BTreeMap, fs};

use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    job::{Job, config},
    shell::sh,
};

use crate::PROGRAMS;

/// Each program, the wait that it has, and the start of the calls in which strace sees that wait.
const CASES: [(&str, &str, &[&str]); 8] = [
    ("flock", "lock", &["flock("]),
    ("inotifywait", "unknown", &["pselect6("]),
    ("make", "sleep", &["clock_nanosleep("]),
    ("multiprocessing", "sleep", &["clock_nanosleep("]),
    ("netcat", "pipe", &["accept4("]),
    ("rsync", "sleep", &["pselect6(0,"]),
    ("sqlite", "sleep", &["clock_nanosleep("]),
    ("timeout", "pipe", &["openat(AT_FDCWD, \"fifo\""]),
];

/// The seconds in which some thread was in such a call. Each line is like `17.25 flock(3, LOCK_EX) = 0 <0.5>`.
fn seconds_in(trace: &str, calls: &[&str]) -> f64 {
    let span = |line: &str| {
        let (start, call) = line.split_once(' ').filter(|(_, call)| calls.iter().any(|name| call.starts_with(name)))?;
        let start: f64 = start.parse().ok()?;
        Some((start, start + call.rsplit_once('<')?.1.trim_end_matches('>').parse::<f64>().ok()?))
    };
    let mut spans: Vec<_> = trace.lines().filter_map(span).collect();
    spans.sort_by(|a, b| a.0.total_cmp(&b.0));
    spans
        .iter()
        .fold((0.0, 0.0_f64), |(sum, until), &(start, end)| (sum + (end - start.max(until)).max(0.0), until.max(end)))
        .0
}

/// The successful execs, by the kernel's name for each program.
fn runs_in(trace: &str) -> BTreeMap<String, u64> {
    let mut runs = BTreeMap::new();
    for line in trace.lines().filter(|line| line.contains(" execve(") && line.contains(") = 0 <")) {
        let file = line.split('"').nth(1).unwrap().rsplit('/').next().unwrap();
        *runs.entry(file.chars().take(15).collect()).or_default() += 1;
    }
    runs
}

#[test]
fn runs_and_waits_are_those_that_strace_sees() {
    let (agent, mut misses) = (Agent::start(&config("")), Vec::new());
    for (name, on, calls) in CASES {
        fs::write("/tmp/program", PROGRAMS.iter().find(|(known, _)| *known == name).unwrap().1).unwrap();
        sh("rm -rf /tmp/traced; mkdir -p /tmp/traced/work");
        let tracer = "strace --seccomp-bpf -ff -o ../trace -ttt -T -e trace=execve,accept4,flock,clock_nanosleep,pselect6,openat";
        let id = format!("job-{name}");
        let mut job = Job::start(&id, &format!("cd /tmp/traced/work; {tracer} bash /tmp/program > /dev/null; echo"));
        job.answer();
        drop(job);
        agent.wait_for_end(&id);
        let report: Value = serde_json::from_str(&sh(&format!("slotguard report {id} --json"))).unwrap();
        let trace = sh("cat /tmp/traced/trace.*");

        let runs = runs_in(&trace);
        let listed = report["programs"].as_array().unwrap().iter();
        // The shell and strace ran before the trace began.
        for program in
            listed.filter(|program| !["bash", "strace", "(others)"].iter().any(|name| program["name"] == *name))
        {
            assert_eq!(
                program["runs"].as_u64(),
                runs.get(program["name"].as_str().unwrap()).copied(),
                "{name}: {program}"
            );
        }
        let share = |on: &str| {
            let time = report["time"].as_array().unwrap().iter().find(|time| time["on"] == on);
            time.and_then(|time| time["share"].as_f64()).unwrap_or(0.0)
        };
        // While one thread computes, another's wait holds nothing up.
        let most = seconds_in(&trace, calls) / report["run_seconds"].as_f64().unwrap();
        let (reported, least) = (share(on), most - share("computing"));
        println!(
            "{name}: {} execs; {on} {reported:.3}, and by strace {most:.3}; computing {:.3}",
            runs.values().sum::<u64>(),
            share("computing")
        );
        if !(least - 0.05..=most + 0.05).contains(&reported) {
            misses.push(format!("{name}: {}", report["time"]));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
