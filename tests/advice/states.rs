//! Jobs in each of their states. It leaves their ads in `/share/out`, from where `make job-ads` takes them for the unit tests.

use std::fs;

use slotguard_tests::{
    agent::Agent,
    pool::{Pool, submit_lines},
    shell::{sh, succeeds, wait_until, write_script},
};

use crate::MANY_SLOTS;

const SITE: &str = "JOB_EPOCH_HISTORY = $(SPOOL)/epoch_history\nMAIL = /usr/bin/keep-mail\nSENDMAIL =\n\
    DedicatedScheduler = \"DedicatedScheduler@$(FULL_HOSTNAME)\"\nSTARTD_ATTRS = $(STARTD_ATTRS) DedicatedScheduler\n";
const BUSY_FOR: &str = "busy_for() { local end=$((SECONDS + $1)); while ((SECONDS < end)); do :; done; }\n";
const AWAIT_THE_SIGN: &str = "until [ -e /home/ada/sign ]; do sleep 2; done";

fn log_of(name: &str) -> String {
    fs::read_to_string(format!("/home/ada/{name}.log")).unwrap_or_default()
}

#[test]
fn jobs_in_every_state_are_read_rightly_and_get_their_advice_unasked() {
    write_script("/usr/bin/keep-mail", "cat >> /dev/shm/mail");
    sh("rm -f /home/ada/sign; install -m 666 /dev/null /dev/shm/mail; mkdir -p /share/out");
    let agent = Agent::start("mode = 'enforce'\nplacement.enabled = false");
    let pool = Pool::on_default_timers(&format!("{MANY_SLOTS}{SITE}"));
    agent.wait_until_healthy();
    let submit = |name: &str, commands: &str, script: &str| {
        pool.submit(
            name,
            &format!("log = {name}.log\nnotification = complete\nrequest_disk = 10M\n{commands}"),
            &format!("{BUSY_FOR}{script}"),
        )
    };
    let until_the_sign = "[ -e /home/ada/sign ] || exec sleep 999";
    let parallel = submit(
        "parallel",
        "universe = parallel\nmachine_count = 2\n+ParallelShutdownPolicy = \"WAIT_FOR_ALL\"",
        "busy_for 25",
    );
    let late = submit(
        "late",
        "request_memory = 2000\njob_ad_information_attrs = Owner\nemail_attributes = Owner",
        "sleep 45; exec workload peak 400 0",
    );
    let fitting = submit("fitting", "request_memory = 200", "sleep 25");
    let failed = submit("failed", "request_memory = 2000", "sleep 25; exit 2");
    let [killed, killed_then_removed] = ["killed", "killed-then-removed"]
        .map(|name| submit(name, "request_memory = 128", "sleep 10; exec workload peak 300 0"));
    let filler = submit("filler", "request_disk = 20M", "head -c 140M /dev/zero > data; sleep 999");
    let suspended = submit("suspended", "request_memory = 200", &format!("{AWAIT_THE_SIGN}; busy_for 30"));
    let vacated = submit("vacated", "request_memory = 200", &format!("{until_the_sign}; busy_for 25"));
    let released = submit("released", "request_memory = 2000", &format!("{until_the_sign}; sleep 25"));
    let removed = submit(
        "removed",
        "request_memory = 2000\nwant_graceful_removal = true",
        "trap 'exit 0' TERM; sleep 999 & wait",
    );
    let running = submit("running", "request_cpus = 8\nrequest_memory = 2000", "sleep 999");
    let cluster = submit(
        "cluster",
        "request_memory = 2000\narguments = $(Process)\nqueue 5",
        "sleep 10; exec workload peak $(($1 == 3 ? 400 : 20)) 0",
    );
    let cluster = cluster.split('.').next().unwrap();

    for id in [&suspended, &vacated, &released, &removed, &running] {
        agent.wait_for_job(id, |job| job["run_seconds"].as_f64() > Some(10.0));
    }
    // As the parallel job ends, the schedd and the startd can wait for each other until a timeout.
    wait_until("the job to be suspended", || succeeds(&format!("condor_suspend {suspended}")));
    [&killed_then_removed, &killed, &filler, &late, &parallel].into_iter().for_each(|id| pool.wait_until_over(id));
    sh(&format!("condor_rm {killed_then_removed} {removed}; condor_hold {released}"));
    pool.wait_until_held(&released);
    sh("condor_q -allusers -long > /share/out/queue.long");
    sh(&format!("condor_vacate_job {vacated}"));
    wait_until("the eviction", || log_of("vacated").contains("\n004 ("));
    sh(&format!("touch /home/ada/sign; condor_release {released}"));
    wait_until("the job to be continued", || succeeds(&format!("condor_continue {suspended}")));

    (0..5).for_each(|process| pool.wait_until_over(&format!("{cluster}.{process}")));
    [&suspended, &vacated, &released, &fitting, &failed, &removed].into_iter().for_each(|id| pool.wait_until_over(id));
    sh(
        "cd /share/out; cp $(condor_config_val HISTORY) history; cp $(condor_config_val JOB_EPOCH_HISTORY) epoch_history",
    );

    let advice = "It asked for 2 GiB and used 40";
    for text in [log_of("late"), sh("cat /dev/shm/mail"), pool.job(&late, "SlotguardAdvice")] {
        assert!(text.contains(advice) && text.contains("request_memory = 600M would do."), "{text}");
    }
    assert!(log_of("late").contains("Owner = \"ada\"") && sh("cat /dev/shm/mail").contains("Owner = \"ada\""));
    assert_eq!(log_of("late").matches(advice).count(), 1);
    assert_eq!([sh("cat /home/ada/late.err"), pool.output("late")], ["", "freed"]);
    for (name, id) in [("fitting", &fitting), ("failed", &failed), ("removed", &removed), ("suspended", &suspended)] {
        assert!(
            pool.job(id, "SlotguardAdvice") == "undefined" && !log_of(name).contains("\n028 ("),
            "{}",
            log_of(name)
        );
    }
    for (name, id) in [("killed", &killed), ("killed-then-removed", &killed_then_removed)] {
        assert_eq!(submit_lines(&pool.report(id)), ["request_memory = 600M"]);
        assert!(
            log_of(name).contains("try request_memory = 600M.") && pool.job(id, "SlotguardAdvice").contains("600M")
        );
    }
    let remedy = format!(" Try {}.", submit_lines(&pool.report(&filler))[0]);
    assert!(remedy.contains("request_disk") && pool.job(&filler, "HoldReason").ends_with(&remedy), "{remedy}");
    assert_eq!(submit_lines(&pool.report(&released)), ["request_memory = 100M"]);

    for listing in ["condor_history", "condor_history -epochs"] {
        let usage = |form| {
            sh(&format!(
                "{listing} {form} | slotguard usage --by program --digest --json --ads - | sed -E 's/([0-9]\\.[0-9]{{6}})[0-9]*/\\1/g'"
            ))
        };
        assert_eq!([usage("-jsonl"), usage("-long")], [usage("-json"), usage("-json")]);
    }

    // The lines for a retry get every job of the cluster to its end.
    let report = pool.report(cluster);
    assert_eq!((&report["submit"][0], &report["outliers"][0]["process"]), (&"request_memory = 600M".into(), &3.into()));
    let lines: Vec<_> =
        report["submit_with_retry"].as_array().unwrap().iter().filter_map(|line| line.as_str()).collect();
    assert_eq!(lines.is_empty(), sh("condor_version").contains(" 23."), "{report}");
    if !lines.is_empty() {
        let again = submit("again", &lines.join("\n"), "exec workload peak 400 0");
        wait_until("the second run", || log_of("again").contains("\n005 ("));
        assert_eq!(pool.job(&again, "ExitCode NumShadowStarts"), "0 2");
    }
}
