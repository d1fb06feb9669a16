//! What a fork bomb at the default cap does to the job beside it and to the node's memory, in emulated time.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{attempt, sh, wait_for, wait_until},
};

const BOMBS: [(&str, &str); 2] = [("C", "exec workload bomb loop"), ("shell", "f(){ f & f & wait; }; f")];
const PROGRESS: &str = "/home/bob/progress";
/// A bomb that nothing has ended by then is killed.
const LONGEST: Duration = Duration::from_secs(70);

pub fn harm_to_a_neighbour() {
    println!(
        "\nbomb, guard: the neighbour's speed, MiB of the node's memory, tasks, seconds until it was gone, outcome"
    );
    each_bomb("stock HTCondor", &Pool::without_slotguard());
    let _agent = Agent::start("mode = 'enforce'");
    each_bomb("slotguard", &Pool::start(""));
}

fn each_bomb(guard: &str, pool: &Pool) {
    // It forks too, since that is what a bomb makes slow for everyone. It is another user's, or the bomb would
    // use up the processes that their owner may have.
    let work = format!("while :; do for _ in {{1..2000}}; do :; done; (echo >> {PROGRESS}); done");
    sh(&format!("rm -f {PROGRESS}"));
    let neighbour = pool.submit_as("bob", "neighbour", "", &work);
    wait_until("the neighbour", || rounds() > 0.0);
    for (name, bomb) in BOMBS {
        sh("rm -f /home/ada/{go,cgroup}");
        let script = format!(
            "cut -d: -f3 /proc/self/cgroup > /home/ada/cgroup; until [ -e /home/ada/go ]; do sleep 1; done; {bomb}"
        );
        let id = pool.submit("bomb", "request_memory = 2048\nrequirements = NumJobStarts =?= 0", &script);
        let cgroup =
            wait_for("the bomb", || fs::read_to_string("/home/ada/cgroup").ok().filter(|path| !path.is_empty()));
        let cgroup = format!("/sys/fs/cgroup{}", cgroup.trim());
        let tasks = || fs::read_to_string(format!("{cgroup}/pids.current")).ok()?.trim().parse::<u64>().ok();
        sleep(Duration::from_secs(10));
        let alone = speed_during(|| sleep(Duration::from_secs(15)));

        let (start, before) = (Instant::now(), available_mebibytes());
        let (mut least, mut most_tasks) = (before, 0);
        let beside = speed_during(|| {
            fs::write("/home/ada/go", "").unwrap();
            while let Some(tasks) = tasks().filter(|&tasks| tasks > 0 && start.elapsed() < LONGEST) {
                (least, most_tasks) = (least.min(available_mebibytes()), most_tasks.max(tasks));
                sleep(Duration::from_millis(250));
            }
        });
        let (seconds, was_running) = (start.elapsed().as_secs(), tasks() > Some(0));
        attempt(&format!("echo 1 > '{cgroup}/cgroup.kill'"));
        wait_until("its end", || tasks().is_none_or(|tasks| tasks == 0) && pool.job(&id, "JobStatus") != "2");
        assert_eq!(pool.job(&neighbour, "JobStatus NumJobStarts"), "2 1", "the neighbour did not outlive the bomb");
        let outcome = if was_running { "still running".into() } else { pool.job(&id, "JobStatus HoldReason") };
        println!(
            "{name}, {guard}: {:.0}%, {}, {most_tasks}, {seconds}, {outcome:.110}",
            100.0 * beside / alone,
            before - least
        );
    }
}

fn rounds() -> f64 {
    fs::metadata(PROGRESS).map_or(0.0, |file| file.len() as f64)
}

fn speed_during(wait: impl FnOnce()) -> f64 {
    let (start, before) = (Instant::now(), rounds());
    wait();
    (rounds() - before) / start.elapsed().as_secs_f64()
}

fn available_mebibytes() -> u64 {
    let text = fs::read_to_string("/proc/meminfo").unwrap();
    text.split_once("MemAvailable:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap() >> 10
}
