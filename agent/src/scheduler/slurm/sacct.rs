//! Reads what `sacct --json` prints, one record at a time.

use std::{
    fmt,
    io::{BufReader, Read},
};

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{
    Deserialize,
    de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use super::{record::Record, views};
use crate::model::JobView;

/// Whether the text begins as an answer of one of Slurm's tools does. No job ad has an attribute with such a name.
pub fn begins_a_list(text: &str) -> bool {
    let inside = text.trim_start().strip_prefix('{').map(str::trim_start);
    inside.is_some_and(|rest| {
        ["jobs", "meta", "errors", "warnings"].iter().any(|name| rest.starts_with(&format!("\"{name}\"")))
    })
}

pub fn each_job(input: impl Read, mut visit: impl FnMut(JobView)) -> Result<()> {
    each_record(input, |record| visit(views::of(&record)))
}

/// Several answers may follow each other, as from several clusters.
pub fn each_record(input: impl Read, mut visit: impl FnMut(Record)) -> Result<()> {
    // A job's name is whatever bytes its owner gave it.
    let text = DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(input);
    let mut json = serde_json::Deserializer::from_reader(BufReader::with_capacity(1 << 16, text));
    while json.end().is_err() {
        json.deserialize_map(Answer(&mut visit)).context("it is not the whole of what `sacct --json` prints")?;
    }
    Ok(())
}

struct Answer<'a>(&'a mut dyn FnMut(Record));

#[derive(Deserialize)]
struct Complaint {
    #[serde(default)]
    description: String,
    #[serde(default)]
    error: String,
}

impl<'de> Visitor<'de> for Answer<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object with a list of jobs")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let mut has_jobs = false;
        while let Some(name) = fields.next_key::<String>()? {
            match name.as_str() {
                "jobs" => {
                    fields.next_value_seed(Answer(&mut *self.0))?;
                    has_jobs = true;
                }
                "errors" => {
                    if let Some(Complaint { description, error }) = fields.next_value::<Vec<_>>()?.first() {
                        return Err(A::Error::custom(format!("sacct says: {description} {error}")));
                    }
                }
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        if has_jobs { Ok(()) } else { Err(A::Error::missing_field("jobs")) }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut records: A) -> Result<(), A::Error> {
        while let Some(record) = records.next_element()? {
            self.0(record);
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Answer<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}
