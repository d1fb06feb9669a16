//! The package on a Slurm cluster of two nodes, seen from its login node: `make slurm-nodes-test`.

mod cases;
mod outcomes;
mod spanning;

use serde_json::Value;
use slotguard_tests::{
    fleet::{Node, as_user},
    shell::{attempt, wait_for},
    slurm::Cluster,
};

/// The guests that have HTCondor do not run it here.
const EVERY_HOST: &str = "htcondor.enabled = false\n";

fn cluster() -> Cluster {
    std::fs::create_dir_all("/etc/slotguard").unwrap();
    std::fs::write("/etc/slotguard/config.toml", EVERY_HOST).unwrap();
    Cluster::get()
}

/// In enforce mode.
fn install(cluster: &Cluster, keys: &str) {
    for node in &cluster.nodes {
        node.write(
            "/etc/slotguard/config.d/50-site.toml",
            &format!("{EVERY_HOST}mode = 'enforce'\nlisten = ':9765'\n{keys}"),
        );
        node.sh("dpkg -s slotguard &> /dev/null || dpkg -i /share/package/*.deb; systemctl restart slotguard");
    }
    cluster.nodes.iter().for_each(|node| _ = wait_for_node(node, |shown| shown["healthy"] == true));
}

fn remove(cluster: &Cluster) {
    cluster
        .nodes
        .iter()
        .for_each(|node| _ = node.sh("dpkg --purge slotguard; rm -rf /etc/slotguard /usr/bin/slotguard"));
}

/// As `pool status` shows it to an ordinary user.
#[track_caller]
fn wait_for_node(node: &Node, ready: impl Fn(&Value) -> bool) -> Value {
    let status = || String::from_utf8(attempt(&as_user("ada", "slotguard pool status --json 2>&1")).stdout).unwrap();
    wait_for(std::fmt::from_fn(|f| write!(f, "{} in {}", node.name, status())), || {
        let listing: Value = serde_json::from_str(&status()).ok()?;
        listing["nodes"].as_array()?.iter().find(|shown| shown["name"] == node.name && ready(shown)).cloned()
    })
}
