//! A pool of several guests, with tokens, no shared file system and HTCondor's own timers. This guest is the central manager
//! and the access point. Each node serves it a shell, which stands for the site's Puppet and for its mishaps.

use std::{
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    sync::OnceLock,
    thread,
};

use serde_json::Value;

use crate::{
    monitoring::Monitoring,
    pool::{EVENTS, Pool},
    shell::{attempt, sh, succeeds, wait_for, wait_until},
};

/// Only a token proves who a daemon is. A user of the access point is known by the file system.
const EVERY_HOST: &str = "CONDOR_HOST = cm.pool.test\nuse security:get_htcondor_idtokens\nUID_DOMAIN = pool.test\n\
    ALLOW_DAEMON = condor@$(TRUST_DOMAIN)\nALLOW_ADMINISTRATOR = condor@$(TRUST_DOMAIN)\nALLOW_NEGOTIATOR = condor@$(TRUST_DOMAIN)\n\
    ALLOW_READ = *\n";
/// A schedd rests for 20 times as long as its last pass over the queue took, which under emulation can be minutes.
const CENTRE: &str =
    "use role:CentralManager\nuse role:Submit\nALLOW_WRITE = *@pool.test\nSCHEDD_INTERVAL_TIMESLICE = 0\n";
const EXECUTE: &str = "use role:Execute\nSEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS\nALLOW_WRITE = condor@$(TRUST_DOMAIN)\n\
    BENCHMARKS_JOBLIST =\nDOCKER =\nSINGULARITY =\n";
const PASSWORD: &str = "scrape-me";
/// Of `PASSWORD`.
const HASH: &str = "$2b$06$abcdefghijklmnopqrstuunKi3uFslVjjDSCvsiuhb/PVq.CxD5Ae";
pub const TOKEN: &str = "a-token-for-the-whole-pool";
/// Bob's long jobs are unwanted.
const SITE_RULES: &str = "groups: [{name: site, rules: [{alert: Unwanted, labels: {evict: 'true'}, \
    expr: 'slotguard_job_info{owner=\"bob\"}'}]}]";
/// With these, curl is Prometheus.
pub const AS_PROMETHEUS: &str =
    "--cacert /etc/slotguard/ca.crt --cert /etc/slotguard/cm.crt --key /etc/slotguard/cm.key -u prometheus:scrape-me";

pub struct Node {
    pub name: String,
}

impl Node {
    fn try_script(&self, script: &str) -> std::io::Result<(bool, String)> {
        let (mut stream, mut answer) = (TcpStream::connect((&*self.name, 2222))?, Vec::new());
        stream.write_all(script.as_bytes())?;
        stream.shutdown(Shutdown::Write)?;
        stream.read_to_end(&mut answer)?;
        let answer = String::from_utf8_lossy(&answer);
        let (output, status) = answer.rsplit_once('\n').unwrap_or_default();
        Ok((status == "0", output.trim_end().into()))
    }

    /// All output of a script that must succeed there.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let (has_succeeded, output) = self.try_script(script).unwrap();
        assert!(has_succeeded, "`{script}` failed on {}: {output}", self.name);
        output
    }

    pub fn wait_until_up(&self) {
        wait_until("a node to boot", || self.try_script("true").is_ok());
    }

    pub fn write(&self, path: &str, text: &str) {
        self.sh(&writing(path, text));
    }

    /// Submit commands for a job that runs only here.
    pub fn only(&self) -> String {
        format!("requirements = Machine == \"{}\"\n", self.name)
    }
}

fn writing(path: &str, text: &str) -> String {
    format!("mkdir -p $(dirname {path}); cat > {path} <<'END OF FILE'\n{text}\nEND OF FILE\n")
}

/// Leaves only the package's own `slotguard`, and no config for a pool of one machine.
fn installing(role: &str) -> String {
    let config = writing("/etc/condor/config.d/50-site.conf", &format!("{EVERY_HOST}{role}"));
    format!("rm -f /usr/bin/slotguard /etc/condor/config.d/*\n{config}")
}

pub struct Fleet {
    pub nodes: Vec<Node>,
}

