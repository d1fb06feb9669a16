//! Jobs that the config names by cgroup path: systemd units, containers.

use std::path::Path;

use super::{interface::Scheduler, local::RUN_PARENT};
use crate::{
    config::{Config, Pattern},
    model::{Abilities, Description, Identity, JobSpec, Request, Scratch, Source, Watch},
    sensors::{Cgroup, CgroupTree},
};

pub struct Patterns {
    patterns: Vec<Pattern>,
    /// However wide a pattern is, a cgroup that holds one of these is no job.
    protected: Vec<String>,
    /// Slurm's cgroups are another scheduler's.
    spares_slurm: bool,
}

impl Patterns {
    pub fn new(patterns: Vec<Pattern>, spares_slurm: bool) -> Self {
        let own = procfs::process::Process::myself().ok().and_then(|process| CgroupTree::path_of(&process));
        let protected = ["/init.scope", super::htcondor::DAEMONS_CGROUP, RUN_PARENT].map(String::from);
        Self { patterns, protected: protected.into_iter().chain(own).collect(), spares_slurm }
    }

    fn matching(&self, path: &str) -> Option<&Pattern> {
        let overlaps = |other: &String| Path::new(other).starts_with(path) || Path::new(path).starts_with(other);
        let is_protected = self.protected.iter().any(|other| other != "/" && overlaps(other))
            || (self.spares_slurm && path.contains(super::slurm::SCOPE));
        self.patterns.iter().find(|pattern| pattern.path.0.matches(path) && !is_protected)
    }
}

impl Scheduler for Patterns {
    fn source(&self) -> Source {
        Source::Pattern
    }

    fn abilities(&self) -> Abilities {
        Abilities { sets_task_limits: true, ..Abilities::default() }
    }

    fn watches(&self) -> Vec<Watch> {
        let watch = |pattern: &Pattern| Watch {
            prefix: pattern.path.literal_prefix().to_owned(),
            level: pattern.path.0.text().matches('/').count(),
            name: None,
            only_jobs: false,
        };
        self.patterns.iter().map(watch).collect()
    }

    fn reconfigure(&mut self, config: &Config) {
        self.patterns = config.patterns.clone();
    }

    fn describe(&self, path: &str, _: Option<&Cgroup>) -> Description {
        let Some(pattern) = self.matching(path) else { return Description::NotAJob };
        let fixed_part = pattern.path.literal_prefix().rfind('/').map_or(0, |slash| slash + 1);
        let id = &path[fixed_part..];
        let scratch = pattern.scratch.as_ref().map(|path| path.0.to_string_lossy().replace("{id}", id));
        Description::Known(JobSpec {
            scratch: scratch.map(|path| Scratch::Path(path.into())),
            identity: Identity {
                id: Some(id.to_owned()),
                global_id: Some(path.to_owned()),
                slot: Some(pattern.name.clone().unwrap_or_else(|| pattern.path.0.text()[1..].to_owned())),
                owner: pattern.owner.clone(),
                source: Source::Pattern,
                ..Identity::default()
            },
            request: Request {
                cpus: pattern.cpus.map(u32::from),
                memory_bytes: pattern.memory,
                tasks: pattern.tasks.map(|tasks| tasks.get().into()),
                disk_bytes: pattern.disk,
                disk_stated: pattern.disk.is_some(),
                layout: None,
            },
            pilot: pattern.pilot,
            ..JobSpec::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Patterns {
        fn owns(&self, path: &str) -> bool {
            self.describe(path, None) != Description::NotAJob
        }
    }

    fn patterns(path: &str) -> Patterns {
        Patterns::new(Config::parse(&format!("[[patterns]]\npath = '{path}'")).unwrap().patterns, true)
    }

    #[test]
    fn a_job_is_named_by_the_part_that_varies() {
        let scheduler = patterns("/sys/fs/cgroup/batch.slice/job-*.service/");
        assert_eq!(
            scheduler.watches(),
            [Watch { prefix: "/batch.slice/job-".into(), level: 2, name: None, only_jobs: false }]
        );
        assert!(!scheduler.owns("/batch.slice/job-1.scope") && !scheduler.owns("/batch.slice/job-1/a.service"));
        let path = "/batch.slice/job-1.service";
        let Description::Known(job) = scheduler.describe(path, None) else { panic!("not identified") };
        assert_eq!(job.identity.id.unwrap(), "job-1.service");
    }

    #[test]
    fn a_wide_pattern_leaves_the_system_alone() {
        assert!(patterns("*/*").owns("/system.slice/batch.service"));
        assert!(!patterns("*/*").owns("/system.slice/condor.service"));
        assert!(!patterns("*/*/*").owns("/system.slice/n1_slurmstepd.scope/job_7"));
        assert!(!patterns("*/*").owns("/slotguard/run-1"));
        assert!(!patterns("*").owns("/system.slice") && !patterns("*").owns("/init.scope"));
    }
}
