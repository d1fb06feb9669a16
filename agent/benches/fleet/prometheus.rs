//! A real Prometheus, with the shipped config and rules, scrapes the real exporter of each imitated node on loopback.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::{Child, Command, Stdio},
    thread::{self, sleep},
    time::{Duration, Instant, UNIX_EPOCH},
};

use serde_json::{Value, json};
use slotguard::for_benchmarks::{Config, Exporter};

use crate::{
    NODES,
    node::{Disks, Node},
};

const OWNERS_ON_A_NODE: usize = 8;
/// The time for which each node has run before Prometheus starts.
const WARM_SECONDS: u64 = 3600;
/// For the rules' five minutes to fill.
const SETTLED_AFTER: Duration = Duration::from_secs(420);
const WINDOW: Duration = Duration::from_secs(600);

struct Agent(Node, Exporter);

impl Agent {
    fn warm(number: usize, owners: usize) -> Self {
        let mut agent = Self(Node::new(number, owners, Disks::Growing), Exporter::default());
        agent.1.configure(&Config::default());
        (0..WARM_SECONDS).step_by(55).for_each(|second| drop(agent.scrape(second)));
        agent
    }

    fn scrape(&mut self, second: u64) -> String {
        self.0.advance_to(second);
        self.1.text(&self.0.snapshot(), Duration::from_secs(second))
    }
}

/// Prometheus adds five series to each target's.
fn count_series() {
    println!(
        "Series of one node, on average of 50\n{:>8}{:>8}{:>10}{:>8}{:>8}",
        "owners", "node's", "owners'", "jobs'", "in all"
    );
    for owners in [1, 4, OWNERS_ON_A_NODE, 16, 48] {
        let text: String = (0..50).map(|number| Agent::warm(number, owners).scrape(WARM_SECONDS)).collect();
        let [all, of_owners, of_jobs] = ["slotguard_", "slotguard_owner_", "slotguard_job_"]
            .map(|start| text.lines().filter(|line| line.starts_with(start)).count() / 50);
        println!("{owners:8}{:8}{of_owners:10}{of_jobs:8}{:8}", all + 5 - of_owners - of_jobs, all + 5);
    }
}

/// Each node has a path of its own.
fn serve(listener: TcpListener, mut agents: Vec<Agent>) {
    let began = Instant::now();
    for mut stream in listener.incoming().flatten() {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(number) = head.first().and_then(|line| line.split([' ', '/']).nth(2)?.parse::<usize>().ok()) else {
            continue;
        };
        let text = agents[number].scrape(WARM_SECONDS + began.elapsed().as_secs());
        let _ = write!(stream, "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\n\r\n{text}");
    }
}

