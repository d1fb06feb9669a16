//! A pilot's payloads, and how far the search for a fork bomb among them has come.

use std::{cmp::Reverse, time::Duration};

use crate::model::{Bomb, Payload};

#[derive(Default)]
pub struct Pilot {
    /// The busiest first.
    pub payloads: Vec<Payload>,
    pub read_at: Duration,
    pub asked_at: Option<Duration>,
    pub stage: Stage,
    /// How often the fork gate has closed in vain since the pilot was last far from its limit.
    pub acquittals: u32,
}

#[derive(Default)]
pub enum Stage {
    #[default]
    Open,
    /// The gate has stopped some payloads, and the evidence is being gathered.
    Closed { since: Duration },
    /// The gate stays closed until the payload is gone, or its remains would be held against the next payload that forks.
    Killing { payload: Box<Payload>, bomb: Bomb, since: Duration, is_journalled: bool },
    /// Watch mode has journalled the bomb. This lasts for as long as copies multiply.
    Told,
    /// No payload accounted for the closed gate, so the pilot is judged as a whole.
    Whole { until: Duration },
}

impl Pilot {
    pub fn has_a_bomb(&self) -> bool {
        matches!(self.stage, Stage::Closed { .. } | Stage::Killing { .. })
    }

    pub fn take_reading(&mut self, at: Duration, mut payloads: Vec<Payload>) {
        payloads.sort_by_key(|payload| Reverse((payload.cpu_seconds.unwrap_or(0.0) * 1e3) as u64));
        self.payloads = payloads;
        self.read_at = at;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    #[test]
    fn the_busiest_payload_comes_first_and_only_a_closed_gate_is_a_bomb() {
        let mut pilot = Pilot::default();
        pilot.take_reading(
            at(1),
            [0.1, 0.3, 0.2].map(|seconds| Payload { cpu_seconds: Some(seconds), ..Payload::default() }).into(),
        );
        assert_eq!(
            pilot.payloads.iter().filter_map(|payload| payload.cpu_seconds).collect::<Vec<_>>(),
            [0.3, 0.2, 0.1]
        );
        assert!(!pilot.has_a_bomb() && Pilot { stage: Stage::Closed { since: at(1) }, ..pilot }.has_a_bomb());
    }
}
