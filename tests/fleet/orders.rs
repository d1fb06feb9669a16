//! Who may read, evict and pardon a job from the access point.

use slotguard_tests::{
    fleet::{Fleet, as_user},
    shell::{attempt, sh, wait_until},
};

#[track_caller]
fn refusal(command: &str) -> String {
    let output = attempt(command);
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into()
}

#[test]
fn only_a_listed_admin_acts_the_breaker_still_holds_and_the_journal_says_who_asked() {
    let fleet = Fleet::get();
    let (queue, node) = (fleet.queue(), &fleet.nodes[0]);
    let [first, second] = ["first", "second"].map(|name| queue.submit(name, &node.only(), "sleep 3600"));
    for id in [&first, &second] {
        queue.wait_until_running(id);
        wait_until("its node to know it", || sh(&format!("slotguard explain {id}")).contains("It breaks no rule."));
    }
    let evict = |id: &str| format!("slotguard evict {id} --hold --reason why");
    assert!(refusal(&as_user("ada", &evict(&first))).contains("you need a key"));
    sh("slotguard pool key stranger --key /tmp/stranger.key");
    assert!(refusal(&format!("{} --key /tmp/stranger.key", evict(&first))).contains("do not have your key"));
    for reader in [
        as_user("ada", &format!("slotguard explain {first}")),
        format!("slotguard explain {first} --key /tmp/stranger.key"),
    ] {
        let text = sh(&reader);
        assert!(text.contains("as running, on slot1_") && !text.contains("THRESHOLD"), "{text}");
    }

    let set = |keys: &str| {
        node.write("/etc/slotguard/config.d/70-orders.toml", keys);
        node.sh("systemctl reload slotguard");
    };
    set("admins = []");
    assert!(refusal(&evict(&first)).contains("has no [[admins]]"));
    set("breaker.evictions_per_hour = 1");
    let [slot, global_id] = [(&second, "RemoteHost"), (&first, "GlobalJobId")].map(|(id, name)| queue.job(id, name));
    assert!(sh(&format!("slotguard pardon {slot}")).contains("no rule applies"));
    sh(&evict(&global_id));
    assert!(queue.wait_until_held(&first).contains("admin: why"));
    assert!(refusal(&evict(&second)).contains("breaker is open"));
    assert!(refusal(&evict(&first)).contains("is not running"));
    let journal = node.sh("slotguard history --since 10m --owner ada");
    assert_eq!(
        (journal.matches("grace from 10.77.0.10").count(), &*queue.job(&second, "JobStatus")),
        (2, "2"),
        "{journal}"
    );
    set("");
}
