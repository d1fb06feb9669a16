//! The config file: its types, defaults and errors.

mod files;
mod glob;
mod jobs;
mod listen;
mod node;
mod overrides;
mod peer;
mod placement;
mod pool;
mod resources;
mod storage;

use std::{collections::BTreeSet, num::NonZeroU32, path::Path, time::Duration};

use serde::Deserialize;
use slotguard_common::{MAX_JOBS, MAX_SHARED_VOLUMES};
use strum::VariantArray;

pub use self::{
    files::read_small_file,
    jobs::{Htcondor, Pattern, Pilots, Slurm},
    listen::Listen,
    node::{Breaker, Class, Closing, Eviction, Journal, Permits, Webhook, Wrapper},
    overrides::{JobConfig, Override},
    placement::{FixedSlot, Gang, OnEviction, Placement},
    pool::{Admin, Metrics, Pool, PublicKey, Web},
    resources::{Cpu, Memory, Tasks},
    storage::{CommandLine, Disk, Io, Licence, Mounts, Volume},
};
use crate::{
    model::{Action, Identity, Mode, Probe, Rule, Source},
    policy::Rules,
    units,
};

pub const DEFAULT_PATH: &str = "/etc/slotguard/config.toml";
pub const RUNTIME_DIR: &str = "/run/slotguard";
pub const STATE_DIR: &str = "/var/lib/slotguard";
/// Under `/run`, so that the restart which it waits for ends it.
pub const RESTART_PENDING_FLAG: &str = "/run/slotguard/restart-pending";
pub const CONTROL_SOCKET: &str = "/run/slotguard/control.sock";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub mode: Mode,
    pub listen: Listen,
    #[serde(deserialize_with = "units::interval")]
    pub scrape_interval: Duration,
    pub tasks: Tasks,
    pub placement: Placement,
    pub slots: Vec<FixedSlot>,
    pub gangs: Vec<Gang>,
    pub cpu: Cpu,
    pub memory: Memory,
    pub wrapper: Wrapper,
    pub disk: Disk,
    /// The limits on block I/O for every job.
    pub io: Io,
    /// The limits on block I/O for a job under the `throttle` action.
    pub io_throttle: Io,
    pub mounts: Mounts,
    pub volumes: Vec<Volume>,
    pub licences: Vec<Licence>,
    pub rules: Rules,
    pub overrides: Vec<Override>,
    pub eviction: Eviction,
    pub breaker: Breaker,
    pub webhook: Webhook,
    pub journal: Journal,
    pub classes: Vec<Class>,
    #[serde(rename = "gate")]
    pub closing: Closing,
    #[serde(rename = "claims")]
    pub permits: Permits,
    pub pilots: Pilots,
    pub htcondor: Htcondor,
    pub slurm: Slurm,
    pub patterns: Vec<Pattern>,
    pub probes: Probes,
    pub web: Web,
    pub metrics: Metrics,
    pub admins: Vec<Admin>,
    pub pool: Pool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::Watch,
            listen: Listen::default(),
            scrape_interval: Duration::from_secs(60),
            tasks: Tasks::default(),
            placement: Placement::default(),
            slots: Vec::new(),
            gangs: Vec::new(),
            cpu: Cpu::default(),
            memory: Memory::default(),
            wrapper: Wrapper::default(),
            disk: Disk::default(),
            io: Io::default(),
            io_throttle: Io { write_bandwidth: Some(1 << 20), ..Io::default() },
            mounts: Mounts::default(),
            volumes: Vec::new(),
            licences: Vec::new(),
            rules: Rules::default(),
            overrides: Vec::new(),
            eviction: Eviction::default(),
            breaker: Breaker::default(),
            webhook: Webhook::default(),
            journal: Journal::default(),
            classes: Vec::new(),
            closing: Closing::default(),
            permits: Permits::default(),
            pilots: Pilots::default(),
            htcondor: Htcondor::default(),
            slurm: Slurm::default(),
            patterns: Vec::new(),
            probes: Probes::default(),
            web: Web::default(),
            metrics: Metrics::default(),
            admins: Vec::new(),
            pool: Pool::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Probes {
    pub disable: Vec<Probe>,
    pub max_jobs: NonZeroU32,
    /// A module cannot be unloaded while its own functions are hooked.
    pub general_io_hooks: bool,
    /// The mean time between two samples of the probes' CPU time. Zero takes none.
    #[serde(deserialize_with = "units::delay")]
    pub timed_every: Duration,
}

impl Default for Probes {
    fn default() -> Self {
        Self {
            disable: Vec::new(),
            max_jobs: const { NonZeroU32::new(MAX_JOBS).unwrap() },
            general_io_hooks: false,
            timed_every: Duration::from_secs(60),
        }
    }
}

