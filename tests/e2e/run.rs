//! `slotguard run` as a command.

use slotguard_tests::{
    agent::{Agent, run, run_command},
    shell::{attempt, sh, wait_for},
};

#[test]
fn exits_as_its_command_did() {
    let exited = run("", "echo out; id -un; sleep 300 & exit 3");
    assert_eq!((exited.code, &*exited.stdout, &*exited.stderr), (3, "out\nada\n", ""));
    assert_eq!(sh("pgrep -cu ada || true"), "0");
    assert_eq!(run("", "kill -TERM $$").code, 143);
    for (arguments, code) in
        [("--user nobody-at-all true", 125), ("--cpus 0 true", 125), ("/etc/passwd", 126), ("no-such-command", 127)]
    {
        assert_eq!(run_command(arguments).code, code, "{arguments}");
    }
}

#[test]
fn walls_stand_before_the_first_instruction() {
    let script = "taskset -pc 0-3 $$ > /dev/null; grep Cpus_allowed_list /proc/$$/status | cut -f2; \
                  cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat pids.max memory.max";
    let seen = run("--cpus 2 --memory 256m", script).stdout;
    assert!(["0-1\n4608\n268435456\n", "2-3\n4608\n268435456\n"].contains(&&*seen), "{seen}");
}

#[test]
fn a_running_agent_lists_runs_and_they_share_no_cpu() {
    let agent = Agent::start("htcondor.enabled = false");
    let mut runs = [(); 2].map(|()| {
        std::process::Command::new("slotguard").args(["run", "--cpus", "2", "sleep", "300"]).spawn().unwrap()
    });
    let jobs = wait_for("both runs", || Some(agent.jobs()).filter(|jobs| jobs.len() == 2));
    let mut cpus: Vec<_> = jobs.iter().map(|job| job["numa"]["cpus"].as_str().unwrap()).collect();
    cpus.sort();
    let ambiguous = attempt("slotguard status local");
    for run in &mut runs {
        sh(&format!("kill {}", run.id()));
        assert_eq!(run.wait().unwrap().code(), Some(143));
    }
    assert_eq!(cpus, ["0-1", "2-3"]);
    assert!(String::from_utf8_lossy(&ambiguous.stderr).contains("matches 2 jobs"));
}

#[test]
fn root_writes_through_nothing_that_a_job_has_planted() {
    sh("echo kept > /etc/victim; rm -rf /tmp/planted; install -d -o ada /tmp/planted; cd /tmp/planted; \
        setpriv --reuid ada sh -c 'ln -s /etc/victim r.json; ln -s /etc/victim t; ln -s /etc out; ln -s /etc/victim slotguard.1'");
    let run =
        |flags: &str, command| attempt(&format!("cd /tmp/planted; slotguard run --user ada {flags} -- {command}"));
    let planting = run("--report r.json --trace t", "sh -c 'ln -sf /etc/victim r.json; ln -sf /etc/victim t'");
    assert!(planting.status.success() && sh("cd /tmp/planted; cat r.json").contains("\"owner\": \"ada\""));
    for flags in ["--report out/victim", "--trace out/victim", "--scratch out/adas"] {
        let refusal = run(flags, "true");
        assert!(String::from_utf8_lossy(&refusal.stderr).contains("a link that a job could have planted"), "{flags}");
    }
    assert_eq!(sh("slotguard generate /tmp/planted; cat /etc/victim; ls -d /etc/adas || true"), "kept");
}

#[test]
fn without_privileges_one_line_says_what_is_needed() {
    for (command, code) in [("agent", 1), ("doctor", 1), ("run true", 125)] {
        let output = attempt(&format!("setpriv --reuid ada slotguard {command}"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), message.lines().count()), (Some(code), 1), "{message}");
        assert!(message.contains("must run as root"));
    }
}
