//! Memory apart from cache, its peak, OOM kills and `thrashing`.

use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, run, run_command},
    job::{Job, config},
    pool::submit_lines,
    shell::{attempt, sh, wait_until},
    swap::Swap,
};

fn mebibytes(job: &Value, field: &str) -> u64 {
    job["memory"][field].as_u64().unwrap_or_else(|| panic!("no {field} in {job}")) >> 20
}

#[test]
fn the_last_report_has_the_peak_without_the_cache_and_the_oom_killers_victim() {
    let job = run("--memory 400M", "head -c 150M /dev/zero > cached; workload peak 200 0").job;
    assert!((195..215).contains(&mebibytes(&job, "peak_used_bytes")), "{job}");
    assert_eq!((mebibytes(&job, "limit_bytes"), &job["memory"]["oom_kills"]), (400, &0.into()));

    let job = run("--memory 64M", "cp /usr/bin/workload glutton; ./glutton peak 200 0; sleep 1").job;
    assert_eq!((&job["memory"]["oom_kills"], &job["memory"]["oom_victim"]["name"]), (&1.into(), &"glutton".into()));
    assert_eq!(job["advice"][0]["submit"], "request_memory = 300M");
}

/// The cache has been larger, so the cgroup's own watermark tells nothing, and no one process has half of the peak.
#[test]
fn a_peak_of_a_second_is_seen_on_a_node_whose_jobs_take_turns_to_be_read() {
    let agent = Agent::start(&config(""));
    let mut job = Job::shell("job-peaks");
    sh("workload idle-jobs /sys/fs/cgroup/jobs 0 120 > /dev/null 2>&1");
    wait_until("a full node", || agent.jobs().len() == 121);
    job.ask("head -c 200M /dev/zero > /tmp/cached");
    let cached = agent.wait_for_job(&job.id, |job| job["memory"]["cache_bytes"].as_u64() >= Some(200 << 20));
    assert!(mebibytes(&cached, "peak_used_bytes") < 20, "{cached}");

    job.ask("rm /tmp/cached; for n in 1 2 3; do workload peak 40 2000 > /dev/null & done; wait");

    drop(job);
    let job = agent.wait_for_end("job-peaks");
    attempt("echo 1 > /sys/fs/cgroup/jobs/cgroup.kill; until rmdir /sys/fs/cgroup/jobs/job-*; do sleep 1; done");
    assert!((112..140).contains(&mebibytes(&job, "peak_used_bytes")), "{job}");
}

#[test]
fn a_mapped_file_that_does_not_fit_is_thrashing_and_fits_in_what_is_advised() {
    sh("printf '[rules]\\nthrashing.after = \"6s\"\\nspinning.after = \"6s\"' > /tmp/thrashing.toml; \
        head -c 96M /dev/zero > /var/tmp/table; sync");
    let with = |memory: &str, script: &str| {
        sh("dd if=/var/tmp/table iflag=nocache count=0 status=none");
        run(&format!("--config /tmp/thrashing.toml --memory {memory}"), script)
    };
    let thrashed = with("32M", "timeout 25 workload read-mapped /var/tmp/table 999999999").job;
    let verdicts = sh(&format!("slotguard history {} | grep -w verdict", thrashed["id"]));
    assert!(
        verdicts.contains("thrashing: ") && verdicts.contains("it needs about") && !verdicts.contains("spinning"),
        "{verdicts}"
    );
    assert!((48..=120).contains(&mebibytes(&thrashed, "needed_bytes")), "{thrashed}");

    let advised = thrashed["advice"][0]["submit"].as_str().unwrap().strip_prefix("request_memory = ").unwrap();
    let again = with(advised, "cat /var/tmp/table > /dev/null; workload read-mapped /var/tmp/table 5000000");
    assert!(again.code == 0 && again.job["memory"]["needed_bytes"].is_null(), "{}", again.job);
    assert!(again.job["block"]["read_bytes"].as_u64() < Some(110 << 20), "{}", again.job);
    sh("rm /var/tmp/table");
}

