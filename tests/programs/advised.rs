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
/// A job that has lost more pages than this, and read them again, was short of memory. It is 4 MiB.
const FEW_PAGES: u64 = 1024;
/// Prints how many pages the kernel took from the job, and how many the job read again after anyone had lost them.
const COUNT_PAGES: &str = "awk '$1 == \"pgsteal\" { taken = $2 } /^workingset_refault_/ { again += $2 } \
    END { print taken, again }' /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.stat";

struct Run {
    report: Value,
    /// `None` if the job did not finish.
    result: Option<Finished>,
}

struct Finished {
    output: String,
    rounds: u64,
    seconds: f64,
    pages_read_again: u64,
}

/// `until` is the condition on `rounds` or `SECONDS` under which the program is not run again.
fn run(pool: &Pool, name: &str, requests: &str, until: &str) -> Run {
    let script = format!(
        "export HOME=$PWD USER=ada PATH=/usr/bin:/usr/sbin; rounds=0; began=${{EPOCHREALTIME/.}}\n\
         until (({until})); do rm -rf work; mkdir work; (cd work; bash /home/ada/program) > out || exit; ((++rounds)); done\n\
         echo $rounds $((${{EPOCHREALTIME/.}} - began)) $({COUNT_PAGES}); cat out"
    );
    let id = pool.submit(name, requests, &script);
    pool.wait_until_over(&id);
    let report = pool.report(&id);
    let result = (report["from_ad"]["status"] == "completed").then(|| {
        let text = pool.output(name);
        let (counts, output) = text.split_once('\n').unwrap();
        let numbers: Vec<u64> = counts.split(' ').map(|count| count.parse().unwrap()).collect();
        let [rounds, microseconds, taken, again] = numbers[..] else { panic!("{name} counted {counts}") };
        Finished {
            output: output.into(),
            rounds,
            seconds: microseconds as f64 / 1e6,
            pages_read_again: taken.min(again),
        }
    });
    sh(&format!("condor_rm {id} || true"));
    Run { report, result }
}

/// Returns how many times the advice had to be followed, and the run that then finished.
fn tries_from_too_little(pool: &Pool, name: &str, mebibytes: u64) -> (usize, Finished) {
    let mut requests = format!("request_cpus = 2\nrequest_memory = {mebibytes}");
    (0..=2)
        .find_map(|tries| {
            let Run { report, result } = run(pool, name, &requests, "rounds");
            requests = format!("{requests}\n{}", submit_lines(&report).join("\n"));
            Some((tries, result?))
        })
        .unwrap_or_else(|| panic!("{name} does not finish with:\n{requests}"))
}

fn close_the_loop(programs: impl Iterator<Item = &'static (&'static str, &'static str)>) {
    let agent = Agent::start("mode = 'enforce'");
    let pool = Pool::on_default_timers(SITE);
    agent.wait_until_healthy();
    let generous = format!("request_cpus = {GENEROUS_CPUS}\nrequest_memory = {GENEROUS_MEBIBYTES}\nrequest_disk = 2G");
    let (mut count, mut smaller, mut cpus, mut mebibytes) = (0, 0, 0, 0);
    let (mut short_of_memory, mut has_seen_a_shortage) = (Vec::new(), false);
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
            let (ratio, pages) = (again.seconds / first.seconds, again.pages_read_again);
            short_of_memory.extend((pages > FEW_PAGES).then_some((name, pages)));
            let outcome = format!("{ratio:.2} of the time, {pages} pages read again");
            if peak < REAL_MEBIBYTES {
                return outcome;
            }
            let (tries, last) = tries_from_too_little(&pool, name, peak / 3);
            has_seen_a_shortage |= last.pages_read_again > FEW_PAGES;
            format!("{outcome}, and from a third {tries} tries and {} pages", last.pages_read_again)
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
    assert!(short_of_memory.is_empty() && 5 * smaller >= 4 * count, "{short_of_memory:?}");
    assert!(has_seen_a_shortage, "the count of pages does not show a program that swaps");
}

#[test]
fn first_half() {
    close_the_loop(PROGRAMS.iter().step_by(2));
}

#[test]
fn second_half() {
    close_the_loop(PROGRAMS.iter().skip(1).step_by(2));
}
