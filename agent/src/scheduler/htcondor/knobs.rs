//! A startd's settings, as its config files give them.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Context, Result};

use super::daemons::Daemon;
use crate::{enforce::environment::OPEN_MPI, scheduler::tools};

const NAMES: [&str; 16] = [
    "BASE_CGROUP",
    "EXECUTE",
    "STARTD_ADDRESS_FILE",
    "STARTD_HISTORY",
    "STARTD_LOG",
    "ASSIGN_CPU_AFFINITY",
    "ENFORCE_CPU_AFFINITY",
    "STARTD_ENFORCE_DISK_LIMITS",
    "COUNT_HYPERTHREAD_CPUS",
    "DETECTED_CORES",
    "DETECTED_PHYSICAL_CPUS",
    "DOCKER",
    "SLOTGUARD_PUSH",
    "SLOTGUARD_UNRELAYED",
    "STARTER_JOB_ENVIRONMENT",
    "STARTER.STARTER_JOB_ENVIRONMENT",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Knobs {
    values: HashMap<&'static str, String>,
    /// The `EXECUTE` directories of the slots that have their own.
    execute_directories: Vec<String>,
}

/// `condor_config_val`, as that startd or its starters read the config.
pub async fn ask(startd: &Daemon, subsystem: &str, arguments: &[&str]) -> Result<String> {
    let mut command = startd.tool("condor_config_val");
    command.args(["-subsystem", subsystem]);
    let local_name = startd.local_name.iter().filter(|_| subsystem == "STARTD");
    tools::run(command.args(local_name.flat_map(|name| ["-local-name", name])).args(arguments), "").await
}

impl Knobs {
    pub async fn read(startd: &Daemon) -> Result<Self> {
        // Asked for by name, an unset knob is an error and shifts the lines that follow.
        let macros = format!("[{}]", NAMES.map(|name| format!("$({name})")).join("\t"));
        let line = ask(startd, "STARTD", &["-macro", &macros]).await?;
        let values = line.trim().strip_prefix('[').and_then(|line| line.strip_suffix(']'));
        let values = values.with_context(|| format!("condor_config_val answered {line:?}"))?.split('\t');
        let of_slots = ask(startd, "STARTD", &["-dump", "-expand", "^SLOT[0-9]+_EXECUTE$"]).await?;
        let of_slots = of_slots.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(" = "));
        Ok(Self {
            values: NAMES.into_iter().zip(values.map(String::from)).collect(),
            execute_directories: of_slots.map(|(_, directory)| directory.trim().into()).collect(),
        })
    }

    pub fn get(&self, name: &str) -> &str {
        self.values.get(name).map_or("", |value| value.trim())
    }

    /// Some are expressions, so anything but a plain no counts.
    fn is_on(&self, name: &str) -> bool {
        !matches!(self.get(name).to_lowercase().as_str(), "" | "false" | "0")
    }

    /// Whether the startd takes no notice of a cron job's `update:true`.
    pub fn needs_prompts(&self) -> bool {
        self.get("SLOTGUARD_PUSH").contains("--prompt-startd")
    }

    pub fn set_affinity(&self) -> bool {
        self.is_on("ASSIGN_CPU_AFFINITY") || self.is_on("ENFORCE_CPU_AFFINITY")
    }

    /// Whether jobs get the variables that let Open MPI start in a cpuset.
    pub fn give_our_environment(&self) -> bool {
        let lists = ["STARTER.STARTER_JOB_ENVIRONMENT", "STARTER_JOB_ENVIRONMENT"].map(|name| self.get(name));
        lists.into_iter().find(|list| !list.is_empty()).is_some_and(|list| list.contains(OPEN_MPI[0].0))
    }

    /// `None` unless each of the `total` CPUs that the startd has stands for a whole core.
    pub fn threads_per_cpu(&self, total: u64) -> Option<u32> {
        // By "cores" HTCondor means hardware threads.
        let [threads, cores] =
            ["DETECTED_CORES", "DETECTED_PHYSICAL_CPUS"].map(|name| self.get(name).parse::<u32>().ok());
        let counts_cores = !self.is_on("COUNT_HYPERTHREAD_CPUS") && total <= cores?.into();
        threads?.checked_div(cores?).filter(|&each| counts_cores && each > 1)
    }

    /// None where each job gets a logical volume, which takes no space from them.
    pub fn scratch_roots(&self) -> impl Iterator<Item = PathBuf> {
        let directories = self.execute_directories.iter().map(String::as_str).chain([self.get("EXECUTE")]);
        directories.map(PathBuf::from).filter(|path| path.is_absolute() && !self.is_on("STARTD_ENFORCE_DISK_LIMITS"))
    }

    /// The startd's address needs no collector and no name look-up.
    pub fn startd_address(&self) -> Result<String> {
        let path = self.get("STARTD_ADDRESS_FILE");
        let text = std::fs::read_to_string(path).with_context(|| format!("the startd is not running: no {path}"))?;
        Ok(text.lines().next().unwrap_or_default().to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_is_a_core_only_where_the_startd_has_no_more_cpus_than_cores() {
        let threads = |counts_threads: &str, cores: &str, total| {
            let values = [
                ("COUNT_HYPERTHREAD_CPUS", counts_threads),
                ("DETECTED_CORES", "8"),
                ("DETECTED_PHYSICAL_CPUS", cores),
            ];
            Knobs { values: values.map(|(name, value)| (name, value.into())).into(), ..Knobs::default() }
                .threads_per_cpu(total)
        };
        assert_eq!([threads("False", "4", 4), threads("false", "2", 1)], [Some(2), Some(4)]);
        assert_eq!(
            [threads("true", "4", 4), threads("false", "4", 8), threads("false", "8", 8), threads("false", "0", 0)],
            [None; 4]
        );
    }
}
