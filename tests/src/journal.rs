//! The agent's journal, as `slotguard history` gives it.

use serde_json::Value;

use crate::shell::{sh, wait_for};

const HISTORY: &str = "slotguard history --json";

pub fn entries(history: &str) -> Vec<Value> {
    let history: Value = serde_json::from_str(history).unwrap();
    history["entries"].as_array().unwrap().clone()
}

fn events_in(history: &str, id: &str, event: &str) -> Vec<Value> {
    entries(history).into_iter().filter(|entry| entry["event"] == event && entry["job"]["id"] == id).collect()
}

pub fn events(id: &str, event: &str) -> Vec<Value> {
    events_in(&sh(HISTORY), id, event)
}

/// How many times a job has ended.
pub fn ends(id: &str) -> usize {
    events(id, "ended").len()
}

/// Gives a job as it was at its last end. `run` runs a command on the job's node, and gives its output.
#[track_caller]
pub fn wait_for_end(run: impl Fn(&str) -> String, id: &str) -> Value {
    wait_for(format!("the end of job {id}"), || Some(events_in(&run(HISTORY), id, "ended").pop()?["job"].take()))
}
