//! Each program as an HTCondor job: with generous requests, and then with the lines that its ad advises.
//!
//! The programs are in two halves, so that two guests can share them.

use std::fs;

use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    pool::{Pool, submit_lines},
    shell::sh,
    swap::Swap,
};

use crate::PROGRAMS;

/// The image has no pool of its own. A slot gets exactly the memory that its job asks for.
const SITE: &str = "use ROLE : Personal\nNETWORK_INTERFACE = 127.0.0.1\nSEC_DEFAULT_AUTHENTICATION_METHODS = FS\n\
    ALLOW_READ = *\nALLOW_WRITE = *\nALLOW_DAEMON = *\nALLOW_NEGOTIATOR = *\nALLOW_ADMINISTRATOR = *\n\
    use FEATURE : PartitionableSlot\nMODIFY_REQUEST_EXPR_REQUESTMEMORY = RequestMemory\nCLAIM_WORKLIFE = 0\n\
    NEGOTIATOR_CYCLE_DELAY = 1\nNEGOTIATOR_INTERVAL = 3\nNEGOTIATOR_MIN_INTERVAL = 1\nSCHEDD_MIN_INTERVAL = 1\n";
const GENEROUS_CPUS: u64 = 4;
const GENEROUS_MEBIBYTES: u64 = 3000;
/// A program that uses this much is also submitted with a third of its peak.
const REAL_MEBIBYTES: u64 = 60;

struct Run {
    report: Value,
    /// `None` if the job did not finish.
    result: Option<Finished>,
}

struct Finished {
    output: String,
    rounds: u64,
    seconds: f64,
}

/// `until` is the condition on `rounds` or `SECONDS` under which the program is not run again.
fn run(pool: &Pool, name: &str, requests: &str, until: &str) -> Run {
    let script = format!(
        "export HOME=$PWD USER=ada PATH=/usr/bin:/usr/sbin; rounds=0; began=${{EPOCHREALTIME/.}}\n\
         until (({until})); do rm -rf work; mkdir work; (cd work; bash /home/ada/program) > out || exit; ((++rounds)); done\n\
         echo $rounds $((${{EPOCHREALTIME/.}} - began)); cat out"
    );
    let id = pool.submit(name, requests, &script);
    pool.wait_until_over(&id);
    let report = pool.report(&id);
    let result = (report["from_ad"]["status"] == "completed").then(|| {
        let text = pool.output(name);
        let (counts, output) = text.split_once('\n').unwrap();
        let (rounds, microseconds) = counts.split_once(' ').unwrap();
        Finished {
            output: output.into(),
            rounds: rounds.parse().unwrap(),
            seconds: microseconds.parse::<f64>().unwrap() / 1e6,
        }
    });
    sh(&format!("condor_rm {id} || true"));
    Run { report, result }
}

/// Returns how many times the advice had to be followed.
fn tries_from_too_little(pool: &Pool, name: &str, mebibytes: u64) -> usize {
    let mut requests = format!("request_cpus = 2\nrequest_memory = {mebibytes}");
    (0..=2)
        .find(|_| {
            let Run { report, result } = run(pool, name, &requests, "rounds");
            requests = format!("{requests}\n{}", submit_lines(&report).join("\n"));
            result.is_some()
        })
        .unwrap_or_else(|| panic!("{name} does not finish with:\n{requests}"))
}

fn close_the_loop(programs: impl Iterator<Item = &'static (&'static str, &'static str)>) {
    let agent = Agent::start("mode = 'enforce'");
    let pool = Pool::on_default_timers(SITE);
    agent.wait_until_healthy();
    let generous = format!("request_cpus = {GENEROUS_CPUS}\nrequest_memory = {GENEROUS_MEBIBYTES}\nrequest_disk = 2G");
    let (mut count, mut smaller, mut cpus, mut mebibytes, mut slow) = (0, 0, 0, 0, Vec::new());
    for (name, script) in programs {
        fs::write("/home/ada/program", script).unwrap();
        // Advice on CPUs needs a run of twenty seconds.
        let Run { report, result } = run(&pool, name, &generous, "SECONDS > 20");
        let first = result.unwrap_or_else(|| panic!("{name} fails by itself: {report}"));
        let lines = submit_lines(&report);
        let advised = format!("{generous}\n{}", lines.join("\n"));
        let peak = report["memory"]["peak_used_bytes"].as_u64().unwrap() >> 20;
        let mut request = Value::Null;
        let outcomes = [false, true].map(|has_swap| {
            let _swap = has_swap.then(Swap::on);
            let Run { report, result } = run(&pool, name, &advised, &format!("rounds == {}", first.rounds));
            let again = result.unwrap_or_else(|| panic!("{name} does not finish with {lines:?}: {report}"));
            assert_eq!(again.output, first.output, "{name}");
            request = report["request"].clone();
            let ratio = again.seconds / first.seconds;
            slow.extend((ratio > 1.5).then_some((name, ratio)));
            let tries = (peak >= REAL_MEBIBYTES).then(|| tries_from_too_little(&pool, name, peak / 3));
            format!("{ratio:.2} of the time{}", tries.map(|tries| format!(", {tries} tries")).unwrap_or_default())
        });
        println!("{name}: {peak} MiB; {lines:?}; without swap {}; with swap {}", outcomes[0], outcomes[1]);
        let (own_cpus, own_mebibytes) =
            (request["cpus"].as_u64().unwrap(), request["memory_bytes"].as_u64().unwrap() >> 20);
        count += 1;
        smaller += u64::from(own_cpus < GENEROUS_CPUS || own_mebibytes < GENEROUS_MEBIBYTES);
        cpus += own_cpus;
        mebibytes += own_mebibytes;
    }
    println!(
        "{smaller} of {count} were advised less: {cpus} of {} CPUs, {mebibytes} of {} MiB",
        count * GENEROUS_CPUS,
        count * GENEROUS_MEBIBYTES
    );
    assert!(slow.is_empty() && 5 * smaller >= 4 * count, "{slow:?}");
}

#[test]
fn first_half() {
    close_the_loop(PROGRAMS.iter().step_by(2));
}

#[test]
fn second_half() {
    close_the_loop(PROGRAMS.iter().skip(1).step_by(2));
}
