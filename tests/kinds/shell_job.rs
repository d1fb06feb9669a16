//! An HTCondor job that does as it is told, and otherwise nothing, so that every count is known.

use std::{fs, thread::sleep, time::Duration};

use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    journal::ends,
    pool::Pool,
    shell::{attempt, sh, wait_for, wait_until},
};

use crate::MIB;

pub struct ShellJob<'a> {
    pool: &'a Pool,
    pub id: String,
    name: String,
}

/// For any POSIX shell.
pub fn script(name: &str) -> String {
    format!(
        "rm -f {name}.in; mkfifo {name}.in; exec 9<> {name}.in; while read -r line <&9; do eval \"$line\"; : > {name}.done; done"
    )
}

pub fn number(job: &Value, pointer: &str) -> u64 {
    job.pointer(pointer).and_then(Value::as_u64).unwrap_or_else(|| panic!("no {pointer} in {job}"))
}

impl<'a> ShellJob<'a> {
    pub fn submit(pool: &'a Pool, name: &str, commands: &str) -> Self {
        Self::of(pool, name, pool.submit(name, commands, &script(name)))
    }

    /// For a job that runs [`script`] in its own way.
    pub fn of(pool: &'a Pool, name: &str, id: String) -> Self {
        Self { pool, id, name: name.into() }
    }

    /// As its starter sees it.
    #[track_caller]
    pub fn directory(&self) -> String {
        let find = format!(
            "for pid in $(pgrep -x condor_starter); do [ ! -p /proc/$pid/cwd/{}.in ] || echo /proc/$pid/cwd; done",
            self.name
        );
        wait_for(format!("job {} to listen", self.id), || sh(&find).lines().next().map(String::from))
    }

    #[track_caller]
    pub fn start(&self, line: &str) -> String {
        let files = format!("{}/{}", self.directory(), self.name);
        fs::write("/tmp/line", format!("{line}\n")).unwrap();
        sh(&format!("rm -f {files}.done; timeout 100 dd status=none conv=nocreat if=/tmp/line of={files}.in"));
        files
    }

    #[track_caller]
    pub fn run(&self, line: &str) {
        let done = self.start(line) + ".done";
        wait_until(&format!("`{line}` in job {}", self.id), || fs::exists(&done).unwrap());
    }

    #[track_caller]
    pub fn output(&self, line: &str) -> String {
        self.run(&format!("{{ {line}; }} > answer 2>&1"));
        sh(&format!("cat {}/answer", self.directory()))
    }

    /// Once its counts have stood still for longer than a reading takes to show.
    #[track_caller]
    pub fn view(&self, agent: &Agent) -> Value {
        let look = || agent.wait_for_job(&self.id, |job| job["disk"]["bytes"].is_u64());
        let counts = |job: &Value| (job["forks"].clone(), job["io"].clone(), job["disk"]["bytes"].clone());
        self.run(":");
        wait_for("the counts to rest", || {
            let earlier = look();
            sleep(Duration::from_secs(3));
            Some(look()).filter(|later| counts(later) == counts(&earlier))
        })
    }

    /// The forks, the bytes read, the bytes written and the whole MiB on disk that a line adds.
    #[track_caller]
    pub fn cost(&self, agent: &Agent, line: &str) -> [u64; 4] {
        let before = self.view(agent);
        self.run(line);
        let after = self.view(agent);
        let [forks, read, written, disk] = ["/forks/processes", "/io/read_bytes", "/io/write_bytes", "/disk/bytes"]
            .map(|count| number(&after, count).saturating_sub(number(&before, count)));
        [forks, read, written, (disk + MIB / 2) / MIB]
    }

    /// Its counts are exact, and it has its task limit and its CPUs.
    #[track_caller]
    pub fn assert_guarded(&self, agent: &Agent, tasks: u64) -> Value {
        let [forks, _, written, disk] = self.cost(agent, "/bin/true; /bin/true; /bin/head -c 8388608 /dev/zero > data");
        assert_eq!((forks, written, disk), (3, 8 * MIB, 8));
        let job = agent.wait_for_job(&self.id, |job| job["placed"] == true && job["gaps"][0].is_null());
        assert_eq!(number(&job, "/forks/limit"), tasks);
        assert_eq!(self.cpus(), job["own_cpus"]);
        agent.wait_for_job(&self.id, |job| {
            let has_run_head =
                job["programs"].as_array().into_iter().flatten().any(|program| program["name"] == "head");
            has_run_head && job["network"]["sent_bytes"].is_u64() && job["idle"]["sampled_seconds"].as_f64() > Some(0.0)
        });
        job
    }

    #[track_caller]
    pub fn cpus(&self) -> String {
        self.output("grep Cpus_allowed_list /proc/self/status").rsplit('\t').next().unwrap().into()
    }

    #[track_caller]
    pub fn assert_held_as_a_bomb(&self) {
        self.start("f() { f & f & wait; }; f");
        self.assert_held_for("fork_bomb: ");
    }

    #[track_caller]
    pub fn assert_held_for(&self, reason: &str) {
        let given = self.pool.wait_until_held(&self.id);
        assert!(given.contains(reason), "{given}");
        assert_eq!(self.pool.job(&self.id, "HoldReasonCode HoldReasonSubCode"), "21 701");
    }

    /// Gives it as the journal has it, where it must have ended once.
    #[track_caller]
    pub fn finish(&self, agent: &Agent) -> Value {
        let logged_before = agent.log().len();
        self.start("exit 0");
        self.pool.wait_until_completed(&self.id);
        let ended = agent.wait_for_end(&self.id);
        assert_eq!((ends(&self.id), &ended["verdict"]), (1, &Value::Null));
        let was_late = figures_were_late(agent, logged_before);
        let in_the_ad = self.pool.report(&self.id)["from_ad"]["final"] == true;
        assert!(in_the_ad == ended["final"] || (was_late && !in_the_ad), "{ended}");
        ended
    }
}

/// An overloaded guest can miss the time for which a starter waits. `logged_before` is the log's length before the job ended.
pub fn figures_were_late(agent: &Agent, logged_before: usize) -> bool {
    agent.log()[logged_before..].contains("no final figures: the job's last readings took too long")
}

/// The lines of `doctor` that say NO, each with its advice.
pub fn complaints() -> String {
    let text = String::from_utf8(attempt("slotguard doctor --config /tmp/slotguard.toml").stdout).unwrap();
    assert!(text.contains("ok  agent "), "{text}");
    text.lines().filter(|line| !line.starts_with("ok ")).collect::<Vec<_>>().join("\n")
}

/// A root file system with BusyBox, a `bash` for the jobs' first lines, and a file of 4 MiB.
pub fn image_folder() -> &'static str {
    sh("[ ! -e /srv/image ] || exit 0; mkdir -p /srv/image; cd /srv/image
        mkdir -p bin dev etc home opt proc root sys tmp var/tmp var/lib/condor/execute; chmod 1777 opt tmp var/tmp
        cp /bin/busybox bin; for name in $(bin/busybox --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done
        printf '#!/bin/sh\\nexec /bin/sh \"$@\"\\n' > bin/bash; chmod 755 bin/bash
        touch etc/{passwd,group}; head -c 4M /dev/urandom > library");
    "/srv/image"
}
