//! Each node's figures as one word of a job's `SystemComment`. Every later release must read it.
//!
//! The word is `slotguard1{…}`, with deflated JSON in base64 between the braces, since `sacctmgr` changes quotes.

use data_encoding::BASE64_NOPAD;
use miniz_oxide::{deflate::compress_to_vec, inflate::decompress_to_vec_with_limit};
use serde::{Deserialize, Serialize};

use super::comments;
use crate::{
    model::{Identity, JobView, Request},
    scheduler::figures,
};

const START: &str = "slotguard1{";
const MOST_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub node: String,
    /// How often the job had been requeued before this run.
    pub restarts: u64,
    request: Request,
    cpu_seconds: Option<f64>,
    figures: String,
}

/// One node's view of the job, and how much of the run it covers.
pub struct Measured {
    pub node: String,
    pub job: JobView,
    pub seconds: f64,
    pub is_final: bool,
}

impl Part {
    /// `None` for a job that has not been read.
    pub fn of(job: JobView, node: &str, restarts: u64) -> Option<Self> {
        // The record says which job and run it is.
        let job = JobView { identity: Identity::default(), ..job };
        let figures = if job.is_final_here { figures::encode_in_full(&job, 0) } else { figures::encode(&job, None) }?;
        Some(Self { node: node.into(), restarts, cpu_seconds: job.sample.cpu_seconds, request: job.request, figures })
    }

    pub fn measured(self) -> Option<Measured> {
        let identity = Identity { started_at: Some(0), ..Identity::default() };
        let mut job = JobView { identity, request: self.request, ..JobView::default() };
        let coverage = figures::decode(&self.figures, &mut job)?;
        job.sample.cpu_seconds = self.cpu_seconds.filter(|&seconds| seconds >= 0.0);
        Some(Measured { node: self.node, job, seconds: coverage.seconds, is_final: coverage.is_final })
    }

    pub fn word(&self) -> String {
        let json = serde_json::to_vec(self).expect("figures are plain data");
        format!("{START}{}}}", BASE64_NOPAD.encode(&compress_to_vec(&json, 9)))
    }

    fn in_word(word: &str) -> Option<Self> {
        let deflated = BASE64_NOPAD.decode(word.strip_prefix(START)?.strip_suffix('}')?.as_bytes()).ok()?;
        serde_json::from_slice(&decompress_to_vec_with_limit(&deflated, MOST_BYTES).ok()?).ok()
    }

    pub fn all_in(comment: &str) -> impl Iterator<Item = Self> {
        comment.split(' ').filter_map(Self::in_word)
    }
}

/// The comment with the reason, and with the node's part in place of its last. The words for people come first, since
/// `sacct` cuts a column short. `None` if the comment has them already.
pub fn comment_with(comment: &str, reason: Option<&str>, part: Option<&Part>) -> Option<String> {
    let (parts, words): (Vec<_>, Vec<_>) = comment.split(' ').partition(|word| word.starts_with(START));
    let (text, own) = (words.join(" "), part.map(Part::word));
    let reason = reason.filter(|reason| !text.contains(reason.trim()));
    if reason.is_none() && own.as_ref().is_none_or(|own| parts.contains(&own.as_str())) {
        return None;
    }
    let is_anothers = |word: &&str| Part::in_word(word).zip(part).is_none_or(|(other, own)| other.node != own.node);
    let parts = parts.into_iter().filter(is_anothers).chain(own.as_deref());
    Some(comments::joined([text.as_str()].into_iter().chain(reason).chain(parts)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(node: &str, cpu_seconds: f64) -> Part {
        let mut job = JobView { run_seconds: Some(9.0), is_final_here: true, ..JobView::default() };
        job.sample.cpu_seconds = Some(cpu_seconds);
        Part::of(job, node, 0).unwrap()
    }

    #[test]
    fn a_node_adds_its_reason_and_its_part_once_and_keeps_what_others_have_written() {
        let mut comment = String::from("burst  buffer: stage-out failed");
        for (reason, part) in [(None, part("n1", 1.0)), (Some("why"), part("n2", 2.0)), (Some("why"), part("n1", 3.0))]
        {
            comment = comment_with(&comment, reason, Some(&part)).unwrap();
            assert_eq!(comment_with(&comment, reason, Some(&part)), None);
        }
        assert!(
            comment.starts_with("burst  buffer: stage-out failed why slotguard1{")
                && comments::may_be_extended(&comment)
        );
        let read = Part::all_in(&comment)
            .filter_map(Part::measured)
            .map(|it| (it.node, it.job.sample.cpu_seconds, it.is_final));
        assert_eq!(read.collect::<Vec<_>>(), [("n2".into(), Some(2.0), true), ("n1".into(), Some(3.0), true)]);
    }

    #[test]
    fn a_jobs_text_cannot_pass_for_a_part() {
        let forged = comments::line(&format!("fork_bomb: copies of '{}'", part("n1", 1.0).word()));
        assert!(comments::may_be_extended(&forged) && !forged.contains(START));
        assert!(!comments::may_be_extended(r#"{"ticket": 7}"#));
    }
}
