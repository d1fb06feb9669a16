//! A job's network bytes, against the counts of its interface.

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    job::{Job, config, pattern},
    server::Server,
    shell::{attempt, sh, wait_until},
};

const FAR: &str = "ip netns exec far";
const NEAR: &str = "ip netns exec near";

/// Two interfaces with a wire between them, each in a namespace of its own unless the near one is the node's.
struct Wire {
    interface: &'static str,
    launcher: &'static str,
    _server: Server,
}

impl Wire {
    /// Neither end sends anything of its own.
    fn between(make: &str, [near, far]: [&'static str; 2], launcher: &'static str) -> Self {
        sh(&format!("ip netns add far; ip netns add near; {make}; ip link set {far} netns far"));
        if !launcher.is_empty() {
            sh(&format!("ip link set {near} netns near"));
        }
        for (launcher, name, own, other) in [(launcher, near, 1, 2), (FAR, far, 2, 1)] {
            sh(&format!(
                "{launcher} bash -ec 'ip link set {name} address 02:00:00:00:00:0{own} addrgenmode none up
                ip address add 10.9.0.{own}/24 dev {name}; ip address add fd09::{own}/64 dev {name} nodad
                for peer in 10.9.0.{other} fd09::{other}; do ip neighbour add $peer lladdr 02:00:00:00:00:0{other} dev {name}; done'"
            ));
        }
        wait_until("the link", || sh(&format!("{launcher} cat /sys/class/net/{near}/operstate")) == "up");
        Self { interface: near, launcher, _server: Server::start(FAR, "echo", 7) }
    }

    fn counts(&self) -> [f64; 2] {
        let read = |way| sh(&format!("{} cat /sys/class/net/{}/statistics/{way}_bytes", self.launcher, self.interface));
        ["rx", "tx"].map(|way| read(way).parse().unwrap())
    }

    fn counts_as_the_interface_does(&self, exchanges: &[&str]) {
        let (agent, mut job) = (Agent::start(&config("")), Job::shell("job-talks"));
        let of_job = |view: &Value| {
            ["received_bytes", "sent_bytes"].map(|way| view["network"][way].as_f64().unwrap_or(f64::NAN))
        };
        let mut view = agent.wait_for_job(&job.id, |view| of_job(view) == [0.0; 2]);
        for exchange in exchanges {
            let (before, job_before) = (self.counts(), of_job(&view));
            assert_eq!(job.ask(&format!("{} workload exchange {exchange} && echo whole", self.launcher)), "whole");
            let (after, asked_at) =
                (self.counts(), agent.wait_for_job(&job.id, |_| true)["run_seconds"].as_f64().unwrap());
            view = agent.wait_for_job(&job.id, |view| view["run_seconds"].as_f64() > Some(asked_at + 0.5));
            let ratios = [0, 1].map(|way| (of_job(&view)[way] - job_before[way]) / (after[way] - before[way]));
            println!("{} {exchange}: {ratios:.4?}", self.interface);
            assert!(ratios.iter().all(|ratio| (0.98..=1.02).contains(ratio)), "{exchange}: {ratios:?}");
        }
        let peers = view["network"]["peers"].as_array().unwrap();
        let mut names: Vec<_> = peers.iter().map(|peer| format!("{} {}", peer["address"], peer["port"])).collect();
        names.sort();
        assert_eq!(names, [r#""10.9.0.2" 7"#, r#""fd09::2" 7"#]);
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        attempt(&format!(
            "set +e; ip link delete {}; ip netns delete far; ip netns delete near; rmmod e1000",
            self.interface
        ));
    }
}

const VETH: &str = "ip link add near0 type veth peer name far0";
const EXCHANGES: [&str; 6] = [
    "10.9.0.2:7 40 65536",
    "[fd09::2]:7 300 1",
    "10.9.0.2:7 300 20 --udp",
    "[fd09::2]:7 100 1400 --udp",
    "[fd09::2]:7 40 65536",
    "10.9.0.2:7 30 9000 --udp",
];

#[test]
fn bytes_are_within_two_percent_of_a_containers_interface() {
    Wire::between(VETH, ["near0", "far0"], NEAR).counts_as_the_interface_does(&EXCHANGES[..4]);
}

#[test]
fn segments_and_fragments_count_as_on_the_nodes_own_interface_and_on_a_network_card() {
    let exchanges = [&EXCHANGES[..], &["[fd09::2]:7 30 9000 --udp"]].concat();
    Wire::between(VETH, ["near0", "far0"], "").counts_as_the_interface_does(&exchanges);
    Wire::between("modprobe e1000", ["eth0", "eth1"], "").counts_as_the_interface_does(&exchanges);
}

#[test]
fn only_a_jobs_own_cgroup_has_the_probe_and_its_counts_outlast_the_agent() {
    let attached =
        || sh("bpftool cgroup tree /sys/fs/cgroup | awk '/^\\// { cgroup = $1 } /packet_/ { print cgroup }' | uniq");
    let (agent, _server) = (Agent::start(&config("")), Server::start("", "echo", 7));
    let mut job = Job::shell("job-talks");
    let sent =
        |agent: &Agent, bytes: u64| agent.wait_for_job("job-talks", |view| view["network"]["sent_bytes"] == bytes);
    sent(&agent, 0);
    assert_eq!(attached(), "/sys/fs/cgroup/jobs/job-talks");
    // Each datagram has 28 bytes of headers.
    job.ask("workload exchange 127.0.0.1:7 10 72 --udp");
    sh("workload exchange 127.0.0.1:7 50 72 --udp");
    sent(&agent, 1000);
    agent.end_by(Signal::KILL);
    job.ask("mkdir /sys/fs/cgroup/jobs/job-talks/inner; echo $$ > /sys/fs/cgroup/jobs/job-talks/inner/cgroup.procs");
    job.ask("workload exchange 127.0.0.1:7 10 72 --udp");
    let agent = Agent::start(&config(""));
    sent(&agent, 2000);
    agent.end_by(Signal::TERM);

    // Other sizes of the maps make another build of the probes.
    let agent = Agent::start(&config("probes.max_jobs = 99"));
    job.ask("workload exchange 127.0.0.1:7 10 72 --udp");
    let view = sent(&agent, 3000);
    assert_eq!(view["programs"].as_array().unwrap().iter().find(|it| it["name"] == "workload").unwrap()["runs"], 3);
    drop(agent);
    wait_until("the probe to be detached", || attached().is_empty());
}

#[test]
fn jobs_at_two_depths_each_count_their_own_packets() {
    let (agent, _server) = (Agent::start(&config(&pattern("deep/job", ""))), Server::start("", "echo", 7));
    let sent = |job: &str, bytes: u64| agent.wait_for_job(job, |view| view["network"]["sent_bytes"] == bytes);
    let mut shallow = Job::shell("job-shallow");
    sh("mkdir /sys/fs/cgroup/jobs/deep");
    let mut deep = Job::shell("deep/job-deep");
    sent("job-shallow", 0);
    sent("job-deep", 0);
    shallow.ask("workload exchange 127.0.0.1:7 10 72 --udp");
    deep.ask("workload exchange 127.0.0.1:7 20 72 --udp");
    sent("job-shallow", 1000);
    sent("job-deep", 2000);
    drop(deep);
    sh("rmdir /sys/fs/cgroup/jobs/deep");
}

#[test]
fn a_job_that_only_talks_is_not_hung() {
    let (agent, _server) = (Agent::start(&config("rules.hung.after = '8s'")), Server::keeping_jobs_waiting());
    let service = "import socket, time\ns = socket.socket(socket.AF_UNIX); s.bind('\\0service'); s.listen(); print(flush=True)\n\
        c = s.accept()[0]\nwhile True: time.sleep(1); c.send(b'.')";
    let client = "import socket\ns = socket.socket(socket.AF_UNIX); s.connect('\\0service')\nwhile s.recv(1): pass";
    let mut service = Job::start("outside", &format!("python3 -c \"{service}\""));
    service.answer();
    let talkers = [
        Job::start("job-remote", "workload mix 999 network=1000"),
        Job::start("job-local", &format!("python3 -c \"{client}\"")),
    ];
    talkers.iter().for_each(|job| drop(agent.wait_for_job(&job.id, |view| view["idle"]["now"].is_string())));
    let silent = Job::start("job-silent", "workload mix 999 network=999000");
    agent.wait_for_job(&silent.id, |view| view["verdict"]["rule"] == "hung");
    assert_eq!(sh("slotguard history | grep -cw verdict"), "1", "{}", sh("slotguard history"));
}