struct Prometheus {
    process: Child,
    address: String,
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Prometheus {
    fn get(&self, path: &str, pairs: &[(&str, &str)]) -> String {
        let request = ureq::get(format!("http://{}/{path}", self.address)).config().proxy(None).build();
        request.query_pairs(pairs.iter().copied()).call().unwrap().body_mut().with_config().read_to_string().unwrap()
    }

    /// The sum of the series that start so, among its own.
    fn own(&self, start: &str) -> f64 {
        let text = self.get("metrics", &[]);
        text.lines()
            .filter(|line| line.starts_with(start))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    fn value(&self, query: &str) -> f64 {
        let answer: Value = serde_json::from_str(&self.get("api/v1/query", &[("query", query)])).unwrap();
        answer["data"]["result"][0]["value"][1].as_str().unwrap().parse().unwrap()
    }

    /// The median of three runs of a panel's query.
    fn milliseconds_for(&self, target: &Value) -> f64 {
        let query = target["expr"].as_str().unwrap();
        let variables = [
            ("$node", "node7"),
            ("$owner", ".*"),
            ("$mount", ".*"),
            ("$job", "2.7"),
            ("$__rate_interval", "2m"),
            ("$__range", "10m"),
        ];
        let query = variables.iter().fold(query.to_owned(), |query, (name, value)| query.replace(name, value));
        let end = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let [start, end] = [end - WINDOW.as_secs(), end].map(|time| time.to_string());
        // As many points as Grafana asks for in six hours.
        let pairs = [("query", &*query), ("start", &start), ("end", &end), ("step", "0.8")];
        let mut times = [(); 3].map(|()| {
            let began = Instant::now();
            self.get(if target["instant"] == true { "api/v1/query" } else { "api/v1/query_range" }, &pairs);
            began.elapsed()
        });
        times.sort();
        1e3 * times[1].as_secs_f64()
    }
}

pub fn measure(program: &str) {
    count_series();
    let (folder, listener) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let target = |number| {
        let labels = json!({"instance": format!("node{number}"), "__metrics_path__": format!("/{number}")});
        json!({"targets": [listener.local_addr().unwrap().to_string()], "labels": labels})
    };
    let shipped = slotguard_dashboards::POOL_PROMETHEUS_CONFIG.replace("/usr/share/slotguard/", "");
    // Without the Alertmanager and `pool serve` that it would look for on this machine.
    let (head, rest) = shipped.split_once("alerting:").unwrap();
    let scraping = &rest[rest.find("scrape_configs:").unwrap()..rest.find("http_sd_configs:").unwrap()];
    for (name, text) in [
        ("prometheus.yml", format!("{head}{scraping}file_sd_configs: [{{files: [targets.json]}}]\n")),
        ("rules.yml", slotguard_dashboards::RULES.into()),
        ("targets.json", Value::from_iter((0..NODES).map(target)).to_string()),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let agents = (0..NODES).map(|number| Agent::warm(number, OWNERS_ON_A_NODE)).collect();
    thread::spawn(move || serve(listener, agents));
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut command = Command::new(program);
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--web.listen-address", &address]);
    let prometheus =
        Prometheus { process: command.current_dir(&folder).stderr(Stdio::null()).spawn().unwrap(), address };

    sleep(SETTLED_AFTER);
    let totals =
        || ["process_cpu_seconds_total", "prometheus_tsdb_head_series_created_total"].map(|name| prometheus.own(name));
    let before = totals();
    sleep(WINDOW);
    let (after, seconds) = (totals(), WINDOW.as_secs_f64());
    println!("\n{NODES} nodes of {OWNERS_ON_A_NODE} owners, of which {} answer", prometheus.value("sum(up)"));
    println!("CPUs: {:.3}", (after[0] - before[0]) / seconds);
    println!("resident: {:.0} MB", prometheus.own("process_resident_memory_bytes") / 1e6);
    println!("new series an hour: {:.0}", (after[1] - before[1]) * 3600.0 / seconds);
    println!("series in memory: {}", prometheus.own("prometheus_tsdb_head_series "));
    println!("active series: {}", prometheus.value("count({__name__=~'.+'})"));
    println!("of them from rules: {}", prometheus.value("count({__name__=~'.+:.+|ALERTS.*'})"));
    println!("all rules once: {:.2} s", prometheus.own("prometheus_rule_group_last_duration_seconds"));
    let [jobs, cpus] = ["jobs", "cpus"]
        .map(|name| prometheus.value(&format!("avg_over_time(sum(owner:slotguard_{name}:rate5m)[8m:1m])")));
    println!(
        "the dashboards show {jobs:.0} jobs and {cpus:.0} busy CPUs, of {} and {:.0}",
        NODES * 48,
        NODES as f64 * 48.0 * 0.9
    );
    for (name, dashboard) in slotguard_dashboards::dashboards() {
        let targets =
            dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
        let times = targets.map(|target| (prometheus.milliseconds_for(target), &target["expr"]));
        let (milliseconds, query) = times.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        println!("{name:8}{milliseconds:7.0} ms  {query}");
    }
}