#[test]
fn memory_that_is_given_back_just_before_the_exit_is_in_the_peak_and_the_launchers_is_not() {
    let job = run("", "exec python3 -c 'bytearray(b\"x\") * (200 << 20)'").job;
    assert!((200..220).contains(&mebibytes(&job, "peak_used_bytes")), "{job}");
    for command in ["/bin/true", "/absent"] {
        let memory = &run_command(command).job["memory"];
        assert!(memory["peak_used_bytes"].as_u64() <= memory["peak_bytes"].as_u64().min(Some(2 << 20)), "{memory}");
    }
}

#[test]
fn swapped_and_compressed_memory_is_in_the_peak_and_in_what_is_advised() {
    for swap in [Swap::on, Swap::with_zswap] {
        let (_swap, agent) = (swap(), Agent::start(&config("")));
        let mut job = Job::shell("job-swaps");
        sh("echo 64M > /sys/fs/cgroup/jobs/job-swaps/memory.max");
        job.tell("for n in 1 2; do workload peak 75 999000 & done; wait");
        let swapping = agent.wait_for_job(&job.id, |job| job["memory"]["swap_bytes"].as_u64() > Some(86 << 20));
        assert!(mebibytes(&swapping, "used_bytes") <= 64, "{swapping}");
        sh("pkill -x workload");
        job.answer();
        drop(job);
        let job = agent.wait_for_end("job-swaps");
        assert!((148..165).contains(&mebibytes(&job, "peak_used_bytes")), "{job}");
        assert_eq!(submit_lines(&job), ["request_memory = 300M"]);
    }
}

#[test]
fn lazily_freed_pages_are_not_in_the_peak_and_the_advice_allows_for_their_reuse() {
    let job = run("--memory 1500M", "workload free-lazily 5 60; sleep 3").job;
    assert!((58..75).contains(&mebibytes(&job, "peak_used_bytes")), "{job}");
    assert_eq!(submit_lines(&job), ["request_memory = 400M"], "{job}");
    assert!(sh(&format!("slotguard report {}", job["id"])).contains("MiB to 30"));
}

#[test]
fn huge_pages_from_the_pool_are_shown_apart() {
    sh("echo 60 > /proc/sys/vm/nr_hugepages");
    let job = run("", "workload map --huge 100").job;
    sh("echo 0 > /proc/sys/vm/nr_hugepages");
    assert!((98..=100).contains(&mebibytes(&job, "peak_huge_bytes")), "{job}");
    let is_charged = sh("cat /proc/mounts").contains("memory_hugetlb_accounting");
    assert_eq!(mebibytes(&job, "peak_used_bytes") > 90, is_charged, "{job}");
}

/// Each comes and goes within a second or so. With a cache that was larger, the cgroup's watermark tells nothing.
#[test]
fn shared_memory_a_tmpfs_and_several_processes_are_allowed_for_however_briefly_they_hold_memory() {
    let peaks = [
        "workload map 150",
        "head -c 150M /dev/zero > /dev/shm/file; rm /dev/shm/file",
        "mkfifo go; for n in 1 2 3; do python3 -c 'b = b\"x\" * (50 << 20); print(flush=True); open(\"go\")' & done | { head -n 3; : > go; }",
    ];
    for script in peaks {
        let job = run("--memory 1500M", &format!("sleep 5; {script}")).job;
        assert!((145..185).contains(&mebibytes(&job, "peak_used_bytes")), "{script}: {job}");
        let job = run(
            "--memory 1500M",
            &format!("fallocate -l 200M cached; cat cached > /dev/null; rm cached; sleep 5; {script}"),
        )
        .job;
        let advised = submit_lines(&job);
        assert!(advised == ["request_memory = 300M"], "{script}: {job}");
    }
}

#[test]
fn a_mapped_file_counts_whether_this_job_or_another_has_cached_it() {
    sh("head -c 150M /dev/zero > /var/tmp/table; sync");
    for cache in ["cat /var/tmp/table > /dev/null", "dd if=/var/tmp/table iflag=nocache count=0 status=none"] {
        sh(cache);
        let scan = "import mmap; table = mmap.mmap(3, 0, prot=mmap.PROT_READ); table[::4096]; table.close()";
        let job = run("--memory 1500M", &format!("python3 -c '{scan}' 3< /var/tmp/table; sleep 5")).job;
        assert!(
            mebibytes(&job, "peak_used_bytes") < 20 && submit_lines(&job) == ["request_memory = 300M"],
            "{cache}: {job}"
        );
    }
    sh("rm /var/tmp/table");
}
