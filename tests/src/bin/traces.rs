//! `make traces`: records what the rules see of honest and runaway workloads, for the unit tests to replay.

use std::{fs, process::Command, thread::sleep, time::Duration};

use slotguard_tests::shell::{attempt, sh, wait_until};

const SECONDS: u64 = 26;

/// An ambiguous workload may be honest or not, and its readings cannot tell.
///
/// The file's name, flags for `slotguard run`, and a script.
const WORKLOADS: [[&str; 3]; 40] = [
    ["honest/computation", "", "workload spin 20 999"],
    ["honest/long-sleep", "", "sleep 999"],
    ["honest/a-line-now-and-then", "", "while :; do echo step >> log; sleep 7; done"],
    ["honest/compile", "", "echo 'int main(){}' > a.c; while :; do gcc -O2 a.c; done"],
    ["honest/polling", "", "until [ -e done ]; do sleep 3; done"],
    ["honest/quiet-polling", "", "mkfifo never; until [ -e done ]; do read -t 3 <> never; done"],
    ["honest/network-only", "", "while :; do echo hello > /dev/udp/127.0.0.1/9; read -t 4 < <(:) || sleep 4; done"],
    ["honest/copy", "", "while :; do dd if=/dev/zero of=data bs=1M count=16 status=none; done"],
    ["honest/slow-reader", "", "while :; do head -c 1M /usr/bin/bash > /dev/null; sleep 1; done"],
    ["honest/suspended", "", "echo 1 > /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/cgroup.freeze"],
    ["honest/short-commands", "", "while :; do /bin/true; done"],
    ["honest/feature-probes", "", "while :; do grep -q no /dev/null; /bin/true; done"],
    ["honest/one-burst-at-the-cap", "--tasks 20", "workload refusals 30; sleep 999"],
    ["honest/three-threads", "", "workload threads 3"],
    ["honest/page-cache", "--memory 64M", "while :; do head -c 200M /dev/zero > data; done"],
    ["honest/polling-with-a-log", "", "until ls done; do date; sleep 0.5; done &> log"],
    ["honest/expected-failures", "", "for ((n = 0; ; n++)); do sh -c 'kill -SEGV $$' case-$n; done &> log"],
    ["honest/one-check-of-many-inputs", "", "for ((n = 0; ; n++)); do echo $n > $n; grep -q no < $n; done"],
    ["honest/a-worker-that-polls", "", "python3 -Suc \"$WAITS_FOR_ITS_WORKER\" > log"],
    ["honest/a-pool-with-little-work", "", "python3 -Suc \"$FEEDS_ITS_WORKERS\" > log"],
    ["ambiguous/crash_loop-failures", "", "while :; do ls /absent; done 2> log"],
    ["ambiguous/crash_loop-wrapped", "", "while :; do timeout 9 sh -c 'ls /absent; exit 1'; done 2> log"],
    ["ambiguous/stalled-heartbeat", "", "workload deadlock --heartbeat > log; :"],
    ["ambiguous/hung-timeout-on-a-fifo", "", "mkfifo pipe; timeout 600 cat pipe"],
    ["ambiguous/hung-fifo", "", "mkfifo pipe; cat pipe | wc -l"],
    ["ambiguous/hung-alarm", "", "python3 -Sc 'import _signal; _signal.alarm(600); _signal.pause()'"],
    ["ambiguous/hung-stopped", "", "kill -STOP $$"],
    ["ambiguous/hung-socket", "", "workload listen"],
    ["ambiguous/hung-frozen-file-system", "", "touch /mnt/frozen/file"],
    ["ambiguous/spinning-retries", "", "until ls /absent 2> /dev/null; do :; done"],
    ["ambiguous/spinning-system-calls", "", "workload retry"],
    ["ambiguous/cpu_overuse-threads", "", "workload threads 32"],
    ["runaway/hung-deadlock", "", "workload deadlock; :"],
    ["runaway/spinning-segfaults", "", "ulimit -c 0; while :; do sh -c 'kill -SEGV $$'; done 2> /dev/null"],
    ["runaway/crash_loop-segfaults", "", "ulimit -c 0; while :; do sh -c 'kill -SEGV $$'; done 2> log"],
    [
        "runaway/thrashing-mapped-file",
        "--memory 48M",
        "head -c 96M /dev/zero > data; sync; workload read-mapped data 999999999",
    ],
    ["runaway/hung-file-lock", "", "flock lock flock lock true"],
    ["runaway/hung-full-pipe", "", "python3 -Sc 'import os; os.write(os.pipe()[1], bytes(1 << 20))'"],
    ["runaway/task_limit-retries", "--tasks 20", "workload greed"],
    ["runaway/memory_limit-thrashing", "--memory 128M", "workload spin 100 999"],
];

const WAITS_FOR_ITS_WORKER: &str = "import threading, time
def poll():
    while True: print('waiting'); time.sleep(1)
worker = threading.Thread(target=poll); worker.start(); worker.join()";
const FEEDS_ITS_WORKERS: &str = "import queue, threading, time
tasks = queue.Queue()
def work():
    while True: print(tasks.get())
for _ in range(3): threading.Thread(target=work).start()
while True: tasks.put(1); time.sleep(2)";

fn main() {
    sh(
        "mkdir -p /share/out/{honest,ambiguous,runaway} /mnt/frozen; truncate -s 32M /tmp/disk; mkfs.ext4 -qF /tmp/disk; mount /tmp/disk /mnt/frozen",
    );
    fs::write("/tmp/rules.toml", include_str!("../../traces/rules.toml").replace("hold", "report")).unwrap();
    let wanted = std::env::args().nth(1).unwrap_or_default();
    let workloads: Vec<_> = WORKLOADS.into_iter().filter(|[name, ..]| name.contains(&wanted)).collect();
    for batch in workloads.chunks(3) {
        sh("fsfreeze -f /mnt/frozen");
        let runs: Vec<_> = batch.iter().map(start).collect();
        let lines = |name: &str| fs::read_to_string(format!("/tmp/{}", name.replace('/', "-"))).unwrap_or_default();
        wait_until("the runs", || batch.iter().all(|[name, ..]| !lines(name).is_empty()));
        sleep(Duration::from_secs(SECONDS));
        for [name, flags, script] in batch {
            let header = serde_json::json!({"flags": flags, "script": script});
            fs::write(format!("/share/out/{name}.jsonl"), format!("{header}\n{}", lines(name))).unwrap();
        }
        attempt("echo 1 > /sys/fs/cgroup/slotguard/cgroup.kill; fsfreeze -u /mnt/frozen");
        runs.into_iter().for_each(|mut run| _ = run.wait());
    }
}

fn start([name, flags, script]: &[&str; 3]) -> std::process::Child {
    let name = name.replace('/', "-");
    let run = format!(
        "cd $(mktemp -d); exec slotguard run --config /tmp/rules.toml --trace /tmp/{name} {flags} -- bash -c \"$0\""
    );
    let programs = [("WAITS_FOR_ITS_WORKER", WAITS_FOR_ITS_WORKER), ("FEEDS_ITS_WORKERS", FEEDS_ITS_WORKERS)];
    Command::new("bash").args(["-c", &run, script]).envs(programs).spawn().unwrap()
}
