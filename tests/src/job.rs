//! A job with no scheduler: a script in a cgroup that one of the agent's patterns names.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use crate::shell::{attempt, sh};

/// Killed when dropped.
pub struct Job {
    pub id: String,
    child: Child,
    output: BufReader<ChildStdout>,
}

/// The config for jobs whose ids start with `prefix`. It must follow the top-level keys.
pub fn pattern(prefix: &str, keys: &str) -> String {
    format!("\n[[patterns]]\npath = 'jobs/{prefix}*'\n{keys}\n")
}

/// With no HTCondor, for jobs of ada whose ids start with `job`.
pub fn config(keys: &str) -> String {
    format!("htcondor.enabled = false\n{keys}\n{}", pattern("job", "name = 'slot'\nowner = 'ada'"))
}

impl Job {
    pub fn start(id: &str, script: &str) -> Self {
        sh(&format!(
            "cd /sys/fs/cgroup; mkdir -p jobs; for d in . jobs; do echo +cpu +memory +io > $d/cgroup.subtree_control; done; \
             mkdir jobs/{id}"
        ));
        let script = format!("echo $$ > /sys/fs/cgroup/jobs/{id}/cgroup.procs; echo; {script}");
        let mut child =
            Command::new("bash").args(["-ec", &script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        output.read_line(&mut String::new()).unwrap();
        Self { id: id.into(), output, child }
    }

    /// A job that runs each line given to [`Self::ask`].
    pub fn shell(id: &str) -> Self {
        Self::start(id, r#"while read -r line; do eval "$line" > /tmp/$$; echo "$(< /tmp/$$)"; done"#)
    }

    /// Sends a line and reads one back.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.answer()
    }

    pub fn tell(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    pub fn answer(&mut self) -> String {
        let mut answer = String::new();
        assert!(self.output.read_line(&mut answer).unwrap() > 0, "job {} has ended", self.id);
        answer.trim_end().into()
    }

    pub fn is_gone(&self) -> bool {
        self.read("cgroup.events").contains("populated 0")
    }

    pub fn read(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/sys/fs/cgroup/jobs/{}/{file}", self.id)).unwrap_or_default().trim_end().into()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let directory = format!("/sys/fs/cgroup/jobs/{}", self.id);
        attempt(&format!("echo 1 > {directory}/cgroup.kill"));
        self.child.wait().unwrap();
        attempt(&format!("for _ in {{1..50}}; do find {directory} -depth -type d -delete && break; sleep 0.2; done"));
    }
}
