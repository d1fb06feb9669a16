//! `fork_bomb`: a process tree that multiplies, generation after generation.

use super::{Case, UNKNOWN};
use crate::model::{Check, Limits, Rule, Sample, Verdict};

/// Under a tiny cap, a few nested subshells would otherwise pass for a bomb.
const SMALLEST_BROOD: u64 = 8;
const ADVICE: &str = "Look for a script or function that starts itself, or a loop in which the children fork too";

pub fn judge(sample: &Sample, limits: &Limits) -> Option<Verdict> {
    let (shape, peak) = (sample.shape?, sample.forks.peak?);
    let seen = if shape.swarm >= limits.swarm {
        format!(
            "{} copies of one program were multiplying at once, {} generations deep, among {peak} tasks; \
             the limit for a {}-CPU job is {} copies",
            shape.swarm, shape.generations, limits.cpus, limits.swarm
        )
    } else if peak >= limits.tasks && u64::from(shape.brood) >= (limits.tasks / 4).max(SMALLEST_BROOD) {
        format!(
            "the job reached its limit of {} tasks, and {} of them were multiplying copies of one program, \
             {} generations deep",
            limits.tasks, shape.brood, shape.generations
        )
    } else {
        return None;
    };
    Some(Verdict { rule: Rule::ForkBomb, action: limits.on_fork_bomb, reason: format!("fork_bomb: {seen}. {ADVICE}.") })
}

pub fn check(case: &Case) -> Check {
    Check {
        rule: Rule::ForkBomb,
        action: case.limits.on_fork_bomb,
        reading: case.sample.shape.map_or(UNKNOWN.into(), |shape| format!("{} multiplying copies", shape.swarm)),
        threshold: case.limits.swarm.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::Config,
        model::{Forks, JobSpec, Shape},
    };

    fn reason(peak: u64, shape: Option<Shape>) -> Option<String> {
        let sample = Sample { forks: Forks { peak: Some(peak), ..Forks::default() }, shape, ..Sample::default() };
        let limits = Limits { swarm: 100, ..crate::policy::limits(&Config::default(), &JobSpec::default(), 1, false) };
        judge(&sample, &limits).map(|verdict| verdict.reason)
    }

    #[test]
    fn a_swarm_at_its_limit_is_a_bomb() {
        assert_eq!(reason(300, Some(Shape { swarm: 99, brood: 200, generations: 8 })), None);
        let text = reason(300, Some(Shape { swarm: 100, brood: 200, generations: 8 })).unwrap();
        assert!(text.starts_with("fork_bomb: 100 copies") && text.contains("1-CPU job is 100"), "{text}");
    }

    #[test]
    fn at_the_cap_only_a_large_brood_is_a_bomb() {
        let brood = |brood| Some(Shape { swarm: 0, brood, generations: 3 });
        assert!(reason(4096, brood(1024)).unwrap().contains("limit of 4096 tasks"));
        assert_eq!(reason(4096, brood(1023)), None);
        assert_eq!(reason(4095, brood(4000)), None);
    }

    #[test]
    fn an_unknown_shape_is_no_bomb() {
        assert_eq!(reason(4096, None), None);
    }
}
