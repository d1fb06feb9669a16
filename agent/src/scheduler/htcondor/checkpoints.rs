//! Jobs that exit to have a checkpoint sent, and that their starter then runs again.
//!
//! Before 23.10.1, a starter sends its own files in scratch with the job's, unless the job lists what to send. If a file is gone
//! between the listing and the sending, the job is held. The startd writes `.update.ad.tmp` there and renames it at each update of
//! the collector, and the agent replaces `.update.ad` to add final figures. So slotguard does neither to such a job.

use std::path::{Component, Path};

use super::ad::Ad;
use crate::model::Failed;

const ATTRIBUTES: [&str; 5] = [
    "SuccessCheckpointExitBySignal",
    "SuccessCheckpointExitCode",
    "SuccessCheckpointExitSignal",
    "WantCheckpointSignal",
    "WantFTOnCheckpoint",
];
const FIRST_SAFE_VERSION: [u32; 3] = [23, 10, 1];

/// Whether [`are_taken`] or [`is_one`] needs the attribute.
pub fn is_read(name: &str) -> bool {
    ATTRIBUTES.iter().any(|wanted| wanted.eq_ignore_ascii_case(name))
}

pub fn are_taken(job: &Ad) -> bool {
    job.is("WantFTOnCheckpoint") || job.is("WantCheckpointSignal")
}

/// Whether an exit with that status, as `wait` gives it, may be a checkpoint.
pub fn is_one(job: &Ad, status: u32) -> bool {
    let promised = match job.is("SuccessCheckpointExitBySignal") {
        true => Some(Failed::Signal(job.number("SuccessCheckpointExitSignal"))),
        false => job.number("SuccessCheckpointExitCode").filter(|&code| code != 0).map(Failed::Code),
    };
    are_taken(job) && promised == Failed::with_status(status)
}

/// Whether an update of the collector can make a checkpoint of the slot's job fail.
pub fn can_fail_by_an_update(slot: &Ad) -> bool {
    let is_within_scratch = |name: &str| {
        let mut parts = Path::new(name.trim()).components().filter(|part| *part != Component::CurDir).peekable();
        parts.peek().is_some() && parts.all(|part| matches!(part, Component::Normal(_)))
    };
    let lists_its_files = slot.text("TransferCheckpoint").is_some_and(|list| list.split(',').all(is_within_scratch));
    let is_safe = slot.version_in("CondorVersion").is_some_and(|version| *version >= FIRST_SAFE_VERSION[..]);
    are_taken(slot) && !lists_its_files && !is_safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exit_that_the_job_has_promised_is_a_checkpoint() {
        let (success, code_85, signal_12) = (0, 85 << 8, 12);
        for (lines, promised) in [
            ("", None),
            ("SuccessCheckpointExitCode = 85", None),
            ("WantFTOnCheckpoint = true\nSuccessCheckpointExitCode = 85", Some(code_85)),
            ("WantFTOnCheckpoint = true\nSuccessCheckpointExitCode = 0", Some(success)),
            ("WantCheckpointSignal = true", Some(success)),
            (
                "WantFTOnCheckpoint = true\nSuccessCheckpointExitBySignal = true\nSuccessCheckpointExitSignal = 12",
                Some(signal_12),
            ),
        ] {
            let job = Ad::of_lines(lines, is_read);
            let checkpoints = [success, code_85, 1 << 8, signal_12].into_iter().filter(|&status| is_one(&job, status));
            assert_eq!(Vec::from_iter(checkpoints), Vec::from_iter(promised), "{lines}");
        }
    }

    #[test]
    fn an_update_can_fail_only_a_checkpoint_of_all_scratch_by_an_old_starter() {
        let can_fail = |version: &str, lines: &str| {
            let slot = format!("CondorVersion = \"$CondorVersion: {version} $\"\n{lines}");
            can_fail_by_an_update(&Ad::of_lines(&slot, |_| true))
        };
        let submitted = "WantFTOnCheckpoint = true\nSubmitVersion = \"$CondorVersion: 25.0.1 $\"";
        for (version, expected) in [("23.0.28", true), ("23.9.6", true), ("23.10.1", false), ("24.0.1", false)] {
            assert_eq!((can_fail(version, submitted), can_fail(version, "")), (expected, false), "{version}");
        }
        for (list, expected) in [("state, ./saved/", false), ("state,.", true), ("./", true), ("../dir_7", true)] {
            assert_eq!(
                can_fail("23.9.6", &format!("{submitted}\nTransferCheckpoint = \"{list}\"")),
                expected,
                "{list}"
            );
        }
    }
}
