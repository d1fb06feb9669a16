//! Tries the policy that each slot really has on an imagined eviction. A later file, or a knob for one slot type, can
//! take the drop-in's part out of it.

use anyhow::{Result, ensure};

use super::tools;

pub const FIX: &str = "write the drop-in with `slotguard condor config --write`, have HTCondor read it after every file that sets \
    these, and run `systemctl reload condor`";

/// Where a slot has none of its own, the plain knob stands in.
const DEFAULTS: &str =
    "PREEMPT_VANILLA = PREEMPT\nWANT_SUSPEND_VANILLA = WANT_SUSPEND\nWANT_VACATE_VANILLA = WANT_VACATE";
const EVICTION: &str = r#"MyType = "Machine"
GlobalJobId = "job"
JobStart = 1
SlotguardJob = "job"
SlotguardJobStart = 1
SlotguardEviction = "hold"
SlotguardReason = "reason"
SlotguardAtOnce = true
SlotguardClosed = true"#;
/// What each must then come to, whatever the job.
const EXPECTED: [(&str, &str); 10] = [
    ("PREEMPT", "true"),
    ("PREEMPT_VANILLA", "true"),
    ("WANT_SUSPEND", "false"),
    ("WANT_SUSPEND_VANILLA", "false"),
    ("WANT_HOLD", "true"),
    ("WANT_HOLD_REASON", "reason"),
    ("WANT_VACATE", "false"),
    ("WANT_VACATE_VANILLA", "false"),
    ("MaxJobRetirementTime", "-1"),
    ("START", "false"),
];

/// A slot's knobs that do not do what slotguard asks.
pub struct Trial {
    pub slot: String,
    pub failed: Vec<&'static str>,
}

impl Trial {
    /// `START` matters only to a pending restart and the gate.
    pub fn failed_for_evictions(&self) -> Vec<&'static str> {
        self.failed.iter().copied().filter(|&knob| knob != "START").collect()
    }
}

/// Tries the policy of the slots with these names, or with `None` of all slots.
pub async fn try_out(address: &str, slots: Option<Vec<&str>>) -> Result<Vec<Trial>> {
    let choice = slots.map(|slots| {
        let names: Vec<String> = slots.iter().map(|name| format!("Name == {name:?}")).collect();
        // Without a limit, the startd goes on to build every other slot's ad.
        [("-constraint", names.join(" || ")), ("-limit", slots.len().to_string())]
    });
    // Only a snapshot shows the expressions.
    let mut arguments = vec!["-direct", address, "-snapshot", "-long"];
    arguments.extend(choice.iter().flatten().flat_map(|(flag, value)| [flag, value.as_str()]));
    let ads = tools::output("condor_status", &arguments).await?;
    let ads = ads.split("\n\n").map(str::trim).filter(|ad| ad.lines().any(|line| line == r#"MyType = "Slot.Config""#));
    let ads: String = ads.map(|ad| format!("{DEFAULTS}\n{ad}\n{EVICTION}\n\n")).collect();
    ensure!(!ads.is_empty(), "the startd shows no slot's policy");
    let arguments = ["-ads", "-", "-af:t", "Name"].into_iter().chain(EXPECTED.map(|(knob, _)| knob));
    let table = tools::converse("condor_status", &arguments.collect::<Vec<_>>(), &ads).await?;
    Ok(table.lines().filter_map(trial).collect())
}

fn trial(row: &str) -> Option<Trial> {
    let (slot, values) = row.split_once('\t')?;
    let mut values = values.split('\t');
    let failed: Vec<_> =
        EXPECTED.into_iter().filter(|(_, value)| values.next() != Some(value)).map(|(knob, _)| knob).collect();
    let follows_the_plain = |knob: &&str| knob.strip_suffix("_VANILLA").is_some_and(|plain| failed.contains(&plain));
    Some(Trial { slot: slot.into(), failed: failed.iter().copied().filter(|knob| !follows_the_plain(knob)).collect() })
}
