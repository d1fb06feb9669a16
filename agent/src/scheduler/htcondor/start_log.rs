//! Why HTCondor ended a job. No ad says so once the job is gone, but the startd's log does.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

const JOB_STARTS: &str = "Remote job ID is ";
/// What follows one of these is about the claim. The last is how the access point answers a job that has exited.
const JOB_IS_OVER: [&str; 4] = [JOB_STARTS, "starter exited", "-> Idle", "deactivate_claim_forcibly"];
/// Lines about every slot at once.
const OF_THE_MACHINE: [&str; 2] = ["State change: received VACATE_ALL", "Initiating "];
/// The causes of an eviction. The first that appears in the job's lines is taken.
const CAUSES: [(&str, &str); 6] = [
    ("received VACATE_", "HTCondor evicted it on condor_vacate"),
    ("based on machine rank", "HTCondor preempted it for a job that the machine ranks higher"),
    ("based on user priority", "HTCondor preempted it for a user with better priority"),
    ("PREEMPT is TRUE", "HTCondor evicted it under the site's PREEMPT policy"),
    ("claim lease expired", "HTCondor ended it, having lost touch with the access point"),
    ("draining", "HTCondor evicted it to drain the machine"),
];
const UNKNOWN_CAUSE: &str = "HTCondor evicted it; its StartLog gives no cause that slotguard knows";
const ON_REQUEST: &str = "HTCondor ended it at the access point's request, as on condor_rm or condor_hold";

pub fn cause_of_end(log: &Path, slot: &str, job: &str) -> Option<&'static str> {
    let file = File::open(log).ok()?;
    let tail = |most: u64| {
        let size = file.metadata().ok()?.len();
        let mut bytes = vec![0; size.min(most) as usize];
        file.read_exact_at(&mut bytes, size.saturating_sub(most)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    // Short jobs are many, and their whole life is in the last lines.
    let text = tail(64 << 10)
        .filter(|text| text.contains(&format!("{slot}: {JOB_STARTS}{job}\n")))
        .or_else(|| tail(4 << 20))?;
    cause_in(&text, slot, job)
}

fn cause_in(log: &str, slot: &str, job: &str) -> Option<&'static str> {
    let prefix = format!(" {slot}: ");
    let message = |line| {
        let of_machine = || OF_THE_MACHINE.iter().any(|phrase| str::contains(line, phrase)).then_some(line);
        str::split_once(line, &prefix).map(|(_, message)| message).or_else(of_machine)
    };
    let lines: Vec<&str> = log.lines().filter_map(message).collect();
    let first = lines.iter().rposition(|line| line.strip_prefix(JOB_STARTS) == Some(job)).map_or(0, |index| index + 1);
    let is_after_it = |line: &&&str| JOB_IS_OVER.iter().any(|phrase| line.contains(phrase));
    let has = |phrase| lines[first..].iter().take_while(|line| !is_after_it(line)).any(|line| line.contains(phrase));
    // A job that ends within its retirement time was not evicted, whoever was waiting for its slot.
    if !has("-> Preempting/") {
        return has("Called deactivate_claim()").then_some(ON_REQUEST);
    }
    Some(CAUSES.iter().find(|(phrase, _)| has(phrase)).map_or(UNKNOWN_CAUSE, |(_, cause)| cause))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LOG: &str = "1 slot1_1: Remote job ID is 4.0\n2 slot1_1: State change: PREEMPT is TRUE\n\
                       2 slot1_1: Changing state and activity: Claimed/Retiring -> Preempting/Vacating\n\
                       3 slot1_1: Remote job ID is 5.0\n4 slot1_10: State change: received VACATE_CLAIM command\n\
                       4 slot1_10: Changing state and activity: Claimed/Busy -> Preempting/Vacating\n\
                       4 slot1_1: State change: preempting claim based on machine rank\n4 Initiating graceful draining.\n\
                       4 slot1_2: Changing state and activity: Claimed/Retiring -> Preempting/Vacating\n\
                       5 slot1_1: Called deactivate_claim_forcibly()\n6 slot1_1: Changing state and activity: Claimed/Busy -> Preempting/Vacating\n";

    #[test]
    fn a_job_gets_no_cause_from_its_neighbours_its_retirement_or_the_end_of_its_claim() {
        assert!(cause_in(LOG, "slot1_1", "4.0").unwrap().contains("PREEMPT"));
        assert_eq!(cause_in(LOG, "slot1_1", "5.0"), None);
        assert!(cause_in(LOG, "slot1_10", "3.0").unwrap().contains("condor_vacate"));
        assert!(cause_in(LOG, "slot1_2", "2.0").unwrap().contains("drain"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_log_cut_anywhere_gives_no_wrong_cause(cut in 0..LOG.find("3 slot").unwrap()) {
            prop_assert_eq!(cause_in(&LOG[cut..], "slot1_1", "5.0"), None);
        }
    }
}
