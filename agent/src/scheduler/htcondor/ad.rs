//! One ad as HTCondor's tools print it in JSON.
//!
//! An attribute that is missing, or is an expression and not a literal, is unknown.

use std::path::Path;

use serde_json::Value;

use crate::model::GpuUse;

/// Names are the same in any case.
#[derive(Default)]
pub struct Ad(pub Vec<(String, Value)>);

impl Ad {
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
        Some(GpuUse { count, utilization: average.map(|sum| (sum / f64::from(count)).min(1.0)), busy_seconds: None })
    }
}
