//! A job's scratch directory: where the config says, or else the one behind its private `/tmp`.

use std::{
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use super::allocation::Allocation;
use crate::{
    config,
    model::Occupancy,
    sensors::{Cgroup, Location, mounts},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub fn of(job: &Allocation, config: &config::Slurm) -> Option<PathBuf> {
    let Some(pattern) = &config.scratch else {
        // Only the host's own table has the mounts of namespaces, and the agent may have a table of its own.
        return behind_private_tmp(
            mounts::of(1).iter().filter(|mount| mount.kind == "nsfs").map(|mount| &*mount.point),
            job.number,
        );
    };
    let (number, user) = (job.number.to_string(), job.identity().owner.as_deref()?);
    Some(pattern.0.to_string_lossy().replace("{id}", &number).replace("{user}", user).into())
}

/// Slurm keeps the job's namespaces mounted at or below `<base>/<job>/.ns`, and its files in `<base>/<job>/.<job>`.
fn behind_private_tmp<'a>(namespaces: impl Iterator<Item = &'a Path>, job: u64) -> Option<PathBuf> {
    let own = namespaces.flat_map(Path::ancestors).find(|path| path.ends_with(format!("{job}/.ns")))?;
    Some(own.with_file_name(format!(".{job}")))
}

/// The folder that holds every job's scratch.
pub fn root(config: &config::Slurm, of_a_job: Option<&Path>) -> Option<PathBuf> {
    match &config.scratch {
        Some(pattern) => pattern.0.ancestors().find(|path| !path.to_string_lossy().contains('{')).map(PathBuf::from),
        None => Some(of_a_job?.parent()?.parent()?.into()),
    }
}

/// Waits while the step lasts, since the site's Prolog or the job itself may make the directory at any time.
pub fn locate(directory: PathBuf, step: &Cgroup, job: Cgroup) -> Vec<Location> {
    let mut pause = FIRST_PAUSE;
    while directory.symlink_metadata().is_err() {
        if step.occupancy() == Occupancy::Removed {
            return Vec::new();
        }
        sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 3 / 2);
    }
    vec![Location::Shared(directory, job)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::slurm::allocation::tests::allocation;

    #[test]
    fn scratch_is_beside_the_jobs_own_namespace_or_where_the_pattern_says() {
        let namespaces = ["/run/netns/7", "/local/17/.ns", "/local/7/.ns", "/local/8/.ns/mnt"].map(Path::new);
        let found = [7, 8, 9].map(|job| behind_private_tmp(namespaces.into_iter(), job));
        assert_eq!(found, [Some("/local/7/.7".into()), Some("/local/8/.8".into()), None]);
        assert_eq!(root(&config::Slurm::default(), found[0].as_deref()), Some("/local".into()));

        let config = config::Config::parse("slurm.scratch = '/scratch/{user}/job.{id}'").unwrap().slurm;
        assert_eq!(of(&allocation(7, serde_json::json!({})), &config), Some("/scratch/ada/job.7".into()));
        assert_eq!(root(&config, None), Some("/scratch".into()));
    }
}
