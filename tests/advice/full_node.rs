//! How many jobs carry final figures, and that no job depends on the agent for its end.

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, wait_until},
};

const JOBS: usize = 100;

#[test]
fn ninety_nine_of_a_hundred_jobs_of_mixed_lengths_carry_the_figures_of_their_last_second() {
    let agent = Agent::start_verbosely("");
    let pool = Pool::on_default_timers("NUM_CPUS = 12\nMEMORY = 12000");
    agent.wait_until_healthy();
    let commands =
        "request_memory = 200\nrequest_disk = 10M\nlength = $(Process) * 7 % 5 * 3\narguments = $INT(length)";
    let script = "sleep $1; head -c 3M /dev/zero > $_CONDOR_SCRATCH_DIR/tmp/last; exec workload peak 24 0";
    // A job that transfers no file leaves the least time between its exit and the starter's last update.
    let ids = ["", "should_transfer_files = no\ntransfer_output_files ="].into_iter().flat_map(|more| {
        let first = pool.submit("mixed", &format!("{commands}\n{more}\nqueue {}", JOBS / 2), script);
        (0..JOBS / 2).map(move |process| first.replace(".0", &format!(".{process}")))
    });
    let ids: Vec<String> = ids.collect();
    ids.iter().for_each(|id| pool.wait_until_over(id));

    sh("condor_history -jsonl > /tmp/ads");
    let report = |id| serde_json::from_str::<Value>(&sh(&format!("slotguard report {id} --ads /tmp/ads --json")));
    let jobs: Vec<Value> = ids.iter().map(|id| report(id).unwrap()).collect();
    let is_final = |job: &&Value| job["from_ad"]["final"] == true;
    for job in jobs.iter().filter(is_final) {
        let has_its_disk = job["disk"]["lower_bound"] == true || job["disk"]["peak_bytes"].as_u64() >= Some(3 << 20);
        assert!(job["memory"]["peak_used_bytes"].as_u64() >= Some(23 << 20) && has_its_disk, "{job}");
    }
    let log = agent.log();
    let mut waits: Vec<u64> =
        log.split("milliseconds=").skip(1).filter_map(|rest| rest.split_whitespace().next()?.parse().ok()).collect();
    waits.sort_unstable();
    let (count, with_disk) =
        (jobs.iter().filter(is_final).count(), jobs.iter().filter(|job| job["disk"]["lower_bound"] == false).count());
    println!(
        "{count} of {JOBS} are final, {with_disk} with their disk; ready after {} ms at the median, {} at most",
        waits[waits.len() / 2],
        waits[waits.len() - 1]
    );
    // A job's scratch is measured only once the startd has named the job.
    let named_in_time =
        log.lines().filter(|line| line.contains("job ended") && line.contains("peak_disk_bytes")).count();
    println!("{named_in_time} had their scratch measured at all");
    log.lines().filter(|line| line.contains("no final figures")).for_each(|miss| println!("{miss}"));
    assert!(count * 100 >= JOBS * 99 && jobs.iter().all(|job| job["from_ad"]["status"] == "completed"));
}

#[test]
fn a_job_ends_as_usual_beside_a_stopped_or_a_dead_agent_and_is_advised_nothing_smaller() {
    let agent = Agent::start("");
    let pool = Pool::on_default_timers("NUM_CPUS = 12\nMEMORY = 12000");
    agent.wait_until_healthy();
    let script = |name| format!("sleep 12; until [ -e /home/ada/{name}.go ]; do sleep 1; done; echo result");
    let jobs = ["stopped", "dead"].map(|name| (name, pool.submit(name, "request_memory = 2000", &script(name))));
    jobs.iter().for_each(|(_, id)| _ = agent.wait_for_job(id, |job| job["run_seconds"].as_f64() > Some(12.0)));
    for ((name, id), signal) in jobs.iter().zip([Signal::STOP, Signal::KILL]) {
        agent.signal(signal);
        sh(&format!("touch /home/ada/{name}.go"));
        pool.wait_until_completed(id);
        wait_until("the history", || pool.report(id)["from_ad"]["status"] == "completed");
        let report = pool.report(id);
        assert!(report["from_ad"]["final"] == false && report["advice"][0].is_null(), "{report}");
        assert_eq!([pool.output(name), pool.job(id, "SlotguardAdvice")], ["result", "undefined"]);
    }
}
