//! The guest's one-node HTCondor pool.

use std::{fs, time::Duration};

use serde_json::Value;

use crate::{
    agent::CONFIG,
    shell::{attempt, sh, succeeds, wait_for, wait_until, wait_up_to, write_script},
};

/// A site with a long retirement time, and no containers to try at each start.
const SITE: &str = "MAXJOBRETIREMENTTIME = 3600\nBENCHMARKS_JOBLIST =\nDOCKER =\nSINGULARITY =\n";
/// Short enough for a test.
const TIMERS: &str = "POLLING_INTERVAL = 2\nNEGOTIATOR_CYCLE_DELAY = 1\nUPDATE_INTERVAL = 300\n\
    STARTER_UPDATE_INTERVAL = 5\nSHADOW_QUEUE_UPDATE_INTERVAL = 5\nSLOTGUARD_ADS_PER_MINUTE = 60\n";
/// HTCondor's own for the timers by which a job's figures travel. The package for a pool of one machine shortens them.
const DEFAULT_TIMERS: &str =
    "POLLING_INTERVAL = 5\nUPDATE_INTERVAL = 300\nSTARTER_UPDATE_INTERVAL = 300\nSHADOW_QUEUE_UPDATE_INTERVAL = 900\n";
/// A job with a third of the memory that it needs swaps for minutes before it ends, with or without slotguard.
const LONGEST_RUN: Duration = Duration::from_secs(600);
pub const EVENTS: &str = "/var/log/condor/Events";
const DROP_IN: &str = "/etc/condor/config.d/99-slotguard.conf";
/// The starts of their names.
const NEED_A_RESTART: [&str; 13] = [
    "use security",
    "SLOT_TYPE",
    "SLOT2_",
    "MACHINE_RESOURCE",
    "NUM_CPUS",
    "COUNT_HYPERTHREAD",
    "CGROUP_ALL",
    "STARTD_ENFORCE",
    "DAEMON_LIST",
    "DOCKER",
    "SINGULARITY",
    "GPU_",
    "SCHEDD_NAME",
];

/// Emptied when dropped. The daemons stay up for the next test, which restarts them only if it must.
pub struct Pool;

impl Pool {
    /// With the drop-in for the config of the agent that was last started.
    pub fn start(extra_config: &str) -> Self {
        Self::around_drop_in(extra_config, "")
    }

    pub fn without_slotguard() -> Self {
        Self::without_slotguard_on("")
    }

    pub fn without_slotguard_on(extra_config: &str) -> Self {
        Self::configured(&format!("{TIMERS}{extra_config}"), String::new())
    }

    /// HTCondor reads `last_config` after the drop-in.
    pub fn around_drop_in(extra_config: &str, last_config: &str) -> Self {
        Self::configured(
            &format!("{TIMERS}{extra_config}"),
            sh(&format!("slotguard condor config --config {CONFIG}")) + "\n" + last_config + "\n",
        )
    }

    /// With the config for access points too. Jobs are matched as soon as the package for one machine has it.
    pub fn on_default_timers(extra_config: &str) -> Self {
        let config = format!("slotguard condor config --config {CONFIG}");
        Self::configured(
            &format!("{DEFAULT_TIMERS}{extra_config}"),
            sh(&format!("{config}; {config} --access-point")) + "\n",
        )
    }

    fn configured(extra_config: &str, drop_in: String) -> Self {
        let site = format!("{SITE}EVENT_LOG = {EVENTS}\n{extra_config}\n");
        let files = [("/etc/condor/config.d/50-site.conf", site), (DROP_IN, drop_in)];
        let old = files.each_ref().map(|(path, _)| fs::read_to_string(path).unwrap_or_default()).concat();
        let new = files.each_ref().map(|(_, text)| text.clone()).concat();
        let is_fixed = |line: &&str| NEED_A_RESTART.iter().any(|knob| line.starts_with(knob));
        let needs_restart =
            !old.lines().filter(is_fixed).eq(new.lines().filter(is_fixed)) || !succeeds("systemctl is-active condor");
        if needs_restart {
            Self::stop();
        }
        files.iter().for_each(|(path, text)| fs::write(path, text).unwrap());
        if needs_restart {
            sh("systemctl start condor");
            wait_until("the pool", || succeeds("condor_status -af Name | grep slot && condor_q -allusers"));
        } else if old != new {
            let reconfigs = || sh("grep -c 'Got SIGHUP' /var/log/condor/StartLog || true");
            let before = reconfigs();
            sh("systemctl reload condor");
            wait_until("the reconfig", || reconfigs() != before);
        }
        Self
    }

