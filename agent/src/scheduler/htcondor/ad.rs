//! One ad, with its values as HTCondor's tools print them in JSON.
//!
//! An attribute that is missing, or is an expression and not a literal, is unknown.

use std::{fs::File, io::Read, os::unix::fs::OpenOptionsExt, path::Path};

use serde_json::Value;

use crate::model::GpuUse;

const LARGEST_FILE_BYTES: u64 = 1 << 20;

/// Names are the same in any case.
#[derive(Default)]
pub struct Ad(pub Vec<(String, Value)>);

impl Ad {
    /// Empty if the file cannot be read. A job may have left a link or a FIFO in its place, or filled it with names, so
    /// `is_wanted` must take only a few.
    pub fn in_file(path: &Path, is_wanted: impl Fn(&str) -> bool) -> Self {
        let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
        let mut bytes = Vec::new();
        let outcome = file.and_then(|file| file.take(LARGEST_FILE_BYTES).read_to_end(&mut bytes));
        outcome.map(|_| Self::of_lines(&String::from_utf8_lossy(&bytes), is_wanted)).unwrap_or_default()
    }

    pub fn of_lines(text: &str, is_wanted: impl Fn(&str) -> bool) -> Self {
        let mut ad = Self::default();
        text.lines().for_each(|line| _ = ad.take_line(line, &is_wanted));
        ad
    }

    /// Takes a line like `Name = value`, if the name is wanted. Returns false if the line is no attribute.
    pub fn take_line(&mut self, line: &str, is_wanted: impl Fn(&str) -> bool) -> bool {
        let is_in_a_name = |byte: u8| byte.is_ascii_alphanumeric() || b"_.".contains(&byte);
        let Some((name, value)) = line.split_once('=') else { return false };
        let name = name.trim_ascii();
        if is_wanted(name) {
            self.0.retain(|(known, _)| !known.eq_ignore_ascii_case(name));
            self.0.push((name.into(), literal(value.trim_ascii())));
        }
        !name.is_empty() && name.bytes().all(is_in_a_name)
    }

    /// The version of the HTCondor that submitted the job. Only later ones name it apart from the ad's own.
    pub fn version(&self) -> Option<Vec<u32>> {
        self.version_in("SubmitVersion").or(self.version_in("CondorVersion"))
    }

    /// The attribute is like `$CondorVersion: 23.9.6 $`.
    pub fn version_in(&self, name: &str) -> Option<Vec<u32>> {
        Some(self.text(name)?.split([' ', '.']).skip(1).map_while(|part| part.parse().ok()).collect())
            .filter(|parts: &Vec<_>| !parts.is_empty())
    }

    /// The schedd turns a default request into a number too, so a request that a default could give is not stated.
    pub fn has_stated_its_disk(&self) -> Option<bool> {
        let request = self.number("RequestDisk")? as f64;
        let usage = self.number("DiskUsage_RAW").or(self.number("DiskUsage"))? as f64;
        let older_default = usage * 1.5 + 3.0;
        let newer_default =
            ((self.number("TransferInputSizeMB").unwrap_or(0) as f64 + 1.0) * 1.25).max(1024.0) * 1024.0;
        let has_newer_default = self.version().is_none_or(|version| version >= vec![25, 2, 1]);
        Some(request > older_default && !(has_newer_default && (request - newer_default).abs() <= 1.0))
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name)?.as_str().filter(|text| !text.starts_with("/Expr(")).map(String::from)
    }

    /// A user's or group's name without its `@domain`.
    pub fn name(&self, name: &str) -> Option<String> {
        self.text(name).map(|text| text.rsplit_once('@').map_or(&*text, |(name, _)| name).to_owned())
    }

    pub fn is(&self, name: &str) -> bool {
        self.get(name) == Some(&Value::Bool(true))
    }

    pub fn real(&self, name: &str) -> Option<f64> {
        self.get(name)?.as_f64().filter(|number| *number >= 0.0)
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.real(name).map(|number| number.ceil() as u64)
    }

    /// `unit` is in bytes.
    pub fn bytes(&self, name: &str, unit: u64) -> Option<u64> {
        self.number(name)?.checked_mul(unit)
    }

    pub fn job_id(&self) -> Option<String> {
        Some(format!("{}.{}", self.number("ClusterId")?, self.number("ProcId")?))
    }

    pub fn program(&self) -> Option<String> {
        Some(Path::new(&self.text("Cmd")?).file_name()?.to_string_lossy().into_owned())
    }

    /// The monitor's average is a sum over the job's GPUs, and has had two names.
    pub fn gpu_use(&self, count: Option<u64>) -> Option<GpuUse> {
        let count = u32::try_from(count?).ok().filter(|&count| count > 0)?;
        let average = self.real("GPUsAverageUsage").or(self.real("GPUsUsage"));
        Some(GpuUse { count, utilization: average.map(|sum| (sum / f64::from(count)).min(1.0)), ..GpuUse::default() })
    }
}

/// In this syntax `\"` is a string's only escape.
fn literal(text: &str) -> Value {
    match text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) if inner.replace("\\\"", "").contains('"') => Value::Null,
        Some(inner) => inner.replace("\\\"", "\"").into(),
        None if text.eq_ignore_ascii_case("true") => true.into(),
        None => text.parse::<f64>().map_or(Value::Null, Value::from),
    }
}
