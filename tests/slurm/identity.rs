//! Who a job is, which processes are its own, and what that costs slurmctld.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use slotguard_tests::{
    fleet::as_user,
    journal::ends,
    shell::{attempt, sh, wait_until},
    slurm::Cluster,
};

use crate::{finish, start_agent, waiting};

#[test]
fn all_steps_are_one_job_that_slurm_names_and_has_its_limit_from_the_first_instruction() {
    let cluster = Cluster::get();
    let agent = start_agent("mode = 'enforce'\ntasks = { max = 300, per_extra_cpu = 0, sub_cgroups = false }");
    // Builtins alone, so that nothing comes before the look.
    let limit = r#"IFS=: read -r _ _ own < /proc/self/cgroup; read -r most < "/sys/fs/cgroup${own%/*}/pids.max"; echo "$most $SITE_TASK_PROLOG""#;
    std::fs::write("/home/ada/limit", limit).unwrap();
    let script = format!(
        "{limit}\nfor _ in 1 2 3; do srun -n 2 bash limit; done
        srun -n 2 sh -c 'head -c 1000000 /dev/zero > /tmp/data.$SLURM_PROCID'; srun false 2> /dev/null
        srun -n 1 workload tasks 40 0; echo ready; {}",
        waiting()
    );
    let forged = "--export=ALL,SLURM_JOB_USER=bob,SLURM_JOB_ACCOUNT=other";
    let array = cluster.submit("steps", &format!("--array=5 -n 2 --mem=600M {forged}"), &script);
    let id = format!("{array}_5");
    wait_until("the steps", || cluster.output(&id).contains("ready"));
    assert_eq!(cluster.output(&id), "300 ran\n".repeat(7) + "ready\n");

    let job =
        agent.wait_for_job(&id, |job| job["forks"]["live"] == 1 && job["disk"]["bytes"].as_u64() >= Some(2_000_000));
    let named =
        ["source", "owner", "group", "slot", "global_id", "program", "placed", "adopted", "gaps"].map(|key| &job[key]);
    assert_eq!(
        json!(named),
        json!(["slurm", "ada", "physics", "main@node", format!("test#{array}"), "steps", false, false, []])
    );
    assert_eq!((&job["request"]["cpus"], &job["request"]["memory_bytes"]), (&2.into(), &(600 << 20).into()));
    assert!(job["forks"]["processes"].as_u64() > Some(40) && job["block"]["write_bytes"].is_u64(), "{job}");
    assert!((2_000_000..2_010_000).contains(&job["io"]["write_bytes"].as_u64().unwrap()), "{job}");
    assert!(job["numa"]["locality"].is_f64() && agent.jobs().len() == 1, "{job}");

    // systemd leaves the delegated scope alone, and slurmstepd has no limit and no entry in the probes.
    sh("systemctl daemon-reload; systemctl restart slurmd");
    let limits =
        sh("cd /sys/fs/cgroup/system.slice/*slurmstepd.scope; grep -rvx max --include=pids.max . | cut -d/ -f3-");
    assert_eq!(limits, "step_batch/user/pids.max:300");
    let registered = sh("bpftool -j map dump pinned /sys/fs/bpf/slotguard/*/JOBS");
    assert_eq!(serde_json::from_str::<Vec<Value>>(&registered).unwrap().len(), 2, "the batch step and the extern step");

    finish();
    assert_eq!(cluster.wait_for_end(&id), "COMPLETED|0:0");
    let ended = agent.wait_for_end(&id);
    assert_eq!((&ended["final"], &ended["failed"], ends(&id)), (&true.into(), &Value::Null, 1), "{ended}");
    assert_eq!(sh(&format!("cd /run/site-hooks; echo *.{array}")), format!("epilog.{array} prolog.{array}"));

    let failing = cluster.submit("failing", "", "srun true; exit 3");
    assert_eq!(agent.wait_for_end(&failing)["failed"], json!({"code": 3}));
}

