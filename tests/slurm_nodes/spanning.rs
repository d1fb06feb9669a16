//! Jobs on several nodes.

use serde_json::{Value, json};
use slotguard_tests::{
    journal::wait_for_end,
    shell::wait_until,
    slurm::{BOMB, OUTPUT},
};

use crate::{cluster, install};

fn advice_on<'a>(job: &'a Value, topic: &str) -> &'a Value {
    let advice = job["advice"].as_array().unwrap().iter().find(|advice| advice["topic"] == topic);
    advice.unwrap_or_else(|| panic!("no advice on {topic} in {job}"))
}

#[test]
fn a_job_is_summed_over_its_nodes_and_an_imbalance_is_named() {
    let cluster = cluster();
    install(&cluster, "slurm.min_job_age = '0s'\nrules.hung = { after = '10s', action = 'hold', exempt = [] }");
    // The second node's part looks just like a deadlock.
    let ranks = "if [ $SLURM_PROCID = 0 ]; then workload peak 300 300; workload spin 1 40; else workload peak 100 300; timeout 40 workload deadlock || :; fi";
    let uneven = cluster.submit("uneven", "-N 2 --mem=1G", &format!("srun bash -c '{ranks}'"));
    let unused = cluster.submit("unused", "-N 2 --mem=200M", "sleep 25");
    assert_eq!(cluster.wait_for_end(&uneven), "COMPLETED|0:0");
    let job = cluster.wait_for_final_figures(&uneven);
    let nodes = job["from_ad"]["nodes"].as_array().unwrap();
    let hundreds = |bytes: &Value| (bytes.as_u64().unwrap() >> 20) / 100;
    let peaks =
        [&nodes[0]["peak_used_bytes"], &nodes[1]["peak_used_bytes"], &job["memory"]["peak_used_bytes"]].map(hundreds);
    assert_eq!((peaks, &job["request"]["cpus"], &job["verdicts"]), ([3, 1, 4], &2.into(), &json!([])), "{job}");
    let text = advice_on(&job, "balance")["text"].as_str().unwrap();
    assert!(text.contains("each CPU on exec1 computed for") && text.contains("each on exec2"), "{text}");
    // Each node gets what the fuller one needs.
    assert_eq!(advice_on(&job, "memory")["submit"], "#SBATCH --mem=400M", "{job}");
    println!("{}", cluster.with_sacct(&uneven, &format!("report {uneven}")));
    assert_eq!(advice_on(&cluster.wait_for_final_figures(&unused), "balance")["submit"], "#SBATCH --nodes=1");

    slotguard_tests::shell::sh(&format!(
        "sacct -j {uneven},{unused} --json > /share/out/sacct-nodes.json; sacctmgr -i modify job jobid={uneven} set SystemComment=none"
    ));
    let by_slurm = cluster.report(&uneven);
    assert!(advice_on(&by_slurm, "balance")["text"].as_str().unwrap().contains("one task on exec1"), "{by_slurm}");
}

#[test]
fn a_bomb_on_the_second_node_has_the_whole_job_held_with_the_reason() {
    let cluster = cluster();
    install(&cluster, "tasks.max = 300");
    let id = cluster.submit(
        "far",
        "-N 2",
        "srun bash -c 'trap \"\" TERM; [ $SLURM_PROCID = 0 ] || { :(){ :|:& };:; }; sleep 3600'",
    );
    cluster.wait_until_held(&id);
    assert!(cluster.nodes[0].sh(&format!("cat {OUTPUT}/{id}")).contains("slotguard on exec2: fork_bomb: "));
    assert!(cluster.runs(&id, "SystemComment").starts_with("slotguard ended run 1 on exec2: fork_bomb: "));
    cluster.wait_until_idle();
    cluster.nodes.iter().for_each(|node| wait_until("the job's last process", || node.sh("pgrep -cu ada || :") == "0"));
}

/// Slurm starts the parts only on different nodes.
#[test]
fn the_parts_of_a_heterogeneous_job_are_held_together() {
    let cluster = cluster();
    install(&cluster, "tasks.max = 300");
    let script = format!("srun sleep 600 : bash -c '{BOMB}'");
    let id = cluster.submit("parts", "-n 1 --nodelist=exec1 : -n 1 --nodelist=exec2", &script);
    wait_until("both parts to be held", || cluster.queued(&id, "State PriorityLong") == "PENDING|0\nPENDING|0");
    assert!(cluster.nodes[0].sh(&format!("cat {OUTPUT}/{id}")).contains("fork_bomb: "));
    let evictions = [0, 1].map(|part| {
        wait_for_end(|command| cluster.nodes[part].sh(command), &format!("{id}+{part}"))["eviction"].clone()
    });
    assert_eq!(evictions, [Value::Null, "hold".into()]);
    assert!(cluster.runs(&format!("{id}+1"), "SystemComment").contains("fork_bomb: "));
    cluster.wait_until_idle();
}
