//! How the relay's attributes reach the slots.

use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{attempt, sh, succeeds, wait_until},
};

/// A drop-in from before the table.
const EARLIER_DROP_IN: &str = "STARTD_ATTRS =
STARTD_CRON_SLOTGUARDRELAY_ARGS = condor relay --ads-per-minute 60 --prompt-startd";

#[test]
fn an_earlier_drop_in_is_refused_with_its_fix_and_the_table_takes_over_under_a_running_job() {
    let agent = Agent::start("");
    let refusal = attempt("slotguard condor relay --ads-per-minute 60");
    assert!(!refusal.status.success() && String::from_utf8_lossy(&refusal.stderr).contains("slotguard condor config"));
    let earlier = Pool::around_drop_in("", EARLIER_DROP_IN);
    // A reconfig leaves a running cron job with its old arguments.
    attempt("pkill -f 'rela[y].*--table'");
    let id =
        earlier.submit("kept", "request_disk = 1G", "ln -sfn $PWD /home/ada/kept.dir; fallocate -l 10M a; sleep 900");
    let shows = |mebibytes: u64| {
        let ads = sh(&format!("condor_status -constraint 'JobId == \"{id}\"' -json"));
        // A number, and no expression.
        let usage = serde_json::from_str::<Value>(&ads).unwrap_or_default()[0]["SlotguardDiskUsage"].as_u64();
        usage.map(|kibibytes| kibibytes >> 10) == Some(mebibytes)
            && earlier.job(&id, "'int(SlotguardScratchUsage / 1024)'") == mebibytes.to_string()
    };
    agent.wait_for_job(&id, |job| job["disk"]["bytes"].as_u64() >= Some(10 << 20));
    wait_until("the relay to be missed", || !succeeds("slotguard doctor"));

    let pool = Pool::start("");
    wait_until("the first reading", || shows(10));
    sh("fallocate -l 20M /home/ada/kept.dir/b");
    wait_until("the second reading", || shows(30));
    let ads = sh("condor_status -long");
    assert!(!ads.contains("SlotEval") && !ads.contains("LastUpdateSlotguard"), "{ads}");
    sh(&format!("slotguard evict {id} --hold --now --reason 'by the table'"));
    assert!(pool.wait_until_held(&id).contains("admin: by the table"));
}
