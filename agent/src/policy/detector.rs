//! What a rule is.

use std::sync::Arc;

use crate::model::{Check, Limits, Observation, Sample, Verdict};

/// All that a rule may know of a job, besides what it has observed.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub sample: &'a Sample,
    pub limits: &'a Limits,
    /// The job is the one that must go from its nearly full volume.
    pub must_make_room: bool,
    /// How many of the job's payloads were bombs in the last hour, if that is too many.
    pub payload_bombs: Option<usize>,
    /// The watched mount on which the job has lately made most operations.
    pub busiest_mount: Option<&'a str>,
}

impl<'a> Case<'a> {
    pub fn of(sample: &'a Sample, limits: &'a Limits) -> Self {
        Self { sample, limits, must_make_room: false, payload_bombs: None, busiest_mount: None }
    }
}

/// What the action `throttle` limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Throttle {
    #[default]
    Nothing,
    /// Limits the job's tasks to those that it had at the verdict.
    Tasks,
    Io,
    /// Limits the job's CPU time to what gives the set rate of operations.
    Operations,
    RequestedCpus,
    HalfACpu,
}

/// One rule's state for one job.
pub trait Detector: Default {
    /// The rule's table under `[rules]`.
    type Settings;

    /// The job does more harm with every second, so it is frozen and gets no retirement time.
    const IS_URGENT: bool = false;
    /// Something outside the job, such as a dead file server, can make it break the rule.
    const OBEYS_BREAKER: bool = false;
    /// The rule looks for a lack of progress, which a wait for a permit explains.
    const IS_ABOUT_PROGRESS: bool = false;
    const THROTTLE: Throttle = Throttle::Nothing;

    fn observe(&mut self, _seen: &Arc<Observation>, _settings: &Self::Settings, _limits: &Limits) {}

    /// The seconds between looks at the job's threads, if it needs them now. They cost too much to take of every job.
    fn census_interval(&self, _settings: &Self::Settings, _case: &Case) -> Option<f64> {
        None
    }

    /// Whether the job breaks the rule now.
    fn judge(&self, settings: &Self::Settings, case: &Case) -> Option<Verdict>;

    /// Where the job stands, for `explain`.
    fn check(&self, settings: &Self::Settings, case: &Case) -> Check;
}
