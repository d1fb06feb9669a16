//! `fork_bomb`: a process tree that has multiplied into a limit. The kernel's fork gate finds that moment.

use std::{num::NonZeroU32, sync::Arc};

use bytesize::ByteSize;
use serde::Deserialize;

use crate::{
    model::{Action, Bomb, BombLimit, Check, Limits, Observation, Rule, Verdict},
    policy::{
        detector::{Case, Detector, Throttle},
        streak::UNKNOWN,
    },
};

pub const RULE: Rule = Rule::named("fork_bomb");

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub action: Action,
    /// Convicts by shape alone, and so convicts large recursive scripts too.
    pub swarm: Option<NonZeroU32>,
    pub swarm_per_extra_cpu: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self { action: Action::Hold, swarm: None, swarm_per_extra_cpu: 32 }
    }
}

const ADVICE: &str = "Look for a script or function that starts itself, or a loop in which the children fork too";
/// Seconds after a swarm last grew.
const SUSPICION_LASTS: f64 = 10.0;

/// A large swarm that is still growing. An honest tree looks the same, so this is no verdict.
#[derive(Clone, Debug, Default)]
pub struct State {
    swarm: u32,
    until: Option<f64>,
}

impl State {
    pub fn is_swarming(&self) -> bool {
        self.until.is_some()
    }
}

impl Detector for State {
    type Settings = Settings;

    const IS_URGENT: bool = true;
    const THROTTLE: Throttle = Throttle::Tasks;

    fn observe(&mut self, seen: &Arc<Observation>, _: &Settings, limits: &Limits) {
        let swarm = seen.swarm.unwrap_or(0);
        let has_grown = std::mem::replace(&mut self.swarm, swarm) < swarm;
        let until = if has_grown { Some(seen.at + SUSPICION_LASTS) } else { self.until };
        self.until = until.filter(|&until| swarm >= limits.swarm && seen.at < until);
    }

    fn judge(&self, _: &Settings, case: &Case) -> Option<Verdict> {
        let Case { sample, limits, .. } = case;
        if let Some(bombs) = case.payload_bombs {
            let reason = format!(
                "fork_bomb: {bombs} payloads of this pilot were fork bombs within an hour. \
                 Find whose they were in the pilot's logs."
            );
            return Some(Verdict { rule: RULE, action: limits.on_fork_bomb, reason });
        }
        let shape = sample.shape?;
        let (Bomb { limit, tasks, copies }, generations) = (shape.bomb?, shape.generations);
        let multiplying = format!("multiplying copies of one program, {generations} generations deep");
        let finding = match limit {
            BombLimit::Tasks => {
                // The kernel counts a fork before it refuses it, so its count can be past the limit.
                let [tasks, copies] = [tasks, copies].map(|count| limits.tasks.min(count.into()));
                format!(
                    "the job reached its limit of {tasks} tasks, and {copies} of them were {multiplying}. {ADVICE}; \
                     if the tree is meant, start less of it at once"
                )
            }
            BombLimit::Memory => format!(
                "the job used up its memory{} with {tasks} tasks, and {copies} of them were {multiplying}. {ADVICE}; \
             if the tree is meant, request more memory",
                sample.details.memory_max.map(|bytes| format!(" of {}", ByteSize(bytes))).unwrap_or_default()
            ),
            BombLimit::Swarm => format!(
                "{copies} copies of one program were multiplying at once, {generations} generations deep, among {tasks} \
             tasks; the limit for a {}-CPU job is {} copies. {ADVICE}",
                limits.cpus, limits.swarm
            ),
        };
        Some(Verdict { rule: RULE, action: limits.on_fork_bomb, reason: format!("fork_bomb: {finding}.") })
    }

    fn check(&self, _: &Settings, case: &Case) -> Check {
        let limits = case.limits;
        let copies = case.sample.shape.map(|shape| match shape.bomb {
            Some(bomb) => bomb.copies,
            None if limits.swarm_is_a_bomb => shape.swarm,
            None => shape.brood,
        });
        let trend = if self.is_swarming() && case.sample.shape.is_some_and(|shape| shape.bomb.is_none()) {
            ", growing"
        } else {
            ""
        };
        Check {
            rule: RULE,
            action: limits.on_fork_bomb,
            reading: copies.map_or(UNKNOWN.into(), |copies| format!("{copies} multiplying copies{trend}")),
            threshold: match limits.swarm_is_a_bomb {
                true => limits.swarm.to_string(),
                false => format!("at {} tasks, or out of memory", limits.tasks),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::Config,
        model::{JobSpec, Sample, Shape},
    };

    fn limits() -> Limits {
        crate::core::limits_of(&Config::default(), &JobSpec::default(), Default::default(), 1, false)
    }

    fn judge(sample: &Sample) -> Option<Verdict> {
        State::default().judge(&Settings::default(), &Case::of(sample, &limits()))
    }

    fn reason(limit: Option<BombLimit>) -> Option<String> {
        let bomb = limit.map(|limit| Bomb { limit, tasks: 600, copies: 590 });
        let mut sample = Sample {
            shape: Some(Shape { swarm: 2000, brood: 4000, generations: 9, bomb, payload_bomb: None, waiting_forks: 0 }),
            ..Sample::default()
        };
        sample.details.memory_max = Some(64 << 20);
        judge(&sample).map(|verdict| verdict.reason)
    }

    #[test]
    fn only_a_closed_gate_convicts_and_the_reason_names_the_limit() {
        assert_eq!(reason(None), None);
        assert_eq!(judge(&Sample::default()), None);
        for (limit, part) in [
            (BombLimit::Tasks, "its limit of 600 tasks, and 590 of them"),
            (BombLimit::Memory, "its memory of 64.0 MiB with 600 tasks"),
            (BombLimit::Swarm, "1-CPU job is 132 copies"),
        ] {
            assert!(
                reason(Some(limit)).is_some_and(|text| text.starts_with("fork_bomb: ") && text.contains(part)),
                "{part}"
            );
        }
    }

    #[test]
    fn a_count_past_the_task_limit_is_not_given_as_the_limit() {
        let limit = limits().tasks as u32;
        let bomb = Some(Bomb { limit: BombLimit::Tasks, tasks: limit + 2, copies: limit - 5 });
        let shape = Some(Shape { swarm: 0, brood: 0, generations: 9, bomb, payload_bomb: None, waiting_forks: 0 });
        let reason = judge(&Sample { shape, ..Sample::default() }).unwrap().reason;
        assert!(reason.contains(&format!("its limit of {limit} tasks, and {} of them", limit - 5)), "{reason}");
    }

    #[test]
    fn a_suspicion_ends_when_the_swarm_stops_growing_or_shrinks_away() {
        let mut suspicion = State::default();
        let stands = [(0, 131), (1, 200), (10, 200), (11, 200), (12, 256), (13, 100)].map(|(at, swarm)| {
            suspicion.observe(
                &Arc::new(Observation { at: at.into(), swarm: Some(swarm), ..Observation::default() }),
                &Settings::default(),
                &limits(),
            );
            suspicion.is_swarming()
        });
        assert_eq!(stands, [false, true, true, false, true, false]);
    }
}
