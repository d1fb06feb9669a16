//! Why the node is not healthy. Health needs evidence, so what is not known yet is a problem too.

use crate::{
    config::Config,
    core::node::Node,
    model::{JobView, Problem, ProblemKind, in_brief},
};

pub fn problems<'a>(node: &Node, config: &Config, running: impl Iterator<Item = &'a JobView>) -> Vec<Problem> {
    let mut problems =
        node.problems.clone().unwrap_or_else(|| vec![ProblemKind::Scheduler.because("the agent is starting")]);
    let down = node.probes.iter().filter(|status| status.failure.is_some()).map(|status| status.probe);
    let down: Vec<_> = down
        .filter(|probe| probe.guards() && !config.probes.disable.contains(probe))
        .map(|probe| probe.name())
        .collect();
    if !down.is_empty() {
        problems.push(ProblemKind::Probe.because(format!("these probes are down: {}", in_brief(&down))));
    }
    let overdue: Vec<_> =
        running.filter(|job| job.eviction_overdue).map(|job| job.identity.id.as_deref().unwrap_or("?")).collect();
    if !overdue.is_empty() {
        problems.push(ProblemKind::Eviction.because(format!("the eviction of job {} is overdue", in_brief(&overdue))));
    }
    problems.sort_by_key(|problem| problem.kind);
    problems
}
