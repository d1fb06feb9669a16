//! The tables about scratch directories, block I/O, watched mounts, shared volumes and licences.

use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use serde::Deserialize;

use super::glob::Glob;
use crate::model::IoLimits;
use crate::units;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Disk {
    /// Past this many in one job, its ledger gives way to paced walks.
    pub max_files: NonZeroU32,
    #[serde(deserialize_with = "units::interval")]
    pub check_interval: Duration,
}

impl Default for Disk {
    fn default() -> Self {
        Self { max_files: const { NonZeroU32::new(2_000_000).unwrap() }, check_interval: Duration::from_secs(600) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Io {
    #[serde(deserialize_with = "units::some_bandwidth")]
    pub read_bandwidth: Option<u64>,
    #[serde(deserialize_with = "units::some_bandwidth")]
    pub write_bandwidth: Option<u64>,
    pub read_iops: Option<NonZeroU32>,
    pub write_iops: Option<NonZeroU32>,
}

impl Io {
    pub fn limits(&self) -> IoLimits {
        // The kernel refuses a limit of 1.
        let operations = |limit: Option<NonZeroU32>| limit.map(|limit| limit.get().max(2).into());
        IoLimits {
            read_bytes: self.read_bandwidth,
            write_bytes: self.write_bandwidth,
            reads: operations(self.read_iops),
            writes: operations(self.write_iops),
        }
    }
}

/// Changes to the mounts that are watched by their kind.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mounts {
    pub watch: Vec<MountPattern>,
    pub ignore: Vec<MountPattern>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "AbsolutePath")]
pub struct MountPattern(pub Glob);

impl TryFrom<AbsolutePath> for MountPattern {
    type Error = String;

    fn try_from(AbsolutePath(path): AbsolutePath) -> Result<Self, String> {
        // Without the slash that a shell's completion leaves at the end.
        Glob::try_from(path.components().collect::<PathBuf>().display().to_string()).map(Self)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub name: LimitName,
    pub path: AbsolutePath,
    /// What one unit of the concurrency limit stands for.
    #[serde(default = "a_gibibyte", deserialize_with = "units::positive_size")]
    pub unit: u64,
    #[serde(default, deserialize_with = "units::size")]
    pub margin: u64,
    /// Prints the free bytes, where the central manager does not mount the volume.
    pub free_command: Option<CommandLine>,
}

fn a_gibibyte() -> u64 {
    1 << 30
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Licence {
    pub name: LimitName,
    pub free_command: CommandLine,
}

/// A concurrency limit's name, in lower case as HTCondor keeps it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct LimitName(pub String);

impl TryFrom<String> for LimitName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_word = text.starts_with(|first: char| first.is_ascii_alphabetic())
            && text.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
        is_word
            .then(|| Self(text.to_lowercase()))
            .ok_or_else(|| format!("{text:?} must be a letter followed by letters, digits and underscores"))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct AbsolutePath(pub PathBuf);

impl TryFrom<PathBuf> for AbsolutePath {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        if path.is_absolute() { Ok(Self(path)) } else { Err(format!("{path:?} must start with /")) }
    }
}

/// A program and its arguments. No shell reads them.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct CommandLine {
    pub program: String,
    pub arguments: Vec<String>,
}

impl TryFrom<Vec<String>> for CommandLine {
    type Error = &'static str;

    fn try_from(words: Vec<String>) -> Result<Self, Self::Error> {
        let (program, arguments) =
            words.split_first().ok_or("needs a program, like [\"/usr/local/bin/free-seats\"]")?;
        Ok(Self { program: program.clone(), arguments: arguments.into() })
    }
}
