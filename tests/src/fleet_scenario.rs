//! The demo of a pool of several hosts. It looks only from the access point, and checks what it shows.

use crate::{
    fleet::{Fleet, as_user},
    monitoring::Monitoring,
    pool::EVENTS,
    scenario::{say, show},
    shell::{sh, wait_until},
};

pub fn play(fleet: &Fleet, monitoring: &Monitoring) {
    let (queue, [first, second, ..]) = (fleet.queue(), &fleet.nodes[..]) else { panic!("it takes two nodes") };
    say("every node is in the collector, in watch mode");
    fleet.wait_until_healthy();
    assert_eq!(show("slotguard pool status").matches("  watch  yes").count(), fleet.nodes.len());
    assert!(show("slotguard pool targets").contains("\"exec2.pool.test:9765\""));

    say("one file, the same on every node, and one reload turn enforce mode on for exec2");
    for node in &fleet.nodes {
        node.write("/etc/slotguard/config.d/70-rollout.toml", "[[hosts]]\nnames = ['exec2']\nmode = 'enforce'");
        node.sh("systemctl reload slotguard");
    }
    fleet.wait_for_node(second, |shown| shown["mode"] == "enforce" && shown["healthy"] == true);
    let bomb = queue.submit("bomb", &second.only(), ":(){ :|:& };:; sleep 3600");
    let unwanted = queue.submit_as("bob", "unwanted", &second.only(), "sleep 3600");
    let sleeper = queue.submit("sleeper", &second.only(), "sleep 3600");
    let honest = queue.submit("honest", &first.only(), "sleep 5; echo done");

    say("an honest job completes on exec1, and then its agent is stopped");
    queue.wait_until_completed(&honest);
    first.sh("systemctl stop slotguard");
    let troubled = fleet.wait_for_node(first, |shown| shown["healthy"] == false);
    assert!(show("slotguard pool status").lines().nth(1).unwrap().starts_with(&first.name));
    assert_eq!(troubled["problem"], "the agent does not answer the relay");

    say("a fork bomb on exec2 is held. Its owner asks why, and then an admin, whose key lets the node itself answer");
    queue.wait_until_held(&bomb);
    let from_its_ad = show(&as_user("ada", &format!("slotguard explain {bomb}")));
    assert!(from_its_ad.contains("as held") && from_its_ad.contains("(hold) fork_bomb: "), "{from_its_ad}");
    assert!(show(&format!("slotguard explain {bomb}")).contains("THRESHOLD"));

    say(
        "Prometheus finds the nodes through `pool serve`, and its alert about Bob's job goes through the one receiver, over TLS",
    );
    let is_down = |node: &str| monitoring.value(&format!("1 - up{{job='slotguard', instance='{node}:9765'}}"));
    wait_until("both targets", || [is_down(&first.name), is_down(&second.name)] == [Some(1.0), Some(0.0)]);
    let explain = format!("slotguard explain {unwanted}");
    wait_until("the alert", || sh(&explain).contains("the alert Unwanted fired"));
    wait_until("the eviction", || {
        sh(&format!("grep -c '^004 .*({:0>3}.000.' {EVENTS} || true", unwanted.trim_end_matches(".0"))) != "0"
    });
    assert!(show(&explain).contains("alertmanager"));
    sh(&as_user("bob", &format!("condor_rm {unwanted}")));

    say("the admin has a job held, and the journal of its node says who asked");
    queue.wait_until_running(&sleeper);
    show(&format!("slotguard evict {sleeper} --hold --reason 'it floods the file server'"));
    assert!(queue.wait_until_held(&sleeper).contains("admin: it floods the file server"));
    assert!(show(&format!("slotguard explain {sleeper}")).contains("grace from 10.77.0.10"));

    say("what was done in the whole pool, and to whom");
    let done = show("{ condor_q -allusers -json; condor_history -json; } | slotguard history --ads - --since 1d");
    assert!(done.contains("fork_bomb") && done.contains("admin: it floods"), "{done}");
    wait_until("the Fleet dashboard to list exec1", || monitoring.value("instance:slotguard_agent:down").is_some());

    say("back to watch mode");
    for node in &fleet.nodes {
        node.sh("rm /etc/slotguard/config.d/70-rollout.toml; systemctl reload-or-restart slotguard");
        fleet.wait_for_node(node, |shown| shown["mode"] == "watch" && shown["healthy"] == true);
    }
    show("slotguard pool status");
}