impl Config {
    /// The job's settings, with the first override that matches it.
    pub fn for_job(&self, job: &Identity) -> JobConfig<'_> {
        self.overrides.iter().find_map(|entry| entry.for_job(job)).unwrap_or(JobConfig {
            mode: None,
            tasks: &self.tasks,
            cpu: &self.cpu,
            memory: &self.memory,
            io: &self.io,
            rules: &self.rules,
            may_manage_itself: self.placement.self_managed,
        })
    }

    /// The mode in which the job is judged. `slotguard run` enforces its job whoever owns it.
    pub fn mode_for(&self, job: &Identity) -> Mode {
        self.for_job(job).mode.filter(|_| job.source != Source::Run).unwrap_or(self.mode)
    }

    /// Whether some override puts its jobs in the other mode.
    pub fn has_both_modes(&self) -> bool {
        self.overrides.iter().any(|entry| entry.settings().mode.is_some_and(|mode| mode != self.mode))
    }

    /// The verdicts that the rules are set to give, to any job.
    pub fn expected_verdicts(&self) -> BTreeSet<(Rule, Action, Mode)> {
        let overridden = self.overrides.iter().map(Override::settings).map(|own| (own.rules, own.mode));
        let settings = overridden.chain([(&self.rules, None)]);
        settings
            .flat_map(|(rules, mode)| {
                rules.actions().map(move |(rule, action)| (rule, action, mode.unwrap_or(self.mode)))
            })
            .filter(|(_, action, _)| *action != Action::Off)
            .collect()
    }

    pub fn fixed_slot(&self, job: &Identity) -> Option<&FixedSlot> {
        self.slots.iter().find(|slot| slot.runs(job))
    }

    pub fn gang(&self, job: &Identity) -> Option<&Gang> {
        self.gangs.iter().find(|gang| gang.includes(job))
    }

    /// `is_shared` says that it is a network or FUSE file system.
    pub fn watches_mount(&self, point: &Path, is_shared: bool) -> bool {
        let is_in = |patterns: &[storage::MountPattern]| {
            patterns.iter().any(|pattern| pattern.0.matches(&point.to_string_lossy()))
        };
        let is_named = is_in(&self.mounts.watch) || self.volumes.iter().any(|volume| volume.path.0 == point);
        (is_shared || is_named) && !is_in(&self.mounts.ignore)
    }

    /// Leaves out those that would only cost.
    pub fn wanted_probes(&self, follows_scratch: bool) -> Vec<Probe> {
        let follows_volumes = !self.volumes.is_empty();
        let is_wanted = |probe: &Probe| match probe {
            Probe::Files => follows_scratch || follows_volumes,
            Probe::Mmap => follows_scratch,
            Probe::Growth => follows_volumes,
            Probe::Affinity => self.placement.enabled,
            Probe::Starts => self.htcondor.enabled || self.slurm.enabled,
            _ => true,
        };
        Probe::VARIANTS.iter().copied().filter(is_wanted).collect()
    }

    /// The keys that differ in `new`, and that a running agent cannot take up.
    pub fn needs_restart_for(&self, new: &Self) -> impl Iterator<Item = &'static str> {
        let keys = [
            ("listen", self.listen != new.listen),
            ("probes", self.probes != new.probes),
            ("htcondor", self.htcondor != new.htcondor),
            ("slurm.enabled", self.slurm.enabled != new.slurm.enabled),
            ("slurm.bin", self.slurm.bin != new.slurm.bin),
            ("journal", self.journal != new.journal),
            ("volumes", self.volumes.is_empty() && !new.volumes.is_empty()),
            ("placement.enabled", !self.placement.enabled && new.placement.enabled),
        ];
        keys.into_iter().filter_map(|(key, differs)| differs.then_some(key))
    }

    /// What no single value shows: the top-level key, and what is wrong under it.
    fn conflict(&self) -> Option<(&'static str, String)> {
        if self.volumes.len() > MAX_SHARED_VOLUMES {
            return Some(("volumes", format!("there can be {MAX_SHARED_VOLUMES} at most")));
        }
        if self.overrides.iter().any(Override::names_no_job) {
            return Some(("overrides", "each needs owners, groups or slots".into()));
        }
        if self.pool.cert_file.is_some() != self.pool.key_file.is_some() {
            return Some(("pool", "cert_file and key_file go together".into()));
        }
        if let Some(conflict) = placement::conflict(&self.slots, &self.gangs) {
            return Some(conflict);
        }
        let volumes = self.volumes.iter().map(|volume| ("volumes", &volume.name));
        let mut names = volumes.chain(self.licences.iter().map(|licence| ("licences", &licence.name)));
        let mut seen = BTreeSet::new();
        let (key, name) = names.find(|(_, name)| !seen.insert(*name))?;
        Some((key, format!("two limits are called {:?}", name.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Action;

    #[test]
    fn an_empty_file_and_the_example_give_the_defaults() {
        for text in ["", include_str!("../../../packaging/config.toml")] {
            assert_eq!(Config::parse(text).unwrap(), Config::default());
        }
    }

    /// Finds a table's keys from the error for an unknown key, which lists the known ones.
    fn keys_under(table: &str) -> Vec<String> {
        let complaints = [format!("[{table}]"), format!("[[{table}]]")].map(|header| {
            Config::parse(&format!("{}\nzzz = 1", if table.is_empty() { "" } else { &header })).unwrap_err().to_string()
        });
        let known =
            complaints.iter().find_map(|complaint| Some(complaint.split_once("unknown field `zzz`, expected")?.1));
        let Some(known) = known.filter(|_| table.matches('.').count() == 0 || table.starts_with("rules.")) else {
            return vec![table.into()];
        };
        known
            .split('`')
            .skip(1)
            .step_by(2)
            .flat_map(|key| keys_under(format!("{table}.{key}").trim_start_matches('.')))
            .collect()
    }

    #[test]
    fn the_manual_lists_exactly_the_keys_that_exist() {
        let rows = include_str!("../../../docs/reference/configuration.md")
            .lines()
            .filter_map(|line| line.strip_prefix("| `"));
        let listed = rows.flat_map(|row| row.split(" |").next().unwrap_or_default().split('`').step_by(2));
        let listed: BTreeSet<String> = listed.filter(|key| !key.is_empty()).map(String::from).collect();
        let known: BTreeSet<String> = keys_under("").into_iter().chain(["hosts.names".into()]).collect();
        assert_eq!(listed.symmetric_difference(&known).collect::<Vec<_>>(), [""; 0]);
    }

    #[test]
    fn loading_drops_the_fixed_slots_of_other_hosts() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let slots = "slots = [{ name = 'a', cpus = '0', hosts = ['not this host'] }, { name = 'b', cpus = '1', hosts = ['*'] }]";
        std::fs::write(&file, slots).unwrap();
        let config = Config::load(Some(file.path())).unwrap();
        assert_eq!(config.slots.iter().map(|slot| &*slot.name).collect::<Vec<_>>(), ["b"]);
    }

    #[test]
    fn accepts_a_file_as_windows_saves_it() {
        let config =
            Config::parse("\u{feff}mode = \"enforce\"\r\n[rules.fork_bomb]\r\naction = 'requeue'\r\n").unwrap();
        assert_eq!((config.mode, config.rules.fork_bomb.action), (Mode::Enforce, Action::Requeue));
    }

    #[test]
    fn errors_name_the_line_and_the_key() {
        for (text, start) in [
            ("mode = 'watch'\n[tasks]\nmaxx = 3", "3: tasks.maxx: unknown field `maxx`"),
            ("\n[rules.fork_bomb]\naction = 'kill'", "3: rules.fork_bomb.action: unknown variant `kill`"),
            ("[rules.forkbomb]", "1: rules.forkbomb: unknown field"),
            ("[tasks]\nmax = 0", "2: tasks.max: invalid value"),
            ("scrape_interval = 60", "1: scrape_interval: 60 needs a unit"),
            ("[rules.disk_limit]\nmargin = 10", "2: rules.disk_limit.margin: 10 is not a share"),
            ("[io]\nwrite_bandwidth = '0MiB/s'", "2: io.write_bandwidth: less than 4KiB/s"),
            ("[[volumes]]\nname = 'a-b'\npath = '/a'", "2: volumes[0].name: \"a-b\" must be a letter"),
            ("\n[[volumes]]\nname = 'a'\npath = '/a'\n[[volumes]]\nname = 'A'\npath = '/b'", "2: volumes: two limits"),
            ("listen = 'localhost'", "1: listen: \"localhost\" is not an address"),
            ("rules.hung.after = '10M'", "1: rules.hung.after: \"10M\" is ambiguous"),
            ("[[patterns]]\npath = 'a/*'\n[[patterns]]\npath = 'a/**'", "4: patterns[1].path: `**`"),
            ("[[patterns]]\npath = 'a/*'\nmemory = '2 lots'", "3: patterns[0].memory: \"2 lots\" is not a size"),
        ] {
            let error = Config::parse(text).unwrap_err().to_string();
            assert!(error.starts_with(start), "{text:?} gave {error:?}");
        }
        let syntax = Config::parse("\nmode = enforce").unwrap_err().to_string();
        assert!(syntax.starts_with("2: ") && syntax.contains("mode = enforce"), "{syntax}");
    }
}