#[test]
fn a_short_job_costs_slurmctld_one_call_and_slurmdbd_none() {
    let (cluster, agent) = (Cluster::get(), start_agent("mode = 'enforce'"));
    agent.wait_until_healthy();
    let calls = |stats: &str| -> BTreeMap<String, u64> {
        let of_line = |line: &str| {
            Some((
                line.split_whitespace().next()?.into(),
                line.split("count:").nth(1)?.split(' ').next()?.parse().ok()?,
            ))
        };
        sh(stats).lines().filter_map(of_line).collect()
    };
    sh("sdiag --reset; sacctmgr -i clear stats");
    for _ in 0..12 {
        cluster.submit("short", "", "srun true");
    }
    let named = || sh("slotguard history --json").matches(r#""program": "short""#).count();
    wait_until("each job in the journal", || named() >= 12);
    let (of_controller, of_database) = (calls("sdiag"), calls("sacctmgr show stats"));
    // `srun` makes the other calls for each job. The node has a few of its own.
    let is_for_each_job = |(call, count): &(&String, &u64)| {
        ["_INFO", "UPDATE", "NOTIFY"].iter().any(|word| call.contains(word)) && !call.contains("ALLOC") && **count > 2
    };
    assert_eq!(
        json!(of_controller.iter().filter(is_for_each_job).collect::<Vec<_>>()),
        json!([["REQUEST_JOB_INFO_SINGLE", 12]])
    );
    assert!(
        of_database.contains_key("DBD_JOB_COMPLETE") || of_database.contains_key("DBD_SEND_MULT_MSG"),
        "{of_database:?}"
    );
    assert!(!of_database.keys().any(|call| call.contains("GET_JOBS") || call.contains("MODIFY")), "{of_database:?}");
    let waiting_figures = sh("ls /run/slotguard/slurm 2> /dev/null || :");
    assert_eq!((named(), &*waiting_figures), (12, ""));
}

#[test]
fn a_login_is_part_of_the_job_that_adopts_it() {
    let (cluster, agent) = (Cluster::get(), start_agent("mode = 'enforce'\ntasks.max = 300"));
    sh(&format!(
        "grep -q pam_slurm_adopt /etc/pam.d/sshd || echo 'account required pam_slurm_adopt.so' >> /etc/pam.d/sshd
        sed -i /pam_systemd/d /etc/pam.d/common-session; systemctl start ssh
        {}",
        as_user(
            "ada",
            "sh -c 'cd; mkdir -p .ssh; yes | ssh-keygen -qt ed25519 -N \"\" -f .ssh/id_ed25519; cp .ssh/*.pub .ssh/authorized_keys'"
        )
    ));
    let id = cluster.submit("host", "", &waiting());
    agent.wait_for_job(&id, |job| job["forks"]["live"] == 1);
    let login = "workload tasks 30 0; head -c 500000 /dev/zero > /tmp/mine; \
        until grep -qx 300 /sys/fs/cgroup/$(cut -d: -f3 /proc/self/cgroup)/../pids.max; do sleep 1; done; cat /proc/self/cgroup";
    let cgroup = sh(&as_user("ada", &format!("timeout 100 ssh -o StrictHostKeyChecking=no localhost '{login}'")));
    assert!(cgroup.contains("/step_extern/user/"), "{cgroup}");
    let job = agent.wait_for_job(&id, |job| job["io"]["write_bytes"].as_u64() >= Some(500_000));
    assert!(job["forks"]["processes"].as_u64() > Some(30) && agent.jobs().len() == 1, "{job}");
    finish();
    let ended = agent.wait_for_end(&id);
    assert_eq!((&ended["failed"], &ended["verdict"], ends(&id)), (&Value::Null, &Value::Null, 1));
}

#[test]
fn an_allocation_is_one_job_through_the_pauses_between_its_steps() {
    let (_cluster, agent) = (Cluster::get(), start_agent(""));
    let steps = "echo $SLURM_JOB_ID; sleep 8; slotguard status --json; srun workload tasks 20 0; sleep 35; srun workload tasks 20 0";
    let output = attempt(&as_user("ada", &format!("salloc -Q -D /home/ada sh -c '{steps}'")));
    let (stdout, stderr) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    let (id, status) = stdout.split_once('\n').expect(&stderr);
    assert!(!status.contains("unguarded"), "{status}");
    // Each step also runs the site's TaskProlog.
    assert_eq!((&agent.wait_for_end(id)["forks"]["processes"], ends(id)), (&42.into(), 1));
}
