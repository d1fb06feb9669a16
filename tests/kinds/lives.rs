//! Logins, checkpoints, transfers, and a startd that dies.

use std::{
    fs,
    io::Write,
    process::{Child, Command, Stdio},
};

use slotguard_tests::{
    agent::Agent,
    journal::ends,
    pool::Pool,
    shell::{sh, succeeds, wait_for, wait_until, write_script},
};

use crate::{
    ENFORCE, MIB,
    shell_job::{ShellJob, complaints, figures_were_late, number},
};

/// A command of ada's that gives a shell.
struct Login(Child);

impl Login {
    fn start(command: &str) -> Self {
        sh("mkdir -p /run/sshd");
        let mut login = Command::new("setpriv");
        login
            .args(["--reuid=ada", "--regid=ada", "--init-groups", "--reset-env"])
            .args(command.split(' '))
            .current_dir("/home/ada");
        let mut login = Self(login.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
        login.run(":");
        login
    }

    fn start_line(&mut self, line: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    fn run(&mut self, line: &str) -> String {
        sh("rm -f /home/ada/typed");
        self.start_line(&format!("{{ {line}; }} > /home/ada/answer; : > /home/ada/typed"));
        wait_until(&format!("`{line}` in a login"), || fs::exists("/home/ada/typed").unwrap());
        sh("cat /home/ada/answer")
    }
}

impl Drop for Login {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_login_is_a_part_of_its_job() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(""));
    let job = ShellJob::submit(&pool, "host", "request_cpus = 2\nrequest_disk = 100M");
    let before = job.assert_guarded(&agent, 210);
    let mut login = Login::start(&format!("condor_ssh_to_job {} bash", job.id));
    let cost = |login: &mut Login, line| {
        let before = job.view(&agent);
        login.run(line);
        let after = job.view(&agent);
        ["/forks/processes", "/io/write_bytes"].map(|count| number(&after, count) - number(&before, count))
    };
    assert_eq!(cost(&mut login, "/bin/true; head -c 1M /dev/zero > typed"), [2, MIB]);
    assert!(
        login
            .run("grep Cpus_allowed_list /proc/self/status")
            .ends_with(&format!("\t{}", before["own_cpus"].as_str().unwrap()))
    );
    assert_eq!(agent.jobs().len(), 1);
    login.start_line("exit");
    agent.wait_for_job(&job.id, |job| job["forks"]["live"] == 1);
    assert!(number(&job.view(&agent), "/io/write_bytes") >= 9 * MIB);

    Login::start(&format!("condor_ssh_to_job {} bash", job.id)).start_line("f() { f & f & wait; }; f");
    job.assert_held_for("fork_bomb: ");
    agent.wait_for_end(&job.id);
    assert_eq!(ends(&job.id), 1);
}

#[test]
fn an_interactive_job_is_one_job_and_may_sit_idle() {
    let agent = Agent::start(&format!("{ENFORCE}rules.hung = {{ after = '4s', action = 'hold' }}"));
    let _pool = Pool::start("");
    sh("printf 'request_memory = 256\\nshould_transfer_files = yes\\nqueue\\n' > /home/ada/interactive.sub");
    let mut login = Login::start("condor_submit -interactive interactive.sub");
    login.run("head -c 3M /dev/zero > data; sleep 12");
    let id = sh("condor_q -allusers -constraint InteractiveJob -af:j JobStatus").split(' ').next().unwrap().to_owned();
    let job = agent.wait_for_job(&id, |job| job["placed"] == true && job["disk"]["bytes"].as_u64() > Some(3 * MIB));
    assert!(job["verdict"].is_null() && number(&job, "/io/write_bytes") >= 3 * MIB && agent.jobs().len() == 1, "{job}");
    login.start_line("exit");
    assert!(agent.wait_for_end(&id)["verdict"].is_null());
    assert_eq!(ends(&id), 1);
}

#[test]
fn a_job_that_checkpoints_has_running_totals_and_one_end() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(""));
    let commands = "checkpoint_exit_code = 85\ntransfer_checkpoint_files = data\nrequest_disk = 100M";
    let job = ShellJob::submit(&pool, "saver", commands);
    for round in 1..=3 {
        let view = job.assert_guarded(&agent, 200);
        assert_eq!((number(&view, "/io/write_bytes") / MIB, ends(&job.id)), (8 * round, 0));
        job.start("rm saver.in; : > data; exit 85");
        wait_until("the checkpoint", || succeeds(&format!("test ! -s {}/data", job.directory())));
    }
    job.start("exit 0");
    wait_until("its end", || pool.job(&job.id, "JobStatus") == "4");
    let ended = agent.wait_for_end(&job.id);
    assert_eq!((number(&ended, "/io/write_bytes") / MIB, ends(&job.id)), (24, 1));
}

