//! Why a job's CPUs stood idle, as samples of its threads have shown.

use std::{collections::BTreeMap, net::SocketAddr};

use serde::{Deserialize, Serialize};

/// A job can wait for ever new peers and files.
const MOST_TARGETS: usize = 24;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
    strum::EnumCount,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    Sleep,
    Network,
    Lock,
    Pipe,
    Suspended,
    /// A thread waits for a file, a device or memory. The kernel's own figures tell which.
    Storage,
    /// Part of the job works, and has nothing for the other CPUs to do.
    Unused,
    Unknown,
}

impl Cause {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Job ads store these letters, so they never change.
    pub fn letter(self) -> char {
        ['s', 'n', 'l', 'p', 'z', 'f', 'u', '?'][self as usize]
    }
}

/// Whom a wait is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Peer(SocketAddr),
    /// A locked file, by the path that the job knows.
    File(String),
}

/// What has held a job up. A second in which half of its CPUs stood idle counts as half a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holdups {
    pub sampled_seconds: f64,
    pub seconds: BTreeMap<Cause, f64>,
    pub targets: Vec<(Target, f64)>,
}

impl Holdups {
    /// A new target takes the place of the one that has been waited for least.
    pub fn add_target(&mut self, target: Target, seconds: f64) {
        if let Some((_, total)) = self.targets.iter_mut().find(|(known, _)| *known == target) {
            return *total += seconds;
        }
        if self.targets.len() >= MOST_TARGETS {
            self.targets.sort_by(|a, b| b.1.total_cmp(&a.1));
            self.targets.pop();
        }
        self.targets.push((target, seconds));
    }

    pub fn add(&mut self, later: &Self) {
        self.sampled_seconds += later.sampled_seconds;
        later.seconds.iter().for_each(|(&cause, seconds)| *self.seconds.entry(cause).or_default() += seconds);
        later.targets.iter().for_each(|(target, seconds)| self.add_target(target.clone(), *seconds));
    }
}

/// The cause that has kept most of a job's CPUs idle over a time, if that is a quarter of their time or more.
pub fn main_cause(seconds: impl IntoIterator<Item = (Cause, f64)>, of_seconds: f64) -> Option<Cause> {
    let (cause, most) = seconds.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    (most > 0.0 && most >= of_seconds / 4.0).then_some(cause)
}

/// A job's [`Holdups`] as they are shown. Its waits for peers are with its network figures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Idle {
    pub sampled_seconds: f64,
    pub seconds: BTreeMap<Cause, f64>,
    /// The longest wait first.
    pub locks: Vec<LockWait>,
    /// The main cause in the last moments of a running job.
    pub now: Option<Cause>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LockWait {
    pub file: String,
    pub wait_seconds: f64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ever_new_targets_take_no_more_room_and_never_the_place_of_a_long_wait() {
        let (mut holdups, long) = (Holdups::default(), Target::File("long".into()));
        for number in 0..1000 {
            holdups.add_target(long.clone(), 1.0);
            holdups.add_target(Target::File(number.to_string()), 0.5);
        }
        assert_eq!(holdups.targets.len(), MOST_TARGETS);
        assert!(holdups.targets.contains(&(long, 1000.0)));
    }

    #[test]
    fn a_main_cause_has_a_quarter_of_the_time() {
        let seconds = [(Cause::Sleep, 1.0), (Cause::Lock, 2.0)];
        assert_eq!([8.0, 8.1].map(|time| main_cause(seconds, time)), [Some(Cause::Lock), None]);
        assert_eq!(main_cause([(Cause::Sleep, 0.0)], 0.0), None);
    }
}
