//! A node's health as the last words of its `Comment`, which any user can read with `sinfo`:
//! `slotguard{0.2.0 enforce http://:9765 1799060989 healthy}`.

use std::fmt;

use anyhow::{Result, ensure};

use super::{comments, tools::Tools};
use crate::{
    config::Listen,
    model::{NodeView, in_one_line},
};

const START: &str = "slotguard{";
const HEALTHY: &str = "healthy";
const UNHEALTHY: &str = "unhealthy: ";
/// Follows the mode of a node on which some override has the other.
const WITH_EXCEPTIONS: char = '*';

#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    pub version: String,
    pub mode: String,
    pub has_both_modes: bool,
    pub listen: Listen,
    pub has_tls: bool,
    /// Seconds since the epoch.
    pub written_at: u64,
    pub problem: Option<String>,
}

impl Health {
    /// `None` if the view is not an agent's answer.
    pub fn of(node: &NodeView, now: u64) -> Option<Self> {
        let agent = node.agent.as_ref()?;
        Some(Self {
            version: agent.version.clone(),
            mode: node.mode.name().into(),
            has_both_modes: node.has_both_modes,
            listen: agent.listen.parse().ok()?,
            has_tls: agent.has_tls,
            written_at: now,
            problem: in_one_line(&node.problems),
        })
    }

    /// Splits a comment into the site's text and slotguard's.
    pub fn in_comment(comment: &str) -> (String, Option<Self>) {
        let parts = comment.split_once(START).and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
        let Some((before, (own, after))) = parts else { return (comment.into(), None) };
        (comments::joined([before, after]), Self::parse(own))
    }

    fn parse(text: &str) -> Option<Self> {
        let [version, mode, address, time, state] = text.splitn(5, ' ').collect::<Vec<_>>()[..] else { return None };
        let (scheme, listen) = address.split_once("://")?;
        Some(Self {
            version: version.into(),
            mode: mode.trim_end_matches(WITH_EXCEPTIONS).into(),
            has_both_modes: mode.ends_with(WITH_EXCEPTIONS),
            listen: listen.parse().ok()?,
            has_tls: scheme == "https",
            written_at: time.parse().ok()?,
            problem: (state != HEALTHY).then(|| state.trim_start_matches(UNHEALTHY).into()),
        })
    }
}

impl fmt::Display for Health {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { version, mode, listen, written_at, .. } = self;
        let exceptions = String::from_iter(self.has_both_modes.then_some(WITH_EXCEPTIONS));
        let scheme = if self.has_tls { "https" } else { "http" };
        let state =
            self.problem.as_ref().map_or(HEALTHY.into(), |problem| format!("{UNHEALTHY}{}", comments::line(problem)));
        write!(formatter, "{START}{version} {mode}{exceptions} {scheme}://{listen} {written_at} {state}}}")
    }
}

/// Puts what `change` makes of slotguard's words in their place, and keeps the site's.
pub async fn update(tools: &Tools, node: &str, change: impl FnOnce(Option<Health>) -> Option<Health>) -> Result<()> {
    // `scontrol show node` would fetch every node. This has a line for each of the node's partitions.
    let answer = tools
        .output("sinfo", &["--local", "--all", "--noheader", "--Node", "--nodes", node, "--Format=Comment:"])
        .await?;
    let mut lines: Vec<_> = answer.lines().collect();
    lines.dedup();
    ensure!(!lines.is_empty(), "the node is in no partition");
    let comment = lines.join("\n");
    let (site, old) = Health::in_comment(if comment == "(null)" { "" } else { &comment });
    let new = change(old.clone());
    if new != old {
        ensure!(
            comments::may_be_extended(&site),
            "the site's own Comment has quotes or several lines, and would not stay as it is"
        );
        let comment = comments::joined([site.as_str(), &new.map(|health| health.to_string()).unwrap_or_default()]);
        tools.output("scontrol", &["update", &format!("NodeName={node}"), &format!("Comment={comment}")]).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn health_comes_back_from_between_the_sites_words_whatever_its_problem_says() {
        let health = |problem: Option<&str>| Health {
            version: "0.2.0".into(),
            mode: "enforce".into(),
            has_both_modes: problem.is_some(),
            listen: "[::]:9765".parse().unwrap(),
            has_tls: problem.is_none(),
            written_at: 7,
            problem: problem.map(String::from),
        };
        for (written, read) in
            [(None, None), (Some("healthy"), Some("healthy")), (Some("job {a}\n is"), Some("job |a|? is"))]
        {
            let comment = format!("rack 7 {} new DIMM", health(written));
            assert_eq!(Health::in_comment(&comment), ("rack 7 new DIMM".into(), Some(health(read))));
        }
        assert_eq!(Health::in_comment("slotguard{cut"), ("slotguard{cut".into(), None));
    }
}
