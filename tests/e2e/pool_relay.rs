//! The two ways in which the relay's attributes reach the slots.

use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, succeeds, wait_until},
};

/// What a drop-in that defines no attributes has in their place.
const EARLIER_DROP_IN: &str = "STARTD_ATTRS =
STARTD_CRON_JOBLIST = SLOTGUARD SLOTGUARDJOBS
STARTD_CRON_SLOTGUARD_EXECUTABLE = $(SLOTGUARD)
STARTD_CRON_SLOTGUARD_ARGS = condor relay --ads-per-minute 60 --prompt-startd
STARTD_CRON_SLOTGUARD_MODE = WaitForExit
STARTD_CRON_SLOTGUARD_PERIOD = 5s
STARTD_CRON_SLOTGUARDJOBS_EXECUTABLE = $(SLOTGUARD)
STARTD_CRON_SLOTGUARDJOBS_ARGS = condor relay --job-ads
STARTD_CRON_SLOTGUARDJOBS_MODE = WaitForExit
STARTD_CRON_SLOTGUARDJOBS_PERIOD = 5s
STARTD_CRON_SLOTGUARDJOBS_METRICS = PEAK:SlotguardScratch, PEAK:SlotguardJob";

#[test]
fn an_earlier_drop_in_works_and_gives_way_to_the_table_under_a_running_job() {
    let _agent = Agent::start("");
    let earlier = Pool::around_drop_in("", EARLIER_DROP_IN);
    let id =
        earlier.submit("kept", "request_disk = 1G", "ln -sfn $PWD /home/ada/kept.dir; fallocate -l 10M a; sleep 900");
    let shows = |mebibytes: u64| {
        let ads = sh(&format!("condor_status -constraint 'JobId == \"{id}\"' -json"));
        // A number, and no expression.
        let usage = serde_json::from_str::<Value>(&ads).unwrap_or_default()[0]["SlotguardDiskUsage"].as_u64();
        usage.map(|kibibytes| kibibytes >> 10) == Some(mebibytes)
            && earlier.job(&id, "'int(SlotguardScratchUsage / 1024)'") == mebibytes.to_string()
    };
    wait_until("the first reading", || shows(10));

    let pool = Pool::start("");
    wait_until("the new relay alone", || succeeds("pgrep -f 'rela[y].*--table' && ! pgrep -f 'rela[y] --job-ads'"));
    sh("fallocate -l 20M /home/ada/kept.dir/b");
    wait_until("the second reading", || shows(30));
    let ads = sh("condor_status -long");
    assert!(!ads.contains("SlotEval") && !ads.contains("LastUpdateSlotguard"), "{ads}");
    sh(&format!("slotguard evict {id} --hold --now --reason 'by the table'"));
    assert!(pool.wait_until_held(&id).contains("admin: by the table"));
}
