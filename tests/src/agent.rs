//! The binary under test, as a daemon and as `slotguard run`.

use std::{
    cell::RefCell,
    fmt,
    fs::{self, File},
    process::{Child, Command},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{
    journal,
    shell::{attempt, sh, wait_for, wait_until, write_script},
};

pub const CONFIG: &str = "/tmp/slotguard.toml";
/// The lines of a config under which each job has its series from its start.
pub const EVERY_JOBS_SERIES: &str = "metrics = { job_series = 1000000, min_job_age = '0s' }\n";
const LOG: &str = "/tmp/agent.log";

/// When dropped, it is stopped and leaves nothing behind.
pub struct Agent {
    process: Child,
    leaves_its_state: bool,
}

impl Agent {
    pub fn start(config: &str) -> Self {
        Self::start_program("slotguard", config)
    }

    /// With the debug lines about final figures in its log.
    pub fn start_verbosely(config: &str) -> Self {
        write_script(
            "/tmp/verbose",
            r#"SLOTGUARD_LOG=debug exec slotguard "$@" 2> >(grep --line-buffered -P '^\S+ (?!DEBUG)|final figures' >&2)"#,
        );
        Self::start_program("/tmp/verbose", config)
    }

    /// Within the bounds of the packaged unit. Signals and `pid` are then those of a shell that stops the unit when it ends.
    pub fn start_as_a_service(config: &str) -> Self {
        let changes = format!(
            "[Service]\nExecStart=\nExecStart=/usr/bin/slotguard agent --config {CONFIG}\nStandardError=append:{LOG}\n"
        );
        let unit = include_str!("../../packaging/slotguard.service").to_owned() + &changes;
        fs::write("/run/systemd/system/packaged.service", unit).unwrap();
        write_script(
            "/tmp/service",
            "trap 'systemctl stop packaged; kill $!' EXIT; systemctl daemon-reload; systemctl start packaged; sleep inf & wait",
        );
        Self::start_program("/tmp/service", config)
    }

    pub fn start_program(program: &str, config: &str) -> Self {
        let mut agent = Self::spawn_program(program, config);
        wait_until("the agent", || {
            assert_eq!(agent.process.try_wait().unwrap(), None, "the agent has exited");
            agent.log().contains("agent ready")
        });
        agent
    }

    /// Without waiting for it to be ready.
    pub fn spawn(config: &str) -> Self {
        Self::spawn_program("slotguard", config)
    }

    fn spawn_program(program: &str, config: &str) -> Self {
        crate::require_guest();
        fs::write(CONFIG, config).unwrap();
        let log = File::create(LOG).unwrap();
        let process = Command::new(program).args(["agent", "--config", CONFIG]).stderr(log).spawn().unwrap();
        Self { process, leaves_its_state: false }
    }

    /// Its limits, records, probes and journal stay for the next.
    pub fn end_by(mut self, signal: Signal) {
        self.leaves_its_state = true;
        self.signal(signal);
    }

    pub fn reload(&self, config: &str) {
        let answers = || ["config reloaded", "old config stays"].map(|answer| self.log().matches(answer).count());
        let before = answers();
        fs::write(CONFIG, config).unwrap();
        self.signal(Signal::HUP);
        wait_until("the reload", || answers() != before);
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Of the maps that have entries for each job. Empty if they have none.
    pub fn map_entries(&self) -> String {
        sh("for map in JOBS GATES PROCESSES VOLUMES TRAFFIC; do bpftool -j map dump pinned /sys/fs/bpf/slotguard/*/$map; done")
            .replace('\n', "")
            .replace("[]", "")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(LOG).unwrap()
    }

    pub fn jobs(&self) -> Vec<Value> {
        serde_json::from_str::<Value>(&sh("slotguard status --json")).unwrap()["jobs"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_job(&self, id: &str, ready: impl Fn(&Value) -> bool) -> Value {
        let last = RefCell::new(Value::Null);
        let what = fmt::from_fn(|f| write!(f, "job {id}, last seen as {}", last.borrow()));
        wait_for(what, || {
            self.jobs()
                .into_iter()
                .filter(|job| job["id"] == id)
                .inspect(|job| _ = last.replace(job.clone()))
                .find(&ready)
        })
    }

    #[track_caller]
    pub fn wait_until_healthy(&self) {
        wait_until("a healthy node", || self.metric("healthy", &[]) == Some(1.0));
    }

    /// The job as the journal has it at its end.
    #[track_caller]
    pub fn wait_for_end(&self, id: &str) -> Value {
        journal::wait_for_end(sh, id)
    }

    pub fn metrics(&self) -> String {
        sh("curl -fsS http://127.0.0.1:9765/metrics")
    }

    /// The value of the first series that has the name and all the labels, given as `key="value"`.
    pub fn metric(&self, name: &str, labels: &[&str]) -> Option<f64> {
        let start = format!("slotguard_{name}{}", if labels.is_empty() { ' ' } else { '{' });
        let metrics = self.metrics();
        let line =
            metrics.lines().find(|line| line.starts_with(&start) && labels.iter().all(|label| line.contains(label)))?;
        line.rsplit(' ').next()?.parse().ok()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let status = attempt("slotguard status").stdout;
            eprintln!("--- agent\n{}{}", self.log(), String::from_utf8_lossy(&status));
        }
        self.signal(Signal::CONT);
        self.signal(Signal::TERM);
        self.process.wait().unwrap();
        if !self.leaves_its_state {
            attempt("slotguard release; rm -f /var/lib/slotguard/*");
        }
    }
}

pub struct Run {
    pub code: i32,
    pub job: Value,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a bash script as ada under `slotguard run`, in an empty directory.
pub fn run(flags: &str, script: &str) -> Run {
    sh("rm -rf /tmp/run /tmp/report.json; install -d -o ada /tmp/run");
    write_script("/tmp/job.sh", script);
    run_command(&format!("{flags} --user ada -- /tmp/job.sh"))
}

pub fn run_command(arguments: &str) -> Run {
    let output =
        attempt(&format!("mkdir -p /tmp/run; cd /tmp/run; exec slotguard run --report /tmp/report.json {arguments}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let job = serde_json::from_slice(&fs::read("/tmp/report.json").unwrap_or_default()).unwrap_or_default();
    Run { code: output.status.code().unwrap_or(-1), job, stdout, stderr }
}
