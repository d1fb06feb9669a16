//! Slurm's command-line tools, and the numbers in the JSON that they print.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use tokio::process::Command;

use crate::{config, scheduler::tools};

/// Where the tools look for their configuration: as Debian and most sites build them, as upstream does, and on a node that
/// gets it from the controller.
const CONFIGS: [&str; 3] = ["/etc/slurm/slurm.conf", "/usr/local/etc/slurm.conf", "/run/slurm/conf/slurm.conf"];
/// A user's defaults in these would change what the tools list, or on which cluster.
const DEFAULTS: [&str; 6] = ["SACCT_", "SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_", "SLURM_CLUSTERS"];

#[derive(Clone)]
pub struct Tools {
    /// Empty for those on `PATH`.
    folder: PathBuf,
}

impl Tools {
    /// `None` where Slurm is turned off or not installed, or where only its client has been and was never configured.
    pub fn find(config: &config::Slurm) -> Option<Self> {
        let is_set_up = || {
            let has_a_config =
                std::env::var_os("SLURM_CONF").is_some() || CONFIGS.iter().any(|file| Path::new(file).exists());
            tools::is_on_path("squeue") && (has_a_config || tools::is_on_path("slurmd"))
        };
        let folder = config.bin.as_ref().map(|folder| folder.0.clone()).or_else(|| is_set_up().then(PathBuf::new));
        folder.filter(|_| config.enabled).map(|folder| Self { folder })
    }

    pub async fn output(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(self.folder.join(program));
        for (name, _) in std::env::vars_os() {
            if DEFAULTS.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
                command.env_remove(name);
            }
        }
        tools::run(command.args(arguments), "").await
    }

    /// The name under which Slurm knows this host, from its configuration alone.
    pub async fn node_name(&self) -> String {
        let aliases = self.output("scontrol", &["show", "aliases"]).await.unwrap_or_default();
        aliases.split_whitespace().next().map_or_else(short_host_name, String::from)
    }
}

pub fn short_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().split('.').next().unwrap_or_default().into()
}

/// A number that Slurm may have left unset.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Number {
    set: bool,
    number: u64,
}

impl Number {
    pub fn get(self) -> Option<u64> {
        self.set.then_some(self.number)
    }

    /// Slurm writes 0 for much that is unset.
    pub fn positive(self) -> Option<u64> {
        self.get().filter(|&number| number > 0)
    }
}
