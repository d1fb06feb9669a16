//! Debian's Prometheus and Alertmanager, with the files that slotguard ships.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use serde_json::Value;
use slotguard_dashboards::{ALERTMANAGER_CONFIG, PROMETHEUS_CONFIG, RULES};

use crate::shell::{sh, succeeds, wait_until};

/// Stopped when dropped.
pub struct Monitoring(Vec<Child>);

fn serve(command: &str) -> Child {
    Command::new("bash")
        .args(["-c", &format!("cd /tmp/monitoring; exec {command}")])
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

impl Monitoring {
    /// For the one node that this guest is, with shorter intervals.
    pub fn start(site_rules: &str) -> Self {
        Self::with_files(
            &PROMETHEUS_CONFIG.replace("15s", "3s"),
            &RULES.replace("interval: 1m", "interval: 5s").replace("offset 5m", "offset 10s"),
            site_rules,
            &ALERTMANAGER_CONFIG.replace(":9766", ":9765"),
        )
    }

    pub fn with_files(prometheus: &str, rules: &str, site_rules: &str, alertmanager: &str) -> Self {
        sh("rm -rf /tmp/monitoring; mkdir /tmp/monitoring");
        let files = [
            ("prometheus.yml", &*prometheus.replace("/usr/share/slotguard/rules.yml", "\"*.rules\"")),
            ("slotguard.rules", rules),
            ("site.rules", site_rules),
            ("alertmanager.yml", alertmanager),
        ];
        files.iter().for_each(|(name, text)| fs::write(format!("/tmp/monitoring/{name}"), text).unwrap());
        Self(vec![serve(
            "prometheus --config.file prometheus.yml --storage.tsdb.path tsdb --web.listen-address 127.0.0.1:9090",
        )])
    }

    pub fn with_alertmanager(mut self) -> Self {
        let alone = "--web.listen-address 127.0.0.1:9093 --cluster.listen-address ''";
        self.0.push(serve(&format!(
            "prometheus-alertmanager --config.file alertmanager.yml --storage.path alerts {alone}"
        )));
        self
    }

    pub fn wait_for_a_scrape(&self) {
        wait_until("a scrape", || {
            succeeds("curl -fsS 127.0.0.1:9090/api/v1/query?query=slotguard_agent_info | grep mode")
        });
    }

    /// The first value that the query has now.
    pub fn value(&self, query: &str) -> Option<f64> {
        let arguments = ["-sG", "127.0.0.1:9090/api/v1/query", "--data-urlencode", &format!("query={query}")];
        let answer: Value =
            serde_json::from_slice(&Command::new("curl").args(arguments).output().unwrap().stdout).ok()?;
        answer["data"]["result"][0]["value"][1].as_str()?.parse().ok()
    }

    /// Whether each query has a value at some time in the last ten minutes, with `job` chosen in the dashboards.
    pub fn have_data(&self, queries: &[String], job: &str) -> Vec<bool> {
        let variables = [
            ("$node", "127.0.0.1:9765"),
            ("$owner", ".*"),
            ("$mount", ".*"),
            ("$job", job),
            ("$__rate_interval", "1m"),
            ("$__range:1m", "10m:5s"),
        ];
        let filled =
            |query: &String| variables.iter().fold(query.clone(), |query, (name, value)| query.replace(name, value));
        let end = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let url = format!("127.0.0.1:9090/api/v1/query_range?start={}&end={end}&step=5", end - 600);
        let arguments = queries
            .iter()
            .map(filled)
            .flat_map(|query| ["--next", "-sG", &url, "--data-urlencode", &format!("query={query}")].map(String::from));
        let output = Command::new("curl").args(arguments.skip(1)).output().unwrap();
        let answers = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
        answers.map(|answer| !answer.unwrap()["data"]["result"][0].is_null()).collect()
    }
}

impl Drop for Monitoring {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|server| _ = server.kill().and_then(|()| server.wait()));
    }
}