#[test]
fn no_file_that_a_checkpoint_could_take_along_vanishes_by_slotguards_doing() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(""));
    agent.wait_until_healthy();
    // Its disk usage keeps changing, which calls for pushes. The pause lets the updates for the job's start pass.
    let script = "[ -e state ] || sleep 15; echo >> state; round=$(wc -l < state)
        head -c $((round / 3 % 2 * 16))M /dev/zero > data
        stat -c '%U %Y' .update.ad ../htcondor/.update.ad >> /home/ada/update-ads; sleep 1.5
        [ $round = 16 ] || exit 85";
    let takes_its_own_files = succeeds("condor_version | grep -F 'CondorVersion: 23.9.'");
    for (list, is_quiet) in [("", takes_its_own_files), ("transfer_checkpoint_files = state", false)] {
        sh("rm -f /home/ada/update-ads");
        let logged_before = agent.log().len();
        let id = pool.submit("saver", &format!("checkpoint_exit_code = 85\nrequest_disk = 100M\n{list}"), script);
        pool.wait_until_completed(&id);
        let versions = sh("sort -u /home/ada/update-ads");
        assert!(!versions.contains("root"), "the agent replaced the file at a checkpoint: {versions}");
        // One update can be the startd's own.
        assert_eq!(versions.lines().count() <= 2, is_quiet, "{list}: {versions}");
        assert!(pool.job(&id, "SlotguardFinalUsage") != "undefined" || figures_were_late(&agent, logged_before));
    }
}

#[test]
fn a_long_transfer_is_no_gap_no_hang_and_no_end() {
    let plugin = r#"[ "$1" != -classad ] || exec printf 'PluginVersion = "1"\nPluginType = "FileTransfer"\nMultipleFileSupport = true\nSupportedMethods = "slow"\n'
        way=in; [[ $* != *-upload* ]] || way=out; touch /home/ada/$way-waits
        until [ -e /home/ada/$way-may-end ]; do sleep 1; done
        printf '[TransferSuccess = true; TransferUrl = "slow://file"; TransferFileName = "file"; TransferProtocol = "slow"; TransferTotalBytes = 0]\n' > "$4""#;
    write_script("/usr/local/bin/slow-plugin", plugin);
    sh("rm -f /home/ada/{in,out}-*");
    let agent = Agent::start(&format!("{ENFORCE}rules.hung = {{ after = '4s', action = 'hold' }}"));
    let pool = Pool::start("FILETRANSFER_PLUGINS = /usr/local/bin/slow-plugin");
    let commands = "transfer_input_files = slow://file\ntransfer_output_files = result\ntransfer_output_remaps = \"result = slow://file\"";
    let id = pool.submit("mover", commands, "head -c 1M /dev/zero > result");
    wait_until("its input", || succeeds("test -e /home/ada/in-waits"));
    let starting = agent.wait_for_job(&id, |_| true);
    assert_eq!((&starting["state"], &*complaints()), (&"starting".into(), ""), "{starting}");

    sh("touch /home/ada/in-may-end");
    wait_until("its output", || succeeds("test -e /home/ada/out-waits"));
    // Three times as long as a hang would take.
    sh("sleep 12");
    let job = agent.wait_for_job(&id, |job| job["state"] == "running");
    assert!(job["verdict"].is_null() && job["gaps"][0].is_null() && ends(&id) == 0, "{job}");
    sh("touch /home/ada/out-may-end");
    pool.wait_until_completed(&id);
    assert_eq!(number(&agent.wait_for_end(&id), "/io/write_bytes") / MIB, 1);
}

#[test]
fn after_the_startd_dies_its_job_ends_once_and_the_next_is_guarded() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start("MASTER_BACKOFF_CONSTANT = 1"));
    let lost = ShellJob::submit(&pool, "lost", "requirements = NumJobStarts =?= 0");
    lost.view(&agent);
    let startd = || Some(sh("pgrep -o -x condor_startd || true")).filter(|pid| !pid.is_empty());
    let old = startd().unwrap();
    sh(&format!("kill -KILL {old}"));
    wait_for("a new startd", || startd().filter(|pid| *pid != old));
    assert!(agent.wait_for_end(&lost.id)["verdict"].is_null());

    let next = ShellJob::submit(&pool, "next", "request_disk = 100M");
    next.assert_guarded(&agent, 200);
    next.assert_held_as_a_bomb();
    assert_eq!(ends(&lost.id), 1);
    // Its shadow would wait for the lease to run out.
    sh(&format!("condor_rm {0}; condor_rm -forcex {0} || true", lost.id));
}