impl Fleet {
    /// The first call sets the pool up.
    pub fn get() -> &'static Self {
        static FLEET: OnceLock<Fleet> = OnceLock::new();
        FLEET.get_or_init(|| {
            let count: usize = std::env::var("GUEST_NODES").unwrap().parse().unwrap();
            let fleet =
                Self { nodes: (1..=count).map(|number| Node { name: format!("exec{number}.pool.test") }).collect() };
            let admin = fleet.start_the_centre();
            thread::scope(|scope| fleet.nodes.iter().for_each(|node| _ = scope.spawn(|| start_a_node(node, &admin))));
            fleet.wait_until_healthy();
            fleet
        })
    }

    /// Gives the lines that make root here an admin of the nodes.
    fn start_the_centre(&self) -> String {
        let hosts: Vec<_> = self.nodes.iter().map(|node| node.name.trim_end_matches(".pool.test")).collect();
        sh(&installing(&format!("{CENTRE}EVENT_LOG = {EVENTS}")));
        sh(&format!(
            "install -D -m 600 <(head -c 64 /dev/urandom) /etc/condor/passwords.d/POOL
            install -D -m 600 <(condor_token_create -identity condor@cm.pool.test) /etc/condor/tokens.d/host
            dpkg -i /share/package/*.deb; systemctl disable --now slotguard
            slotguard condor config --access-point --write /etc/condor/config.d/99-slotguard-advice.conf
            systemctl start condor
            cd /etc/slotguard; echo {TOKEN} > webhook.token
            new() {{ openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$1 -keyout $1.key -out $1.crt \"${{@:2}}\"; }}
            new ca
            for host in cm {}; do
                new $host -CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:$host.pool.test -addext basicConstraints=CA:FALSE
            done",
            hosts.join(" ")
        ));
        let web = web_config("cm");
        let config = "web.config_file = '/etc/slotguard/web.yml'\nwebhook.token_file = '/etc/slotguard/webhook.token'\n\
            webhook.users = ['alertmanager']\n[pool]\nlisten = 'cm.pool.test:9766'\nca_file = '/etc/slotguard/ca.crt'\ncert_file = '/etc/slotguard/cm.crt'\n\
            key_file = '/etc/slotguard/cm.key'";
        sh(&(writing("/etc/slotguard/web.yml", &web) + &writing("/etc/slotguard/config.d/50-site.toml", config)));
        sh("systemctl start slotguard-pool; slotguard pool key grace")
    }

    /// What `pool status` shows an ordinary user.
    pub fn status(&self) -> Vec<Value> {
        let listing = serde_json::from_slice::<Value>(&attempt(&as_user("ada", "slotguard pool status --json")).stdout);
        listing.ok().and_then(|listing| listing["nodes"].as_array().cloned()).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_node(&self, node: &Node, ready: impl Fn(&Value) -> bool) -> Value {
        let what = std::fmt::from_fn(|f| write!(f, "{} among {:?}", node.name, self.status()));
        wait_for(what, || self.status().into_iter().find(|shown| shown["name"] == node.name && ready(shown)))
    }

    #[track_caller]
    pub fn wait_until_healthy(&self) {
        self.nodes.iter().for_each(|node| _ = self.wait_for_node(node, |shown| shown["healthy"] == true));
    }

    /// The queue, which is emptied when this is dropped.
    pub fn queue(&self) -> Queue<'_> {
        Queue { fleet: self, pool: Pool }
    }

    /// Prometheus and Alertmanager on their own timers, with the files that slotguard ships and the lines for TLS.
    pub fn monitor(&self) -> Monitoring {
        let client = |user: &str, indent: usize| {
            let lines = [
                "tls_config: {ca_file: /etc/slotguard/ca.crt, cert_file: /etc/slotguard/cm.crt, key_file: /etc/slotguard/cm.key}",
                &format!("basic_auth: {{username: {user}, password: {PASSWORD}}}"),
            ];
            lines.map(|line| format!("\n{:indent$}{line}", "")).concat()
        };
        sh(&format!("echo {PASSWORD} > /etc/prometheus/slotguard.password"));
        let prometheus = slotguard_dashboards::POOL_PROMETHEUS_CONFIG
            .replace(
                "http://127.0.0.1:9766/targets",
                &format!("https://cm.pool.test:9766/targets{}", client("prometheus", 8)),
            )
            .replace(
                "[\"127.0.0.1:9766\"]",
                &format!("[\"cm.pool.test:9766\"]\n    scheme: https{}", client("prometheus", 4)),
            )
            .replace("# tls_config", "tls_config")
            .replace("# basic_auth", "basic_auth")
            .replace("/etc/prometheus/client.", "/etc/slotguard/cm.");
        let (routes, _with_the_token) = slotguard_dashboards::ALERTMANAGER_CONFIG.split_once("http_config:").unwrap();
        let routes = routes.replace("http://127.0.0.1:9766", "https://cm.pool.test:9766");
        let alertmanager = format!("{routes}http_config:{}\n", client("alertmanager", 10));
        Monitoring::with_files(&prometheus, slotguard_dashboards::RULES, SITE_RULES, &alertmanager).with_alertmanager()
    }
}

/// It lets in only the central manager's certificate, with a password.
fn web_config(own: &str) -> String {
    format!(
        "tls_server_config:\n  cert_file: {own}.crt\n  key_file: {own}.key\n  client_ca_file: ca.crt\n  \
         client_auth_type: RequireAndVerifyClientCert\n  client_allowed_sans: [cm.pool.test]\n\
         basic_auth_users:\n  prometheus: {HASH}\n  alertmanager: {HASH}"
    )
}

/// Every node gets the same config for slotguard.
fn start_a_node(node: &Node, admin: &str) {
    wait_until("a node's shell", || node.try_script("true").is_ok());
    let own = node.name.trim_end_matches(".pool.test");
    let copy = |from: &str, to: &str| writing(to, &fs::read_to_string(from).unwrap());
    let web = web_config("node");
    // An emulator takes minutes to reach the default task limit, and no test should wait five for a job's series.
    let config = "listen = ':9765'\ntasks.max = 600\nmetrics = { job_series = 200, min_job_age = '20s' }\nweb.config_file = '/etc/slotguard/web.yml'\n\
        webhook.token_file = '/etc/slotguard/webhook.token'";
    let steps = [
        installing(EXECUTE),
        writing("/etc/slotguard/config.d/50-site.toml", config),
        writing("/etc/slotguard/config.d/60-admins.toml", admin),
        writing("/etc/slotguard/web.yml", &web),
        writing("/etc/slotguard/webhook.token", TOKEN),
        copy("/etc/slotguard/ca.crt", "/etc/slotguard/ca.crt"),
        copy(&format!("/etc/slotguard/{own}.crt"), "/etc/slotguard/node.crt"),
        copy(&format!("/etc/slotguard/{own}.key"), "/etc/slotguard/node.key"),
        copy("/etc/condor/tokens.d/host", "/etc/condor/tokens.d/host"),
        "install -D -m 600 <(base64 -d <<< ".to_owned()
            + &sh("base64 -w0 /etc/condor/passwords.d/POOL")
            + ") /etc/condor/passwords.d/POOL\n",
        "chmod 600 /etc/condor/tokens.d/host /etc/slotguard/{node.key,webhook.token}\n".into(),
        "dpkg -i /share/package/*.deb; systemctl start condor".into(),
    ];
    node.sh(&steps.concat());
}

pub fn as_user(user: &str, command: &str) -> String {
    format!("HOME=/home/{user} setpriv --reuid {user} --regid {user} --init-groups {command}")
}

pub struct Queue<'a> {
    fleet: &'a Fleet,
    pool: Pool,
}

impl Queue<'_> {
    pub fn submit(&self, name: &str, commands: &str, script: &str) -> String {
        self.submit_as("ada", name, commands, script)
    }

    /// The schedd of HTCondor 25 can leave a new submitter out of the collector until its next pass, which a reconfig brings.
    pub fn submit_as(&self, user: &str, name: &str, commands: &str, script: &str) -> String {
        let id = self.pool.submit_as(user, name, commands, script);
        sh("sleep 6; pkill -HUP -x condor_schedd");
        id
    }
}

impl std::ops::Deref for Queue<'_> {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let logs = "journalctl -u slotguard -u slotguard-pool -n 30 -o cat; tail -n 20 /var/log/condor/{Start,Sched,Negotiator}Log";
            eprintln!("--- cm\n{}", String::from_utf8_lossy(&attempt(logs).stdout));
            for node in &self.fleet.nodes {
                eprintln!("--- {}\n{}", node.name, node.try_script(logs).unwrap_or_default().1);
            }
        }
        ["ada", "bob"].into_iter().for_each(|user| _ = succeeds(&as_user(user, &format!("condor_rm {user}"))));
    }
}
