//! What an owner reads from `sacct`, and what Prometheus and the dashboards see.

use serde_json::{Value, json};
use slotguard_tests::{
    agent::EVERY_JOBS_SERIES,
    monitoring::Monitoring,
    shell::{sh, wait_until},
    slurm::Cluster,
    slurm_scenario,
};

use crate::start_agent;

fn lines(job: &Value) -> Vec<&str> {
    let mut lines: Vec<_> =
        job["advice"].as_array().unwrap().iter().filter_map(|advice| advice["submit"].as_str()).collect();
    lines.sort_unstable();
    lines
}

#[test]
fn advice_is_in_slurms_words_and_a_job_that_follows_it_completes() {
    let cluster = Cluster::get();
    let work = "workload peak 150 300; workload spin 1 24";
    let unmeasured = cluster.submit("plain", "-c 3", work);
    cluster.wait_for_end(&unmeasured);
    let _agent = start_agent("slurm.min_job_age = '20s'");
    let (wide, starved) = (
        cluster.submit("wide", "-c 3", work),
        cluster.submit("starved", "--mem=100M", work.split(';').next().unwrap()),
    );
    let job = cluster.wait_for_final_figures(&wide);
    assert_eq!(lines(&job), ["#SBATCH --cpus-per-task=1", "#SBATCH --mem=300M"], "{job}");
    assert!((150..170).contains(&(job["memory"]["peak_used_bytes"].as_u64().unwrap() >> 20)), "{job}");
    assert_eq!(lines(&cluster.wait_for_final_figures(&starved)), ["#SBATCH --mem=400M"]);

    // Slurm's own peak is a sample, so the job keeps all of the memory that came with its CPUs.
    let job = cluster.report(&unmeasured);
    assert_eq!(
        (lines(&job), &job["from_ad"]["final"]),
        (vec!["#SBATCH --cpus-per-task=1 --mem=1200M"], &false.into()),
        "{job}"
    );
    let text = cluster.with_sacct(&unmeasured, &format!("report {unmeasured}"));
    assert!(text.contains("only Slurm's own") && !text.contains("request_") && !text.contains("HTCondor"), "{text}");

    let array = cluster.submit("advised", "--array=0-2 -c 1 --mem=300M", work);
    for task in 0..3 {
        let job = cluster.wait_for_final_figures(&format!("{array}_{task}"));
        assert_eq!((&job["from_ad"]["status"], lines(&job)), (&json!("completed"), vec![]), "{job}");
    }
    assert!(
        cluster
            .with_sacct(&array, &format!("report {array}"))
            .starts_with(&format!("Array {array} (advised) of ada has 3 jobs"))
    );
    let all = format!("{unmeasured},{wide},{starved},{array}");
    let usage: Value = serde_json::from_str(&cluster.with_sacct(&all, "usage --by group --json")).unwrap();
    let row = &usage["rows"][0];
    assert_eq!(json!([row["key"], row["jobs"], row["final_jobs"], row["oom_kills"]]), json!(["physics", 6, 5, 1]));
    assert!(cluster.with_sacct(&all, "usage --digest").contains("#SBATCH --mem=400M"));
    sh(&format!("sacct -D -j {unmeasured},{wide},{starved} --json > /share/out/sacct.json"));
}

#[test]
fn figures_are_stored_only_after_slurmctld_has_finished_with_the_record() {
    let (cluster, _agent) = (Cluster::get(), start_agent("slurm.min_job_age = '0s'"));
    let id = cluster.submit("brief", "", "srun sleep 3");
    cluster.wait_for_final_figures(&id);
    let query = format!("select mod_time - time_end from test_job_table where id_job = {id}");
    let seconds_after_the_end: u64 = sh(&format!("mariadb -NBe '{query}' slurm_acct_db")).parse().unwrap();
    assert!(seconds_after_the_end >= 5, "{seconds_after_the_end}");
}

#[test]
fn an_idle_gpu_is_named_in_slurms_words() {
    sh(
        "cp /share/libmock_nvml.so /usr/lib/libnvidia-ml.so.1; echo 'Name=gpu File=/dev/tty[1-2]' > /etc/slurm/gres.conf",
    );
    std::fs::write(
        "/run/mock-gpus.json",
        json!([{"uuid": "GPU-aa", "percent": 0}, {"uuid": "GPU-bb", "percent": 90}]).to_string(),
    )
    .unwrap();
    let cluster =
        Cluster::changed_by("s/^NodeName=.*/GresTypes=gpu\\nAccountingStorageTRES=gres\\/gpu\\n& Gres=gpu:2/");
    let _agent = start_agent("slurm.min_job_age = '20s'");
    let job = cluster.wait_for_final_figures(&cluster.submit("idle", "--gres=gpu:1 --mem=200M", "workload spin 1 24"));
    sh("rm /usr/lib/libnvidia-ml.so.1 /run/mock-gpus.json /etc/slurm/gres.conf");
    assert_eq!((&job["gpu"]["count"], lines(&job)), (&1.into(), vec!["#SBATCH --gres=none"]), "{job}");
}

#[test]
fn the_demo_gives_the_dashboards_data_and_fires_the_alerts() {
    let cluster = Cluster::get();
    let probes = "probes = { disable = ['aio'], timed_every = '3s' }\n";
    let agent = start_agent(&format!("{EVERY_JOBS_SERIES}{probes}{}", slurm_scenario::CONFIG));
    let monitoring = Monitoring::start("");
    monitoring.wait_for_a_scrape();
    let jobs = slurm_scenario::play(&agent, &cluster);
    assert_eq!(sh("curl -fsS localhost:9765/metrics | promtool check metrics 2>&1"), "");

    let dashboards = slotguard_dashboards::queries_by_dashboard().into_iter().filter(|(name, _)| *name != "fleet");
    let mut queries: Vec<_> = dashboards.flat_map(|(_, queries)| queries).collect();
    // Other tests have the GPUs and watch mode.
    queries.retain(|query| !query.contains("gpu") && !query.contains("mode=\"watch\""));
    queries.push("ALERTS{alertname='SlotguardForkBomb', alertstate='firing', owner='ada'}".into());
    let [first, second] = jobs.map(|job| monitoring.have_data(&queries, &job));
    let empty: Vec<_> = queries.iter().enumerate().filter(|(index, _)| !first[*index] && !second[*index]).collect();
    assert!(queries.len() > 30 && empty.is_empty(), "{empty:#?}");
    wait_until("the node's health", || sh("sinfo -hNO Comment:").ends_with(" healthy}"));
}
