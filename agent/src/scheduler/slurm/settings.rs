//! What slotguard needs of `slurm.conf`, and whether the running cluster has it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::tools::Tools;

const TRACKER: &str = "proctrack/cgroup";

/// As `scontrol show config` prints them. What is unset is left out.
#[derive(Clone, Debug)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    pub async fn ask(tools: &Tools) -> Result<Self> {
        Self::parse(&tools.output("scontrol", &["show", "config"]).await.context("slurmctld does not answer")?)
    }

    fn parse(text: &str) -> Result<Self> {
        let pairs =
            text.lines().filter_map(|line| line.split_once(" = ")).map(|(key, value)| (key.trim(), value.trim()));
        let settings = Self(
            pairs.filter(|(_, value)| *value != "(null)").map(|(key, value)| (key.into(), value.into())).collect(),
        );
        ensure!(settings.get("ProctrackType").is_some(), "`scontrol show config` prints no ProctrackType");
        Ok(settings)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn has_cgroups(&self) -> bool {
        self.get("ProctrackType") == Some(TRACKER)
    }

    pub fn has_extern_steps(&self) -> bool {
        self.get("PrologFlags").is_some_and(|flags| flags.split(',').any(|flag| flag == "Contain"))
    }

    pub fn has_accounting(&self) -> bool {
        self.get("AccountingStorageType").is_some_and(|kind| kind.ends_with("slurmdbd"))
    }

    /// The plugin that gives each job its own `/tmp`.
    pub fn private_tmp(&self) -> Option<&str> {
        self.get("NamespaceType").or(self.get("JobContainerType")).filter(|plugin| !plugin.ends_with("none"))
    }

    /// Slurm takes the last line for a key, so each keeps what the site has there. One that is in force is commented out.
    pub fn lines(&self) -> String {
        let flags: Vec<_> =
            self.get("PrologFlags").into_iter().chain((!self.has_extern_steps()).then_some("Contain")).collect();
        let [tracker, contain] =
            [self.has_cgroups(), self.has_extern_steps()].map(|has| if has { "# In force already: " } else { "" });
        format!(
            "# For slotguard, which needs no Prolog, Epilog or TaskProlog. Restart slurmctld and each slurmd afterwards.\n\
             # Each step gets a cgroup. Slurm loses the jobs that run while this changes, so drain the nodes first.\n\
             {tracker}ProctrackType={TRACKER}\n\
             # A job keeps its cgroup on each of its nodes from its start to its end, between its steps too.\n\
             {contain}PrologFlags={}\n",
            flags.join(",")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_cluster_lacks_is_set_and_the_sites_own_flags_stay() {
        let lines = |tracker, flags| {
            let text = Settings::parse(&format!("ProctrackType   = proctrack/{tracker}\nPrologFlags     = {flags}\n"))
                .unwrap()
                .lines();
            text.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(lines("linuxproc", "(null)"), "ProctrackType=proctrack/cgroup PrologFlags=Contain");
        assert_eq!(lines("cgroup", "Alloc,Serial"), "PrologFlags=Alloc,Serial,Contain");
        assert_eq!(lines("cgroup", "Alloc,Contain,X11"), "");
    }
}
