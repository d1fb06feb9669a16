//! What holds for every comment that slotguard shares with a site.

use crate::scheduler::figures::plain;

/// Whether the site's text survives being written back with more after it. Slurm's tools change quotes, and text that has
/// them is probably JSON, which an addition would break.
pub fn may_be_extended(text: &str) -> bool {
    !text.chars().any(|letter| letter.is_control() || "\"'\\\u{fffd}".contains(letter))
}

/// A job's text, such as a reason with the names of its processes, as one line that cannot pass for a word of slotguard's.
pub fn line(text: &str) -> String {
    plain(text).replace(['{', '}'], "|")
}

pub fn joined<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    texts.into_iter().map(str::trim).filter(|text| !text.is_empty()).collect::<Vec<_>>().join(" ")
}
