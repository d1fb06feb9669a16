//! What reaches the collector on default timers, and what that costs it.

use std::time::{Duration, Instant};

use serde_json::Value;
use slotguard_tests::{
    fleet::{Fleet, Node, as_user},
    shell::{sh, wait_until},
};

fn of_slot(job: &str, attributes: &str) -> String {
    sh(&format!("condor_status -constraint 'JobId == \"{job}\"' -af {attributes}"))
}

/// The startd's own next update is then five minutes away, which is longer than any wait here.
fn reconfigure(node: &Node) {
    node.sh("systemctl reload condor");
    std::thread::sleep(Duration::from_secs(15));
}

#[test]
fn a_change_in_disk_and_a_verdict_of_watch_mode_arrive_before_the_startds_next_update_and_stay_in_the_history() {
    let fleet = Fleet::get();
    let (queue, node) = (fleet.queue(), &fleet.nodes[0]);
    let script = "until [ -e stop ]; do sleep 1; done";
    let id = queue.submit("grower", &format!("{}request_disk = 50M", node.only()), script);
    queue.wait_until_running(&id);
    let scratch = node.sh("dirname $(find /var/lib/condor/execute -name _condor_stdout)");
    reconfigure(node);
    for (file, mebibytes, expected) in [("a", 30, "30 undefined"), ("b", 200, "230 disk_limit")] {
        let began = Instant::now();
        node.sh(&format!("fallocate -l {mebibytes}M {scratch}/{file}"));
        wait_until(expected, || of_slot(&id, "'SlotguardDiskUsage / 1024' SlotguardVerdict") == expected);
        println!("{expected:?} was in the collector after {:.0?}", began.elapsed());
    }
    let explained = sh(&as_user("bob", &format!("slotguard explain {id}")));
    assert!(
        explained.contains("as running") && explained.contains("(watch mode, would hold) disk_limit"),
        "{explained}"
    );

    node.sh(&format!("rm {scratch}/b; touch {scratch}/stop"));
    queue.wait_until_completed(&id);
    let history =
        "slotguard history --ads $(condor_config_val HISTORY) --since 1h --owner ada --rule disk_limit --json";
    let entries = || serde_json::from_str::<Value>(&sh(history)).unwrap()["entries"].take();
    wait_until("the history", || !entries()[0].is_null());
    let entry = &entries()[0];
    assert_eq!([&entry["job"]["id"], &entry["mode"], &entry["verdict"]["action"]], [&*id, "watch", "hold"]);
    let [by_its_ad, by_its_node] =
        [as_user("bob", "slotguard"), "slotguard".into()].map(|program| sh(&format!("{program} explain {id}")));
    assert!(by_its_ad.contains("as completed") && by_its_ad.contains("would hold) disk_limit"), "{by_its_ad}");
    assert!(by_its_node.contains("THRESHOLD") && by_its_node.contains("would hold) disk_limit"), "{by_its_node}");
}

#[test]
fn health_arrives_even_where_nobody_on_the_node_may_write_to_its_startd() {
    let fleet = Fleet::get();
    let (_queue, node) = (fleet.queue(), &fleet.nodes[1]);
    node.write("/etc/condor/config.d/60-strict.conf", "STARTD.DENY_WRITE = */exec2.pool.test */127.0.0.1");
    reconfigure(node);
    let set_mode = |mode: &str| {
        // An override changes nothing in the drop-in, so it brings no reconfig by itself.
        node.write(
            "/etc/slotguard/config.d/70-owners.toml",
            &format!("[[overrides]]\nowners = ['bob']\nmode = '{mode}'"),
        );
        node.sh("systemctl reload slotguard");
        fleet.wait_for_node(node, |shown| shown["both_modes"] == (mode == "enforce"));
    };
    set_mode("enforce");
    set_mode("watch");
    if node.sh("condor_config_val SLOTGUARD_PUSH").contains("prompt") {
        assert!(node.sh("slotguard doctor || true").contains("costs the startd a reconfig"));
        node.write("/etc/condor/config.d/61-unfinished.conf", "Unfinished = true");
        node.sh("slotguard restart-pending on");
        wait_until("the agent to hold back", || {
            node.sh("journalctl -u slotguard -n 5").contains("could load a change")
        });
        node.sh("slotguard restart-pending off");
    }
    node.sh("rm /etc/condor/config.d/6[01]-* /etc/slotguard/config.d/70-*; systemctl reload condor slotguard");
}

#[test]
fn a_change_of_mode_leaves_no_drop_in_stale_and_an_owner_can_be_enforced_alone() {
    let fleet = Fleet::get();
    let (queue, node) = (fleet.queue(), &fleet.nodes[0]);
    let set = |keys: &str| {
        node.write("/etc/slotguard/config.d/70-mode.toml", keys);
        node.sh("systemctl reload slotguard");
    };
    let startds_mode = "condor_config_val -address \"$(head -1 /var/log/condor/.startd_address)\" SLOTGUARD_MODE";
    for mode in ["enforce", "watch"] {
        set(&format!("mode = '{mode}'"));
        wait_until("the startd to have the drop-in", || node.sh(startds_mode) == mode);
    }
    assert!(!node.sh("slotguard doctor").contains("is not what this config gives"));

    set("[[overrides]]\nowners = ['bob']\nmode = 'enforce'");
    let commands = format!("{}request_disk = 20M", node.only());
    let [watched, enforced] =
        ["ada", "bob"].map(|user| queue.submit_as(user, "filler", &commands, "fallocate -l 200M a; sleep 20"));
    queue.wait_until_completed(&watched);
    assert!(queue.wait_until_held(&enforced).contains("disk_limit"));
    set("");
}

#[test]
fn a_node_without_slotguard_is_listed_and_is_a_target_only_if_it_is_expected() {
    let fleet = Fleet::get();
    sh(
        "printf '%s\\n' 'MyType = \"Machine\"' 'Name = \"slot1@bare\"' 'Machine = \"bare\"' 'MyAddress = \"<10.77.0.19:9618>\"' \
        | _CONDOR_SEC_CLIENT_AUTHENTICATION_METHODS=IDTOKENS condor_advertise UPDATE_STARTD_AD",
    );
    let bare = fleet.wait_for_node(&Node { name: "bare".into() }, |_| true);
    assert!(bare["version"].is_null() && bare["healthy"].is_null() && !sh("slotguard pool targets").contains("bare"));
    sh("echo \"pool.expected = ['b*']\" > /etc/slotguard/config.d/60-expected.toml");
    let targets = sh("slotguard pool targets; rm /etc/slotguard/config.d/60-expected.toml");
    sh("printf '%s\\n' 'MyType = \"Query\"' 'TargetType = \"Machine\"' 'Requirements = Name == \"slot1@bare\"' \
        | _CONDOR_SEC_CLIENT_AUTHENTICATION_METHODS=IDTOKENS condor_advertise INVALIDATE_STARTD_ADS");
    assert!(targets.contains("\"bare:9765\""), "{targets}");
    wait_until("it to go", || fleet.status().len() == 2);
}
