//! The demo, and what Prometheus and Alertmanager get from the central manager.

use serde_json::{Value, json};
use slotguard_tests::{
    fleet::{AS_PROMETHEUS, Fleet, Node, TOKEN},
    fleet_scenario,
    shell::{attempt, sh, succeeds, wait_until},
};

/// The start of a call to `pool serve`.
fn serve(path: &str) -> String {
    format!("curl -sS {AS_PROMETHEUS} https://cm.pool.test:9766/{path}")
}

#[test]
fn the_demo_shows_the_pool_from_its_access_point_and_fills_the_fleets_dashboard() {
    let fleet = Fleet::get();
    let monitoring = fleet.monitor();
    fleet_scenario::play(fleet, &monitoring);

    let (_, mut queries) =
        slotguard_dashboards::queries_by_dashboard().into_iter().find(|(name, _)| *name == "fleet").unwrap();
    // These tables list troubles that the demo does not have.
    queries.retain(|query| ["breaker", "probe", "problem"].iter().all(|trouble| !query.contains(trouble)));
    queries.push("ALERTS{alertname='SlotguardAgentDown', instance='exec1.pool.test:9765'}".into());
    let what = std::fmt::from_fn(|f| write!(f, "{:?} of {queries:?}", monitoring.have_data(&queries, "")));
    slotguard_tests::shell::wait_for(what, || (!monitoring.have_data(&queries, "").contains(&false)).then_some(()));
}

#[test]
fn a_node_asks_for_a_certificate_and_a_password_and_the_token_goes_to_no_stranger() {
    let node = &Fleet::get().nodes[0];
    let status = |options: &str, path: &str| {
        let call =
            format!("curl -s -o /dev/null -w '%{{http_code}}' {options} https://{}:9765/{path} || true", node.name);
        sh(&call)
    };
    let without_password = AS_PROMETHEUS.split(" -u").next().unwrap();
    let scrapes =
        [AS_PROMETHEUS, without_password, &AS_PROMETHEUS.replace("/cm.", "/exec2."), "--cacert /etc/slotguard/ca.crt"];
    assert_eq!(scrapes.map(|options| status(options, "metrics")), ["200", "401", "000", "000"]);
    assert_eq!(["webhook", "admin"].map(|path| status(&format!("{AS_PROMETHEUS} -d '{{}}'"), path)), ["401", "403"]);

    let send = |token: &str, instance: &str| {
        let labels = json!({"alertname": "a", "job_id": "999.0", "slot": "slot1", "instance": instance});
        let body = json!({"alerts": [{"status": "firing", "labels": labels, "startsAt": "2020-01-01T00:00:00Z"}]});
        sh(&format!("{} -H 'Authorization: Bearer {token}' -d '{body}'", serve("webhook")))
    };
    wait_until("the node's answer", || send(TOKEN, "exec1:9765").contains("no such job runs here"));
    assert!(send("wrong", "exec1:9765").contains("the bearer token is wrong"));
    assert!(send(TOKEN, "cm.pool.test:9766").contains("the collector has 0 nodes"));
}

#[test]
fn without_the_collector_no_list_is_empty_and_a_new_one_loses_no_target() {
    let fleet = Fleet::get();
    let count = |text: &str| {
        serde_json::from_str::<Value>(text).ok().and_then(|list| Some(list[0]["targets"].as_array()?.len()))
    };
    let counts = || [sh(&serve("targets")), sh("cat /tmp/targets.json")].map(|text| count(&text));
    let write = "slotguard pool targets --write /tmp/targets.json";
    let metric = |line: &str| succeeds(&format!("{} | grep -Fx 'slotguard_pool_{line}'", serve("metrics")));
    wait_until("both nodes", || succeeds(write) && counts() == [Some(2); 2]);
    let found =
        sh("cd /tmp; echo 'scrape_configs: [{job_name: a, file_sd_configs: [{files: [targets.json]}]}]' > sd.yml
        promtool check service-discovery --timeout 15s sd.yml a");
    assert!(found.contains("\"instance\": \"exec2.pool.test:9765\"") && found.contains("\"https\""), "{found}");

    sh("systemctl stop condor");
    for command in ["slotguard pool targets", "slotguard pool status", write] {
        let output = attempt(command);
        assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    }
    wait_until("the collector to be missed", || metric("collector_up 0"));
    assert_eq!(counts(), [Some(2); 2]);

    let [first, second] = &fleet.nodes[..] else { panic!() };
    second.sh("pkill -STOP -x condor_startd");
    sh("systemctl start condor");
    wait_until("the collector", || succeeds("condor_status -collector | grep cm"));
    bring_to_the_new_collector(fleet, first);
    assert_eq!(fleet.status().len(), 1);
    wait_until("the other to be silent", || metric("nodes{state=\"silent\"} 1"));
    sh(write);
    assert_eq!(counts(), [Some(2); 2]);
    second.sh("pkill -CONT -x condor_startd");
    bring_to_the_new_collector(fleet, second);
    fleet.wait_until_healthy();
}

/// A startd's first updates go to a connection and a session that the new collector does not have.
fn bring_to_the_new_collector(fleet: &Fleet, node: &Node) {
    wait_until("the node's ad", || {
        node.sh("systemctl reload condor; sleep 8");
        fleet.status().iter().any(|shown| shown["name"] == node.name)
    });
}