    pub fn stop() {
        sh("systemctl stop condor");
    }

    /// Submits a bash script as ada, and gives its job id.
    pub fn submit(&self, name: &str, commands: &str, script: &str) -> String {
        self.submit_as("ada", name, commands, script)
    }

    pub fn submit_as(&self, user: &str, name: &str, commands: &str, script: &str) -> String {
        write_script(&format!("/home/{user}/{name}"), script);
        let queue = if commands.contains("\nqueue ") { "" } else { "queue" };
        let description = format!(
            "executable = {name}\noutput = {name}.out\nerror = {name}.err\nshould_transfer_files = yes\n\
             transfer_output_files = \"\"\nrequest_memory = 512\n{commands}\n{queue}\n"
        );
        fs::write(format!("/home/{user}/{name}.sub"), description).unwrap();
        let range = sh(&format!(
            "cd /home/{user}; setpriv --reuid {user} --regid {user} --init-groups condor_submit -terse {name}.sub"
        ));
        range.split(' ').next().unwrap().to_owned()
    }

    /// Attributes of a job in the queue, or else in the history.
    pub fn job(&self, id: &str, attributes: &str) -> String {
        sh(&format!("condor_q {id} -af {attributes} | grep . || condor_history {id} -limit 1 -af {attributes}"))
    }

    #[track_caller]
    pub fn wait_until_held(&self, id: &str) -> String {
        self.wait_for_status(id, "012", "5");
        self.job(id, "HoldReason")
    }

    #[track_caller]
    pub fn wait_until_completed(&self, id: &str) {
        self.wait_for_status(id, "005", "4");
        assert_eq!(self.job(id, "ExitCode NumJobStarts"), "0 1", "job {id}");
    }

    #[track_caller]
    pub fn wait_until_running(&self, id: &str) {
        self.wait_for_status(id, "001", "2");
    }

    /// The event log costs far less to ask than the schedd.
    #[track_caller]
    fn wait_for_status(&self, id: &str, event: &str, status: &str) {
        let (cluster, process) = id.split_once('.').unwrap();
        let line = format!("{event} ({cluster:0>3}.{process:0>3}.");
        wait_until(&format!("job {id} to have status {status}"), || {
            fs::read_to_string(EVENTS).is_ok_and(|events| events.contains(&line)) && self.job(id, "JobStatus") == status
        });
    }

    /// What `slotguard report --json` makes of the ads of a job or a cluster, once the history or the queue has one.
    #[track_caller]
    pub fn report(&self, id: &str) -> Value {
        let ads = format!("condor_q {id} -json; condor_history {id} -json");
        let report = || attempt(&format!("{{ {ads}; }} | slotguard report {id} --ads - --json")).stdout;
        wait_for(format!("the ad of job {id}"), || serde_json::from_slice(&report()).ok())
    }

    /// Returns when the job has left the queue, or is held.
    #[track_caller]
    pub fn wait_until_over(&self, id: &str) {
        let (cluster, process) = id.split_once('.').unwrap();
        let is_logged = |event| {
            fs::read_to_string(EVENTS).is_ok_and(|log| log.contains(&format!("{event} ({cluster:0>3}.{process:0>3}.")))
        };
        wait_up_to(LONGEST_RUN, format!("the end of job {id}"), || {
            let is_over = ["005", "009", "012"].into_iter().any(is_logged)
                && ["", "5"].contains(&&*sh(&format!("condor_q {id} -af JobStatus")));
            is_over.then_some(())
        });
    }

    pub fn output(&self, name: &str) -> String {
        sh(&format!("cat /home/ada/{name}.out"))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state = attempt(
                "condor_q -allusers -af:j JobStatus HoldReason; tail -n 25 /var/log/condor/StartLog /home/ada/*.err",
            );
            eprintln!("--- pool\n{}", String::from_utf8_lossy(&state.stdout));
        }
        attempt(
            "pkill -CONT -u condor; condor_rm -all; for _ in {1..120}; do pgrep -x condor_starter || break; sleep 0.5; done",
        );
    }
}

/// The lines that a report gives for the submit file.
pub fn submit_lines(report: &Value) -> Vec<&str> {
    report["advice"].as_array().into_iter().flatten().filter_map(|advice| advice["submit"].as_str()).collect()
}
