//! What the probes add to a job, beside bpftrace. These cases do no harm, and run on any machine.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, ChildStdout, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

const PEER: &str = "fexit:vfs_write { @w[cgroup, args.file->f_inode->i_sb->s_dev] = sum(retval); } \
                    fexit:vfs_read { @r[cgroup, args.file->f_inode->i_sb->s_dev] = sum(retval); } interval:s:1 { if (!@up) { @up = 1; printf(\"up\\n\"); } }";
const EVALUATE: &str = r#"echo up; while read -r line; do eval "$line"; done"#;
const SOURCE: &str =
    "for n in $(seq 300); do echo \"int f$n(int x) { int s = 0; while (x--) s += x * $n % 7; return s; }\"; done > a.c";

/// A process that answers lines with lines. Stopped when dropped.
struct Talker(Child, BufReader<ChildStdout>);

impl Talker {
    fn start(directory: &Path, command: &[&str]) -> Self {
        let child = Command::new(command[0])
            .args(&command[1..])
            .current_dir(directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {}: {error}", command[0]));
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut talker = Self(child, output);
        while talker.line() != "up" {}
        talker
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(
            self.1.read_line(&mut line).unwrap() > 0,
            "a helper has exited; does this kernel allow fexit programs?"
        );
        line.trim().into()
    }

    fn number(&mut self, command: &str) -> f64 {
        writeln!(self.0.stdin.as_ref().unwrap(), "{command}").unwrap();
        self.line().parse().unwrap()
    }
}

impl Drop for Talker {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        self.0.wait().unwrap();
    }
}

/// Bare, in a job, outside any job, and under bpftrace. `measure` also gets the process that does the watching.
fn under_each<T>(set_up: &str, measure: impl Fn(&mut Talker, Option<u32>) -> T) -> [T; 4] {
    let directory = tempfile::tempdir_in("/var/tmp").unwrap();
    let mut shell = Talker::start(directory.path(), &["bash", "-ec", EVALUATE]);
    shell.number(&format!("{set_up}; echo 0"));
    // The first round fills the caches.
    let [_, bare] = [(); 2].map(|()| measure(&mut shell, None));
    let mut job =
        Talker::start(directory.path(), &["slotguard", "run", "--scratch", ".", "--", "bash", "-ec", EVALUATE]);
    job.number("sleep 5; echo 0");
    let engine = job.0.id();
    let (inside, outside) = (measure(&mut job, Some(engine)), measure(&mut shell, None));
    drop(job);
    let peer = Talker::start(directory.path(), &["sh", "-c", "exec bpftrace -B line -e \"$0\"", PEER]);
    [bare, inside, outside, measure(&mut shell, Some(peer.0.id()))]
}

pub fn calls() {
    let calls = ["write", "read", "pipe", "fork"];
    let [bare, inside, outside, peer] = under_each("sync; sleep 40", |shell, _| {
        calls.map(|call| shell.number(&format!("setarch -R workload cost {call}")))
    });
    println!("\n{:8}{:>10}{:>12}{:>14}{:>12}", "call", "bare", "in a job", "outside one", "bpftrace");
    for (index, call) in calls.iter().enumerate() {
        let [inside, outside, peer] = [inside, outside, peer].map(|costs| costs[index] - bare[index]);
        println!("{call:8}{:10}{inside:+12}{outside:+14}{peer:+12}", bare[index]);
    }
}

pub fn jobs() {
    let jobs = [
        ("compile", "gcc -O2 -c a.c"),
        ("unpack", "for n in 1 2 3; do tar xzf tree.tgz; rm -r include; done"),
        ("copy", "for n in 1 2 3 4; do dd if=data of=copy bs=1M status=none; rm copy; done"),
        ("compute", "awk \"BEGIN { for (i = 0; i < 1e7; i++) s += i * i }\""),
    ];
    let set_up = format!("{SOURCE}; tar czf tree.tgz -C /usr include; head -c 128M /dev/zero > data; sync");
    let [bare, inside, _, peer] = under_each(&set_up, |shell, watcher| {
        let watching = || watcher.map_or(0.0, |pid| super::cpu_time(pid).as_nanos() as f64);
        jobs.map(|(_, script)| {
            let (before, own) = (watching(), shell.number(&format!("workload timed '{script}'")));
            [own, watching() - before]
        })
    });
    println!("\n{:8}{:>16}{:>12}{:>14}{:>12}", "job", "bare, millions", "slotguard", "of it agent", "bpftrace");
    for (index, (job, _)) in jobs.iter().enumerate() {
        let [bare, _] = bare[index];
        let agent = 100.0 * inside[index][1] / bare;
        let [inside, peer] = [inside, peer].map(|costs| 100.0 * (costs[index].iter().sum::<f64>() / bare - 1.0));
        println!("{job:8}{:16.0}{inside:+11.2}%{agent:13.2}%{peer:+11.2}%", bare / 1e6);
    }
}
