//! Prometheus's targets, in the form of both file_sd and http_sd.

use std::{collections::BTreeMap, path::Path, process::ExitCode};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    cli::output::print_or_write,
    config::Config,
    control::remote::Endpoint,
    scheduler::{Node, pool},
};

const SCHEME: &str = "__scheme__";

#[derive(Serialize, Deserialize)]
struct Group {
    targets: Vec<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

pub async fn execute(file: Option<&Path>) -> Result<ExitCode> {
    let config = Config::load(None)?;
    let mut targets: Vec<_> = pool::nodes(&config).await?.iter().filter_map(Node::target).collect();
    let old = file.filter(|file| file.is_file()).and_then(|file| std::fs::read(file).ok()).unwrap_or_default();
    let gone = pool::still_expected(&config, &parse(&old), &targets, |target| &target.address).await;
    targets.extend(gone);
    print_or_write(&text(targets)?, file)
}

/// Never an empty list. No label asks for plain HTTP, so that a node cannot make Prometheus send its password in the clear.
pub fn text(mut targets: Vec<Endpoint>) -> Result<String> {
    ensure!(!targets.is_empty(), "none of the scheduler's nodes has slotguard, and pool.expected names none");
    targets.sort_by(|a, b| (a.has_tls, &a.address).cmp(&(b.has_tls, &b.address)));
    targets.dedup();
    let group = |alike: &[Endpoint]| Group {
        targets: alike.iter().map(|target| target.address.clone()).collect(),
        labels: alike[0].has_tls.then(|| (SCHEME.into(), "https".into())).into_iter().collect(),
    };
    let groups: Vec<_> = targets.chunk_by(|a, b| a.has_tls == b.has_tls).map(group).collect();
    Ok(serde_json::to_string_pretty(&groups)? + "\n")
}

fn parse(text: &[u8]) -> Vec<Endpoint> {
    let of_group = |Group { targets, labels }| {
        let has_tls = labels.contains_key(SCHEME);
        targets.into_iter().map(move |address| Endpoint { address, has_tls })
    };
    serde_json::from_slice::<Vec<Group>>(text).unwrap_or_default().into_iter().flat_map(of_group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_grouped_by_scheme_and_never_none() {
        let target = |(name, has_tls)| Endpoint { address: format!("{name}:9765"), has_tls };
        let written = text([("c", true), ("b", false), ("a", true)].map(target).into()).unwrap();
        let expected = serde_json::json!([
            {"targets": ["b:9765"], "labels": {}},
            {"targets": ["a:9765", "c:9765"], "labels": {"__scheme__": "https"}},
        ]);
        assert_eq!(serde_json::from_str::<serde_json::Value>(&written).unwrap(), expected);
        assert_eq!(parse(written.as_bytes()), [("b", false), ("a", true), ("c", true)].map(target));
        assert!(text(Vec::new()).is_err());
    }
}
