//! The web config: TLS and passwords for the HTTP port, in the format of Prometheus's exporter-toolkit.

mod digest;
mod passwords;
mod rate_limit;
mod tls;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use axum::http::{HeaderMap, HeaderName};
use serde::Deserialize;
use tracing::{error, info};

use self::{digest::digest, passwords::Passwords, tls::Tls};
pub use self::{rate_limit::RateLimit, tls::crypto_provider};
use crate::config::{self, read_small_file};

/// A key with nothing under it is null, which stands for the default.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Document {
    tls_server_config: Option<tls::Section>,
    http_server_config: Option<HttpSection>,
    basic_auth_users: Option<BTreeMap<String, String>>,
    rate_limit: Option<rate_limit::Section>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HttpSection {
    /// Every client of HTTP/2 also speaks HTTP/1.1, which is all that is served.
    #[serde(rename = "http2")]
    _offers_http2: bool,
    headers: Option<BTreeMap<String, String>>,
}

/// The default asks for nothing.
#[derive(Default)]
pub struct Settings {
    pub tls: Option<Tls>,
    pub passwords: Passwords,
    pub headers: HeaderMap,
    pub rate_limit: Option<RateLimit>,
    file: Option<PathBuf>,
    sources: Sources,
}

/// The files that the settings come from, each with a digest of what it held.
#[derive(Default)]
struct Sources(Vec<(PathBuf, Vec<u8>)>);

impl Sources {
    fn read(&mut self, path: &Path) -> Result<Vec<u8>> {
        read_small_file(path).inspect(|bytes| self.0.push((path.into(), digest(bytes))))
    }

    fn have_changed(&self) -> bool {
        self.0.iter().any(|(path, old)| !read_small_file(path).is_ok_and(|bytes| digest(&bytes) == *old))
    }
}

impl Settings {
    pub fn load(config: &config::Web) -> Result<Self> {
        config.config_file.as_ref().map_or_else(|| Ok(Self::default()), |file| Self::of_file(&file.0))
    }

    fn of_file(path: &Path) -> Result<Self> {
        let mut sources = Sources::default();
        let text = sources.read(path).context("web.config_file")?;
        Self::parse(&text, path, sources).with_context(|| format!("web.config_file: {}", path.display()))
    }

    fn parse(text: &[u8], path: &Path, mut sources: Sources) -> Result<Self> {
        let text = str::from_utf8(text).context("it is not UTF-8")?.trim_start_matches('\u{feff}');
        let document = serde_norway::from_str::<Option<Document>>(text)?.unwrap_or_default();
        let mut read_beside = |name: &Path| sources.read(&path.with_file_name("").join(name));
        let tls = document.tls_server_config.unwrap_or_default().load(&mut read_beside).context("tls_server_config")?;
        let headers = document.http_server_config.and_then(|section| section.headers).unwrap_or_default();
        let header = |(name, value): (String, String)| Ok((HeaderName::try_from(name)?, value.try_into()?));
        Ok(Self {
            tls,
            passwords: Passwords::new(document.basic_auth_users.unwrap_or_default()).context("basic_auth_users")?,
            headers: headers.into_iter().map(header).collect::<Result<_>>().context("http_server_config.headers")?,
            rate_limit: document.rate_limit.unwrap_or_default().limit().context("rate_limit")?,
            file: Some(path.into()),
            sources,
        })
    }
}

/// The settings in force, which follow their files, so that a renewed certificate needs no reload.
#[derive(Default)]
pub struct Web(Mutex<State>);

#[derive(Default)]
struct State {
    settings: Arc<Settings>,
    last_failure: Option<String>,
}

impl Web {
    pub fn set(&self, settings: Settings) {
        *self.0.lock().expect("no holder panics") = State { settings: settings.into(), last_failure: None };
    }

    fn current(&self) -> Arc<Settings> {
        self.0.lock().expect("no holder panics").settings.clone()
    }

    pub fn has_tls(&self) -> bool {
        self.current().tls.is_some()
    }

    /// Reads the files again. While they are not valid, as between a new certificate and its key, the old settings stay.
    pub fn settings(&self) -> Arc<Settings> {
        let old = self.current();
        let Some(file) = old.file.as_ref().filter(|_| old.sources.have_changed()) else { return old };
        // A file that is being written again is empty for a moment, and must not open the port to everyone.
        let is_guarded = |settings: &Settings| [settings.tls.is_some(), settings.passwords.are_required()];
        let new = Settings::of_file(file).and_then(|new| {
            let is_weaker = is_guarded(&old).into_iter().zip(is_guarded(&new)).any(|(was, is)| was && !is);
            ensure!(!is_weaker, "to turn TLS or passwords off takes a reload");
            Ok(new)
        });
        let mut state = self.0.lock().expect("no holder panics");
        match new.map_err(|error| format!("{error:#}")) {
            // A reload has come in between.
            _ if !Arc::ptr_eq(&state.settings, &old) => {}
            Ok(new) => {
                info!("the web config has been read again");
                *state = State { settings: new.into(), last_failure: None };
            }
            Err(cause) if state.last_failure.as_ref() == Some(&cause) => {}
            Err(cause) => {
                error!("the old web config stays: {cause}");
                state.last_failure = Some(cause);
            }
        }
        state.settings.clone()
    }
}

#[cfg(test)]
mod tests;
