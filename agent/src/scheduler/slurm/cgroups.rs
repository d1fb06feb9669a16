//! Slurm's cgroups: `<slice>/[<node>_]slurmstepd.scope/<job>/step_<step>/user`, with slurmstepd beside that in `slurm`.
//!
//! `<job>` is `job_<id>`, or from 26.05 the run's SLUID. A job is the `user` cgroups of its steps, and nothing above them.

use procfs::process::Process;

use crate::{
    enforce,
    model::Watch,
    sensors::{Cgroup, CgroupTree},
};

pub const SCOPE: &str = "slurmstepd.scope";
/// Slurm enables only cpuset, cpu and memory.
const CONTROLLERS: [&str; 2] = ["pids", "io"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StepKind {
    Batch,
    /// It lasts as long as the job has the node, and takes in the logins that pam_slurm_adopt hands over.
    Extern,
    Other,
}

/// What the path of a step's `user` cgroup tells.
#[derive(Debug, PartialEq)]
pub struct Step<'a> {
    /// The path of the job's cgroup.
    pub job: &'a str,
    pub kind: StepKind,
}

impl<'a> Step<'a> {
    pub fn at(path: &'a str) -> Option<Self> {
        let (job, step) = path.strip_suffix("/user")?.rsplit_once("/step_")?;
        let kind = match step {
            "batch" => StepKind::Batch,
            "extern" => StepKind::Extern,
            _ => StepKind::Other,
        };
        (!step.contains('/') && name_of_job(job).is_some()).then_some(Self { job, kind })
    }
}

/// What `squeue` can be asked for, from the path of a job's cgroup.
pub fn name_of_job(path: &str) -> Option<&str> {
    let (_, name) = path.rsplit_once('/').filter(|(scope, _)| is_a_scope(scope))?;
    let is_a_sluid = name.len() == 14 && name.starts_with('s') && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    name.strip_prefix("job_").filter(|id| id.parse::<u32>().is_ok()).or(is_a_sluid.then_some(name))
}

/// Users own the cgroups below `user.slice`, and a job can run a Slurm of its own further down, so a scope lies at the top.
fn is_a_scope(path: &str) -> bool {
    matches!(path.split('/').collect::<Vec<_>>()[..], ["", slice, scope] if slice.ends_with(".slice") && scope.ends_with(SCOPE))
}

/// The node's name, if the path of its scope or of a cgroup in that has it.
pub fn node_in(path: &str) -> Option<&str> {
    path.split('/').nth(2)?.strip_suffix(SCOPE)?.strip_suffix('_')
}

/// slurmd makes its scope as it starts.
pub fn scopes(tree: &CgroupTree) -> Vec<String> {
    let slices = tree.children("").into_iter().filter(|(path, _)| path.ends_with(".slice"));
    slices.flat_map(|(slice, _)| tree.children(&slice)).map(|(path, _)| path).filter(|path| is_a_scope(path)).collect()
}

pub fn watch(scope: &str) -> Watch {
    Watch { prefix: format!("{scope}/"), level: 5, name: Some("user"), only_jobs: true }
}

pub fn is_for_logins(path: &str) -> bool {
    let in_a_step = path.rfind("/user").and_then(|end| Step::at(&path[..end + "/user".len()]));
    in_a_step.is_some_and(|step| step.kind == StepKind::Extern)
}

/// Whether an extern step holds more than the `sleep` that slurmstepd keeps there before 25.11.
pub fn has_a_login(step: &Cgroup) -> bool {
    let is_the_placeholder = |pid| {
        // One that has just exited is no login either.
        let status = Process::new(pid).and_then(|process| process.status());
        status.ok().is_none_or(|status| status.ruid == 0 && ["sleep", "slurmstepd"].contains(&&*status.name))
    };
    !step.processes().into_iter().all(is_the_placeholder)
}

pub fn lacks_controllers(step: &Cgroup) -> bool {
    let list = step.read("cgroup.controllers");
    list.is_some_and(|list| CONTROLLERS.iter().any(|wanted| !list.split_whitespace().any(|name| name == *wanted)))
}

/// systemd delegates the scope to Slurm with every controller, so nothing above it is written. It can block.
pub fn enable_controllers(step: &Cgroup) {
    // `doctor` names a controller that the kernel lacks, and the step may have ended.
    CONTROLLERS.iter().for_each(|controller| _ = enforce::cgroup::enable(step, controller));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_user_cgroup_of_a_step_in_a_scope_at_the_top_is_a_jobs() {
        let kind = |path: &str| Step::at(path).map(|step| (name_of_job(step.job).unwrap().to_owned(), step.kind));
        let scope = "/system.slice/n1_slurmstepd.scope";
        assert_eq!(kind(&format!("{scope}/job_7/step_batch/user")), Some(("7".into(), StepKind::Batch)));
        assert_eq!(
            kind("/hpc.slice/slurmstepd.scope/s3M1MBG68B2100/step_0/user"),
            Some(("s3M1MBG68B2100".into(), StepKind::Other))
        );
        for rest in [
            "job_7/step_0/slurm",
            "job_7/step_0",
            "job_7/step_0/user/task_0",
            "system",
            "job_-1/step_0/user",
            "job_7/step_0/user/user",
        ] {
            assert_eq!(kind(&format!("{scope}/{rest}")), None, "{rest}");
        }
        assert_eq!(kind("/user.slice/user-1000.slice/slurmstepd.scope/job_7/step_0/user"), None);
        assert_eq!([node_in(scope), node_in("/system.slice/slurmstepd.scope/job_7")], [Some("n1"), None]);
        assert_eq!(
            ["extern", "batch"].map(|step| is_for_logins(&format!("{scope}/job_7/step_{step}/user/task_0"))),
            [true, false]
        );
    }
}
