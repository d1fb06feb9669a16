use serde::{Deserialize, Serialize};

/// A reason why a node is not healthy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    pub kind: ProblemKind,
    /// It stays the same while the problem lasts, since each change is sent to the collector at once.
    pub cause: String,
}

/// The kinds are shown in this order. An earlier kind can be the cause of a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ProblemKind {
    /// The scheduler has not answered lately.
    Scheduler,
    /// Nothing carries readings and verdicts into the scheduler's ads.
    Relay,
    /// The scheduler's policy would not carry out an eviction.
    Policy,
    Probe,
    /// Jobs are not held until their limits are in force.
    Starts,
    /// An eviction is overdue.
    Eviction,
}

impl ProblemKind {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn because(self, cause: impl Into<String>) -> Problem {
        Problem { kind: self, cause: cause.into() }
    }
}

/// The causes in one line, or `None` if there are none.
pub fn in_one_line(problems: &[Problem]) -> Option<String> {
    problems.iter().map(|problem| problem.cause.clone()).reduce(|earlier, later| format!("{earlier}; {later}"))
}
