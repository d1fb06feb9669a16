//! The config file: its types, defaults and errors.

mod jobs;
mod rules;
mod units;

use std::{
    fs::File,
    io::Read,
    net::SocketAddr,
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

pub use self::{
    jobs::{Htcondor, Pattern, Pilots},
    rules::Rules,
    units::parse_size,
};
use crate::model::{Mode, Probe};

pub const DEFAULT_PATH: &str = "/etc/slotguard/config.toml";
pub const RUNTIME_DIR: &str = "/run/slotguard";
pub const CONTROL_SOCKET: &str = "/run/slotguard/control.sock";
const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub mode: Mode,
    pub listen: SocketAddr,
    #[serde(deserialize_with = "units::interval")]
    pub scrape_interval: Duration,
    pub tasks: Tasks,
    pub placement: Placement,
    pub rules: Rules,
    pub pilots: Pilots,
    pub htcondor: Htcondor,
    pub patterns: Vec<Pattern>,
    pub probes: Probes,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::Watch,
            listen: SocketAddr::from(([127, 0, 0, 1], 9765)),
            scrape_interval: Duration::from_secs(60),
            tasks: Tasks::default(),
            placement: Placement::default(),
            rules: Rules::default(),
            pilots: Pilots::default(),
            htcondor: Htcondor::default(),
            patterns: Vec::new(),
            probes: Probes::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tasks {
    pub max: NonZeroU32,
    pub per_extra_cpu: u32,
}

impl Default for Tasks {
    fn default() -> Self {
        Self { max: const { NonZeroU32::new(4096).unwrap() }, per_extra_cpu: 512 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Placement {
    pub enabled: bool,
}

impl Default for Placement {
    fn default() -> Self {
        Self { enabled: true }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Probes {
    pub disable: Vec<Probe>,
}

impl Config {
    /// Reads the named file, or else the default one if it exists.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let path = match path {
            Some(path) => path.to_owned(),
            None if Path::new(DEFAULT_PATH).try_exists().is_ok_and(|exists| !exists) => return Ok(Self::default()),
            None => PathBuf::from(DEFAULT_PATH),
        };
        let mut text = String::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(text.len() as u64 <= MAX_BYTES, "{} is larger than 1 MiB", path.display());
        Self::parse(&text).map_err(|error| anyhow!("{}:{error}", path.display()))
    }

    /// An error starts with the line number, and names the key.
    pub fn parse(text: &str) -> Result<Self> {
        let line_of = |error: &toml::de::Error| {
            let start = error.span().map_or(0, |span| span.start);
            text.bytes().take(start).filter(|&byte| byte == b'\n').count()
        };
        let document = toml::Deserializer::parse(text).map_err(|error| {
            let line = line_of(&error);
            let source = text.lines().nth(line).unwrap_or_default().trim();
            anyhow!("{}: {}, in {source:.80?}", line + 1, error.message())
        })?;
        serde_path_to_error::deserialize(document)
            .map_err(|error| anyhow!("{}: {}: {}", line_of(error.inner()) + 1, error.path(), error.inner().message()))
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
            ("listen = 'localhost'", "1: listen: invalid socket address"),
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
