//! One run of a job in the accounting database, as `sacct --json` prints it. Only what slotguard reads is named.

use serde::Deserialize;

use super::{identity::job_id, tools::Number};

#[derive(Deserialize)]
pub struct Record {
    pub job_id: u64,
    pub time: Times,
    pub state: State,
    #[serde(default)]
    pub array: Array,
    #[serde(default)]
    pub het: Heterogeneous,
    #[serde(default)]
    pub cluster: String,
    #[serde(default)]
    pub name: String,
    #[serde(default)]
    pub user: String,
    #[serde(default)]
    pub account: String,
    #[serde(default)]
    pub partition: String,
    #[serde(default)]
    pub nodes: String,
    #[serde(default)]
    pub restart_cnt: u64,
    #[serde(default)]
    pub comment: Comments,
    #[serde(default)]
    pub exit_code: Exit,
    #[serde(default)]
    pub required: Required,
    #[serde(default)]
    pub tres: JobTres,
    #[serde(default)]
    pub steps: Vec<Step>,
}

impl Record {
    pub fn has_state(&self, state: &str) -> bool {
        self.state.current.iter().any(|own| own == state)
    }

    pub fn id(&self) -> String {
        job_id(
            self.job_id,
            (Some(self.array.job_id), self.array.task_id.get()),
            (Some(self.het.job_id), self.het.job_offset.get()),
        )
    }
}

/// In seconds. `elapsed` leaves out the time in which the job was suspended.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Times {
    pub start: u64,
    pub end: u64,
    pub elapsed: u64,
    pub suspended: u64,
    pub total: CpuTime,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CpuTime {
    seconds: u64,
    microseconds: u64,
}

impl CpuTime {
    pub fn seconds(&self) -> f64 {
        self.seconds as f64 + self.microseconds as f64 / 1e6
    }
}

#[derive(Deserialize)]
pub struct State {
    pub current: Vec<String>,
    #[serde(default)]
    pub reason: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Array {
    job_id: u64,
    task_id: Number,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Heterogeneous {
    job_id: u64,
    job_offset: Number,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Comments {
    pub system: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Exit {
    pub return_code: Number,
    pub signal: Signal,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Signal {
    pub id: Number,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Required {
    pub memory_per_cpu: Number,
}

/// Memory is in mebibytes.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JobTres {
    pub requested: Amounts,
    pub allocated: Amounts,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Step {
    pub step: StepId,
    pub state: Vec<String>,
    pub nodes: StepNodes,
    pub tasks: Count,
    pub time: StepTimes,
    pub tres: StepTres,
}

impl Step {
    /// `name` is `batch` or `extern`.
    pub fn is(&self, name: &str) -> bool {
        self.step.id.rsplit('.').next() == Some(name)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StepId {
    id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StepNodes {
    pub list: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Count {
    pub count: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StepTimes {
    pub total: CpuTime,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StepTres {
    /// Despite its name, this is what the step's tasks have used: milliseconds of CPU time, and bytes of memory.
    pub requested: Use,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Use {
    pub max: Amounts,
    pub min: Amounts,
    pub total: Amounts,
}

#[derive(Default, Deserialize)]
pub struct Amounts(Vec<Amount>);

#[derive(Deserialize)]
struct Amount {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    name: String,
    /// Negative for what was not measured.
    count: i128,
    #[serde(default)]
    node: String,
}

impl Amounts {
    /// `what` is as Slurm names a trackable resource, such as `cpu` or `gres/gpu`.
    pub fn of(&self, what: &str) -> Option<u64> {
        self.with_its_node(what).map(|(_, count)| count)
    }

    pub fn with_its_node(&self, what: &str) -> Option<(&str, u64)> {
        let (kind, name) = what.split_once('/').unwrap_or((what, ""));
        let amount = self.0.iter().find(|amount| amount.kind == kind && amount.name == name)?;
        Some((&amount.node, i64::try_from(amount.count).ok()?.try_into().ok()?))
    }
}
