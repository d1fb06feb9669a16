//! Calls the agent of another host.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use axum::http::StatusCode;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use super::web::crypto_provider;
use crate::config;

const CONNECTED_WITHIN: Duration = Duration::from_secs(5);
const DONE_WITHIN: Duration = Duration::from_secs(17);
const MAX_ANSWER_BYTES: u64 = 64 << 20;

/// Where an agent listens.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    /// `HOST:PORT`.
    pub address: String,
    pub has_tls: bool,
}

#[derive(Clone)]
pub struct Client(ureq::Agent);

fn read(key: &str, path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("{key}: cannot read {}", path.display()))
}

fn certificates(key: &str, path: &Path) -> Result<Vec<Certificate<'static>>> {
    let certificate = |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
    let found: Vec<_> = parse_pem(&read(key, path)?).filter_map(certificate).collect();
    ensure!(!found.is_empty(), "{key}: {} holds no certificate in PEM form", path.display());
    Ok(found)
}

impl Client {
    pub fn new(config: &config::Pool) -> Result<Self> {
        let authorities = match &config.ca_file {
            Some(file) => certificates("pool.ca_file", &file.0)?,
            None => {
                let of_the_system = rustls_native_certs::load_native_certs().certs;
                of_the_system.iter().map(|certificate| Certificate::from_der(certificate).to_owned()).collect()
            }
        };
        let own = config.cert_file.as_ref().zip(config.key_file.as_ref()).map(|(chain, key)| {
            let key = PrivateKey::from_pem(&read("pool.key_file", &key.0)?).context("pool.key_file")?;
            anyhow::Ok(ClientCert::new_with_certs(&certificates("pool.cert_file", &chain.0)?, key))
        });
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crypto_provider().into())
            .root_certs(RootCerts::from(authorities))
            .client_cert(own.transpose()?);
        // Neither a proxy nor a redirection may lead a credential to another host.
        let settings = ureq::Agent::config_builder().tls_config(tls.build()).proxy(None).max_redirects(0);
        let settings = settings.timeout_connect(Some(CONNECTED_WITHIN)).timeout_global(Some(DONE_WITHIN));
        Ok(Self(settings.http_status_as_error(false).build().into()))
    }

    /// Gives the status and the body of the answer.
    pub async fn post(
        &self,
        to: &Endpoint,
        path: &str,
        token: Option<&str>,
        body: String,
    ) -> Result<(StatusCode, Vec<u8>)> {
        let url = format!("{}://{}{path}", if to.has_tls { "https" } else { "http" }, to.address);
        let mut request = self.0.post(&url).content_type("application/json");
        if let Some(token) = token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let exchange = move || {
            let mut answer = request.send(body)?;
            anyhow::Ok((answer.status(), answer.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec()?))
        };
        tokio::task::spawn_blocking(exchange).await?.with_context(|| format!("cannot reach the agent at {url}"))
    }
}
