//! What the agent has for evidence that a startd tells it of its jobs, and would evict one.

use std::time::Duration;

use crate::{
    control::Relays,
    model::{Problem, ProblemKind},
};

#[derive(Clone, Debug, Default)]
pub struct Standing {
    pub pid: Option<i32>,
    /// The startd's name, for messages.
    pub name: String,
    /// Whether the startd answered the last question, or why not. `None` before the first.
    pub answer: Option<Result<(), String>>,
    /// The startd's answer is no evidence after this time, by which the next is due.
    pub answer_lasts_until: Duration,
    /// Whether its policy obeyed in the last trial, or why not. `None` before the first.
    pub policy: Option<Result<(), String>>,
    /// The startd's config includes the file of `unrelayed`.
    pub reads_unrelayed: bool,
}

impl Standing {
    pub fn has_a_relay(&self, relays: &Relays) -> bool {
        self.pid.is_some_and(|pid| relays.serve(pid))
    }

    /// Only the first, since each can be the cause of the next.
    pub fn problem(&self, has_a_relay: bool, now: Duration) -> Option<Problem> {
        let name = &self.name;
        let (kind, cause) = match (&self.answer, &self.policy) {
            (None, _) => (ProblemKind::Scheduler, format!("{name} has not answered the agent yet")),
            (Some(Err(cause)), _) => {
                (ProblemKind::Scheduler, format!("the agent cannot ask {name} for its jobs: {cause}"))
            }
            _ if now > self.answer_lasts_until => {
                (ProblemKind::Scheduler, format!("the agent has not heard from {name} lately"))
            }
            _ if !has_a_relay => (ProblemKind::Relay, format!("no relay of {name} calls the agent")),
            (_, None) => (ProblemKind::Policy, format!("the policy of {name} has not been tried yet")),
            (_, Some(Err(cause))) => (ProblemKind::Policy, format!("{name} may not carry out an eviction: {cause}")),
            (Some(Ok(())), Some(Ok(()))) => return None,
        };
        Some(kind.because(cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fresh_answer_a_relay_and_an_obedient_policy_together_are_evidence() {
        let outcomes = [None, Some(Err("refused".into())), Some(Ok(()))];
        let mut healthy = Vec::new();
        for (answer, policy) in outcomes.iter().flat_map(|answer| outcomes.iter().map(move |policy| (answer, policy))) {
            let (answer, policy) = (answer.clone(), policy.clone());
            let standing =
                Standing { answer, policy, answer_lasts_until: Duration::from_secs(60), ..Standing::default() };
            for (has_a_relay, seconds) in [(false, 60), (false, 61), (true, 60), (true, 61)] {
                if standing.problem(has_a_relay, Duration::from_secs(seconds)).is_none() {
                    healthy.push((standing.answer.clone(), standing.policy.clone(), has_a_relay, seconds));
                }
            }
        }
        assert_eq!(healthy, [(Some(Ok(())), Some(Ok(())), true, 60)]);
    }
}
