//! A piece of advice, and what it is worth.

use crate::model::{Advice, Topic};

pub const GIBIBYTE: f64 = (1 << 30) as f64;
/// What takes as much of a usual node as one core does, and how many cores go with a GPU.
pub const GIBIBYTES_OF_MEMORY_PER_CORE: f64 = 4.0;
pub const GIBIBYTES_OF_DISK_PER_CORE: f64 = 100.0;
pub const CORES_PER_GPU: f64 = 16.0;
/// For what decides whether the job finishes at all.
pub const VITAL: f64 = f64::INFINITY;

pub struct Suggestion {
    pub advice: Advice,
    /// In cores.
    pub worth: f64,
}

impl Suggestion {
    pub fn in_words(topic: Topic, worth: f64, text: String) -> Self {
        Self { advice: Advice { topic, text, submit: None }, worth }
    }

    /// `sentence` puts the line for the submit file into words.
    pub fn submit(topic: Topic, worth: f64, line: String, sentence: impl FnOnce(&str) -> String) -> Self {
        Self { advice: Advice { topic, text: sentence(&line), submit: Some(line) }, worth }
    }
}
