//! The table of rules. Each is a file beside this one, with a `RULE`, its `Settings` and a `State` that is a
//! [`Detector`].

// The modules are declared outside the macro, since neither rustfmt nor cargo-mutants looks inside one.
pub mod cpu_overuse;
pub mod crash_loop;
pub mod disk_limit;
pub mod fork_bomb;
pub mod gpu_idle;
pub mod hung;
pub mod io_storm;
pub mod memory_limit;
pub mod spinning;
pub mod stalled;
pub mod task_limit;
pub mod thrashing;

use std::sync::Arc;

use serde::Deserialize;

use super::detector::{Case, Detector, Throttle};
use crate::model::{Action, Check, Limits, Observation, Rule, Verdict};

/// How a rule's verdicts are carried out. [`Detector`] describes each field.
#[derive(Clone, Copy, Default)]
pub struct Traits {
    pub is_urgent: bool,
    pub obeys_breaker: bool,
    pub throttle: Throttle,
}

macro_rules! rules {
    ($($name:ident,)*) => {


        /// Every name that a verdict can have. Of two that are equally hard, the earlier is shown.
        pub const RULES: &[Rule] = &[$($name::RULE,)* Rule::GANG, Rule::ADMIN];

        /// The config's `[rules]`.
        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Rules {
            $(pub $name: $name::Settings,)*
        }

        impl Rules {
            /// Each rule, with the action that it is set to take.
            pub fn actions(&self) -> impl Iterator<Item = (Rule, Action)> + use<> {
                [$(($name::RULE, self.$name.action),)*].into_iter()
            }
        }

        /// What the rules have observed of one job.
        #[derive(Clone, Debug, Default)]
        pub struct History {
            $(pub $name: $name::State,)*
        }

        impl History {
            pub fn observe(&mut self, seen: &Arc<Observation>, rules: &Rules, limits: &Limits) {
                let waiting = seen.awaits_a_permit.then(|| Arc::new(Observation { paused: true, ..**seen }));
                $(
                    let excused = waiting.as_ref().filter(|_| $name::State::IS_ABOUT_PROGRESS);
                    self.$name.observe(excused.unwrap_or(seen), &rules.$name, limits);
                )*
            }

            pub fn census_interval(&self, rules: &Rules, case: &Case) -> Option<f64> {
                [$(self.$name.census_interval(&rules.$name, case),)*].into_iter().flatten().reduce(f64::min)
            }

            pub(super) fn verdicts(&self, rules: &Rules, case: &Case) -> impl Iterator<Item = Verdict> {
                [$(self.$name.judge(&rules.$name, case),)*].into_iter().flatten()
            }

            pub(super) fn checks(&self, rules: &Rules, case: &Case) -> impl Iterator<Item = Check> {
                [$(self.$name.check(&rules.$name, case),)*].into_iter()
            }
        }

        pub fn traits(rule: &Rule) -> Traits {
            $(if *rule == $name::RULE {
                return Traits {
                    is_urgent: $name::State::IS_URGENT,
                    obeys_breaker: $name::State::OBEYS_BREAKER,
                    throttle: $name::State::THROTTLE,
                };
            })*
            Traits::default()
        }
    };
}

rules! {
    fork_bomb,
    disk_limit,
    task_limit,
    memory_limit,
    thrashing,
    io_storm,
    cpu_overuse,
    hung,
    spinning,
    crash_loop,
    stalled,
    gpu_idle,
}
