use globset::{GlobBuilder, GlobMatcher};
use serde::Deserialize;

/// A shell-style pattern in which `*` does not cross a `/`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Glob(GlobMatcher);

impl Glob {
    pub fn matches(&self, text: &str) -> bool {
        self.0.is_match(text)
    }

    pub fn text(&self) -> &str {
        self.0.glob().glob()
    }
}

/// Whether some pattern matches the host's name, with or without its domain.
pub fn names_host(patterns: &[Glob], host: &str) -> bool {
    let names = [host, host.split('.').next().unwrap_or(host)];
    patterns.iter().any(|pattern| names.iter().any(|name| pattern.matches(name)))
}

impl PartialEq for Glob {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl TryFrom<String> for Glob {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // systemd writes `\x2d` in unit names, so a backslash is an ordinary character.
        let glob = GlobBuilder::new(&text).literal_separator(true).backslash_escape(false).build();
        Ok(Self(glob.map_err(|error| error.to_string())?.compile_matcher()))
    }
}
