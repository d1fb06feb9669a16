//! Sentences for a job's owner, in 80 columns.

use crate::model::printable;

pub const WIDTH: usize = 79;

/// `first` and `rest` are the indents of its lines.
pub fn paragraph(text: &str, first: &str, rest: &str) -> String {
    textwrap::fill(&printable(text), textwrap::Options::new(WIDTH).initial_indent(first).subsequent_indent(rest)) + "\n"
}

/// Joins the parts that are not empty, with a blank line between them.
pub fn page(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

pub fn hours(hours: f64) -> String {
    format!("{hours:.*}", if hours < 10.0 { 2 } else { 0 })
}

/// `1 job` or `2 jobs`.
pub fn jobs(count: u64) -> String {
    match count {
        1 => "1 job".into(),
        count => format!("{count} jobs"),
    }
}

/// The lines of a submit file, set off so that they can be copied.
pub fn submit_lines<'a>(lines: impl IntoIterator<Item = &'a String>) -> String {
    lines.into_iter().map(|line| format!("  {line}\n")).collect()
}
