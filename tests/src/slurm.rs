//! The guest's Slurm cluster: of this one machine, or of the other guests with this one as controller and login node.

use std::{fs, sync::Once, thread, time::Duration};

use serde_json::Value;

use crate::{
    fleet::{Node, as_user},
    shell::{attempt, sh, wait_for, wait_until, wait_up_to},
};

const START: &str = include_str!("../guest/start-slurm");
/// Each job's output is here on its first node, under its id. A job's own `/tmp` is private.
pub const OUTPUT: &str = "/var/tmp/output";
/// A fork bomb in bash.
pub const BOMB: &str = ":(){ :|:& };:; sleep 3600";
const LONGEST_RUN: Duration = Duration::from_secs(400);
const CONFIG: &str = "/etc/slurm/slurm.conf";

/// Emptied when dropped. The daemons stay up for the next test.
pub struct Cluster {
    /// None where this machine is the only one.
    pub nodes: Vec<Node>,
    /// What `slurm.conf` was before the test changed it.
    usual_config: Option<String>,
}

impl Cluster {
    pub fn get() -> Self {
        Self::started_with("")
    }

    /// For a guest's first and only cluster.
    pub fn with_room_for(jobs: usize) -> Self {
        Self::started_with(&format!("IMITATED_CPUS={jobs}"))
    }

    fn started_with(variables: &str) -> Self {
        static STARTED: Once = Once::new();
        let count: usize = std::env::var("GUEST_NODES").unwrap().parse().unwrap();
        let nodes = (1..=count).map(|number| Node { name: format!("exec{number}") }).collect();
        let cluster = Self { nodes, usual_config: None };
        STARTED.call_once(|| {
            let start = |roles| {
                format!("export GUEST_NODES={count} {variables}; install -d -m 1777 {OUTPUT}; set -- {roles}\n{START}")
            };
            sh(&start(if count == 0 { "controller node" } else { "controller" }));
            thread::scope(|scope| {
                for node in &cluster.nodes {
                    scope.spawn(|| {
                        node.wait_until_up();
                        node.sh(&start("node"));
                    });
                }
            });
            cluster.wait_until_idle();
        });
        cluster
    }

    /// A cluster of one machine, whose `slurm.conf` this `sed` script changes until the cluster is dropped.
    pub fn changed_by(script: &str) -> Self {
        let mut cluster = Self::get();
        cluster.usual_config = Some(fs::read_to_string(CONFIG).unwrap());
        sh(&format!("sed -i -E '{script}' {CONFIG}"));
        cluster.restart();
        cluster
    }

    pub fn restart(&self) {
        sh("systemctl restart slurmctld slurmd");
        self.wait_until_idle();
    }

    /// No node is drained or down, and none has a job.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        let states = || String::from_utf8(attempt("sinfo -hNO StateComplete:,Reason: | sort -u").stdout).unwrap();
        wait_for(std::fmt::from_fn(|f| write!(f, "idle nodes, and not {}", states())), || {
            (states().trim() == "idlenone").then_some(())
        });
    }

    /// Submits a bash script as ada, and gives the job's number.
    pub fn submit(&self, name: &str, options: &str, script: &str) -> String {
        fs::write("/home/ada/job.sh", format!("#!/bin/bash\n{script}\n")).unwrap();
        let output = if options.contains("--array") { "%A_%a" } else { "%j" };
        sh(&as_user(
            "ada",
            &format!("sbatch --parsable -D /home/ada -J {name} -o {OUTPUT}/{output} {options} /home/ada/job.sh"),
        ))
    }

    /// What a job on this machine has printed so far.
    pub fn output(&self, id: &str) -> String {
        fs::read(format!("{OUTPUT}/{id}")).map(|bytes| String::from_utf8_lossy(&bytes).into()).unwrap_or_default()
    }

    /// These fields of `sacct`, with a line for each run.
    pub fn runs(&self, id: &str, fields: &str) -> String {
        sh(&format!("sacct -nPXD -j {id} -o {fields}"))
    }

    /// These fields of `squeue`, for a job that slurmctld still knows.
    pub fn queued(&self, id: &str, fields: &str) -> String {
        sh(&format!("squeue -h -t all -j {id} -O '{}:'", fields.replace(' ', ":|,")))
    }

    /// Gives the state and the exit code of the job's last run, once all of its steps are in the database.
    #[track_caller]
    pub fn wait_for_end(&self, id: &str) -> String {
        wait_up_to(LONGEST_RUN, format!("the end of job {id}"), || {
            let states = sh(&format!("sacct -nP -j {id} -o State; squeue -h -j {id} -o %T 2> /dev/null || :"));
            let goes_on =
                ["PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "REQUEUED"].iter().any(|it| states.contains(it));
            (!states.is_empty() && !goes_on).then(|| sh(&format!("sacct -nPX -j {id} -o State,ExitCode")))
        })
    }

    #[track_caller]
    pub fn wait_until_held(&self, id: &str) {
        wait_until("the job to be held", || self.queued(id, "State PriorityLong") == "PENDING|0");
    }

    /// A command of slotguard's, as ada runs it on what `sacct` prints of a job.
    pub fn with_sacct(&self, id: &str, command: &str) -> String {
        sh(&as_user("ada", &format!("bash -o pipefail -c 'sacct -D -j {id} --json | slotguard {command} --ads -'")))
    }

    pub fn report(&self, id: &str) -> Value {
        serde_json::from_str(&self.with_sacct(id, &format!("report {id} --json"))).unwrap()
    }

    #[track_caller]
    pub fn wait_for_final_figures(&self, id: &str) -> Value {
        self.wait_for_end(id);
        wait_for(format!("the figures of job {id}"), || {
            Some(self.report(id)).filter(|job| job["from_ad"]["final"] == true)
        })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            let logs = format!(
                "squeue; sinfo -R; journalctl -u slurmdbd -n 15 -o cat; \
                 tail -n 15 /var/log/slurm/*.log $(ls -t {OUTPUT}/* | head -n 3) | cut -c-300"
            );
            eprintln!("--- Slurm\n{}", String::from_utf8_lossy(&attempt(&logs).stdout));
            for node in &self.nodes {
                eprintln!(
                    "--- {}\n{}",
                    node.name,
                    node.sh(&format!("journalctl -u slotguard -n 30 -o cat; {logs} || :"))
                );
            }
        }
        attempt(
            "systemctl start slurmdbd slurmctld; scancel -u ada; timeout 90 sh -c 'while squeue -h | grep -q .; do sleep 1; done'",
        );
        if let Some(config) = &self.usual_config {
            fs::write(CONFIG, config).unwrap();
            self.restart();
        }
    }
}
