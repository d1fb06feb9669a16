//! The tables about evictions and the node's policy.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};

use super::storage::{AbsolutePath, LimitName};
use crate::units;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Wrapper {
    pub enabled: bool,
    #[serde(deserialize_with = "units::interval")]
    pub wait: Duration,
    pub fail_closed: bool,
}

impl Default for Wrapper {
    fn default() -> Self {
        Self { enabled: true, wait: Duration::from_secs(5), fail_closed: false }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Eviction {
    #[serde(deserialize_with = "units::interval")]
    pub overdue_after: Duration,
    pub kill_when_overdue: bool,
    /// Between SIGTERM and SIGKILL, for a job that has no scheduler to end it.
    #[serde(deserialize_with = "units::interval")]
    pub grace: Duration,
    /// The longest retirement after a rule's verdict. With `None`, the site's policy alone decides.
    #[serde(deserialize_with = "some_period")]
    pub max_retirement: Option<Duration>,
}

impl Default for Eviction {
    fn default() -> Self {
        Self {
            overdue_after: Duration::from_secs(120),
            kill_when_overdue: false,
            grace: Duration::from_secs(10),
            max_retirement: None,
        }
    }
}

fn some_period<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    units::period(deserializer).map(Some)
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Breaker {
    pub evictions_per_hour: usize,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { evictions_per_hour: 5 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Webhook {
    pub token_file: Option<AbsolutePath>,
    /// Those of the web config's users that may call it. The webhook is off with neither a token nor a user.
    pub users: Vec<String>,
    pub hold: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Journal {
    #[serde(deserialize_with = "journal_size")]
    pub max_size: u64,
}

impl Default for Journal {
    fn default() -> Self {
        Self { max_size: 64 << 20 }
    }
}

fn journal_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    Some(units::size(deserializer)?).filter(|&bytes| bytes >= 64 << 10).ok_or_else(|| Error::custom("is under 64KiB"))
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Class {
    #[serde(deserialize_with = "resource_name")]
    pub name: String,
    pub max: u32,
    /// A ClassAd expression that puts a job in the class whether or not it asks.
    #[serde(default, deserialize_with = "one_line")]
    pub jobs: Option<String>,
}

fn resource_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = LimitName::deserialize(deserializer)?.0;
    match name.as_str() {
        "cpus" | "memory" | "disk" | "swap" | "gpus" => Err(Error::custom("is one of HTCondor's own resources")),
        _ => Ok(name),
    }
}

fn one_line<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let is_balanced = text.matches('(').count() == text.matches(')').count() && text.matches('"').count() % 2 == 0;
    match is_balanced && !text.trim().is_empty() && !text.contains(char::is_control) {
        true => Ok(Some(text)),
        false => Err(Error::custom("must be one line, with its brackets and quotes in pairs")),
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Closing {
    /// 0 never closes the node.
    pub hung_jobs: usize,
    #[serde(deserialize_with = "units::interval")]
    pub reopen_after: Duration,
}

impl Default for Closing {
    fn default() -> Self {
        Self { hung_jobs: 0, reopen_after: Duration::from_secs(3600) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Permits {
    pub allowed: Vec<LimitName>,
}
