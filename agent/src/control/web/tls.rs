//! The web config's `tls_server_config`.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use rustls::{
    NamedGroup, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
    version::{TLS12, TLS13},
};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Section {
    cert: Option<String>,
    cert_file: Option<PathBuf>,
    key: Option<String>,
    key_file: Option<PathBuf>,
    client_ca: Option<String>,
    client_ca_file: Option<PathBuf>,
    client_auth_type: Option<ClientAuth>,
    client_allowed_sans: Option<Vec<String>>,
    min_version: Option<Version>,
    max_version: Option<Version>,
    cipher_suites: Option<Vec<String>>,
    prefer_server_cipher_suites: Option<bool>,
    curve_preferences: Option<Vec<Curve>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum ClientAuth {
    #[serde(rename = "NoClientCert", alias = "")]
    None,
    #[serde(rename = "RequestClientCert")]
    Requested,
    #[serde(rename = "RequireAnyClientCert", alias = "RequireClientCert")]
    Any,
    #[serde(rename = "VerifyClientCertIfGiven")]
    VerifiedIfGiven,
    #[serde(rename = "RequireAndVerifyClientCert")]
    Verified,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Version {
    Tls10,
    Tls11,
    Tls12,
    Tls13,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Curve {
    #[serde(rename = "CurveP256")]
    P256,
    #[serde(rename = "CurveP384")]
    P384,
    #[serde(rename = "CurveP521")]
    P521,
    X25519,
}

#[expect(deprecated, reason = "it lacks only post-quantum key exchange, which would take a far larger C library")]
pub fn crypto_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Reads a file whose name is relative to the web config.
type ReadBeside<'a> = &'a mut dyn FnMut(&Path) -> Result<Vec<u8>>;

/// A PEM text that is given in a file, or else inline.
fn pem(file: &Option<PathBuf>, inline: &Option<String>, read: ReadBeside) -> Result<Option<Vec<u8>>> {
    match file.as_ref().filter(|name| !name.as_os_str().is_empty()) {
        Some(name) => read(name).map(Some),
        None => Ok(inline.clone().filter(|text| !text.is_empty()).map(String::into_bytes)),
    }
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    ensure!(!certificates.is_empty(), "it holds no certificate in PEM form");
    Ok(certificates)
}

impl Section {
    /// `None` if the section is empty.
    pub fn load(self, read: ReadBeside) -> Result<Option<Tls>> {
        if self == Self::default() {
            return Ok(None);
        }
        let chain = pem(&self.cert_file, &self.cert, read)?.context("cert_file is missing")?;
        let key = pem(&self.key_file, &self.key, read)?.context("key_file is missing")?;
        let key = PrivateKeyDer::from_pem_slice(&key).context("key_file holds no unencrypted key in PEM form")?;
        let (least, most) = (self.min_version.unwrap_or(Version::Tls12), self.max_version.unwrap_or(Version::Tls13));
        let versions = [(Version::Tls12, &TLS12), (Version::Tls13, &TLS13)].into_iter();
        let versions: Vec<_> = versions.filter(|(name, _)| (least..=most).contains(name)).map(|(_, it)| it).collect();
        ensure!(!versions.is_empty(), "min_version and max_version allow neither TLS12 nor TLS13");

        let provider = Arc::new(self.provider()?);
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(self.verifier(provider, read)?)
            .with_single_cert(certificates(&chain).context("cert_file")?, key)
            .context("cert_file and key_file cannot be used together")?;
        config.ignore_client_order = self.prefer_server_cipher_suites.unwrap_or(true);
        Ok(Some(Tls { acceptor: Arc::new(config).into(), allowed_names: self.client_allowed_sans }))
    }

    /// As in Go, `cipher_suites` leaves those of TLS 1.3 alone.
    fn provider(&self) -> Result<CryptoProvider> {
        let mut provider = crypto_provider();
        if let Some(names) = self.cipher_suites.as_ref().filter(|names| !names.is_empty()) {
            let is_listed = |name: &str| names.iter().any(|listed| listed == name);
            ensure!(
                provider
                    .cipher_suites
                    .iter()
                    .any(|suite| suite.suite().as_str().is_some_and(|name| is_listed(&name.replace("TLS13", "TLS")))),
                "cipher_suites names none with ECDHE, and with GCM or CHACHA20"
            );
            provider
                .cipher_suites
                .retain(|suite| suite.tls13().is_some() || suite.suite().as_str().is_some_and(is_listed));
        }
        if let Some(curves) = self.curve_preferences.as_ref().filter(|curves| !curves.is_empty()) {
            let name = |curve: &Curve| match curve {
                Curve::P256 => NamedGroup::secp256r1,
                Curve::P384 => NamedGroup::secp384r1,
                Curve::P521 => NamedGroup::secp521r1,
                Curve::X25519 => NamedGroup::X25519,
            };
            let supported = |name| provider.kx_groups.iter().copied().find(|group| group.name() == name);
            provider.kx_groups = curves.iter().map(name).filter_map(supported).collect();
            ensure!(!provider.kx_groups.is_empty(), "curve_preferences needs CurveP256, CurveP384 or X25519");
        }
        Ok(provider)
    }

    fn verifier(&self, provider: Arc<CryptoProvider>, read: ReadBeside) -> Result<Arc<dyn ClientCertVerifier>> {
        let authorities = pem(&self.client_ca_file, &self.client_ca, read)?;
        let policy = self.client_auth_type.unwrap_or(ClientAuth::None);
        if matches!(policy, ClientAuth::None | ClientAuth::Requested) {
            let expects_certificates =
                self.client_allowed_sans.is_some() || (authorities.is_some() && policy == ClientAuth::None);
            ensure!(
                !expects_certificates,
                "client certificates are checked only with client_auth_type: RequireAndVerifyClientCert"
            );
            return Ok(WebPkiClientVerifier::no_client_auth());
        }
        ensure!(policy != ClientAuth::Any, "RequireAnyClientCert would let anyone in; use RequireAndVerifyClientCert");
        let mut roots = RootCertStore::empty();
        for certificate in certificates(&authorities.context("client_ca_file is missing")?).context("client_ca_file")? {
            roots.add(certificate).context("client_ca_file")?;
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
        Ok(if policy == ClientAuth::Verified { verifier } else { verifier.allow_unauthenticated() }.build()?)
    }
}

pub struct Tls {
    acceptor: TlsAcceptor,
    /// With these, a client's certificate must have one of them.
    allowed_names: Option<Vec<String>>,
}

impl Tls {
    pub async fn accept(&self, stream: TcpStream) -> Result<TlsStream<TcpStream>> {
        let stream = self.acceptor.accept(stream).await?;
        if let Some(allowed) = &self.allowed_names {
            let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let names = alternative_names(certificate.context("the client has no certificate")?)?;
            if !names.iter().any(|name| allowed.contains(name)) {
                bail!("client_allowed_sans has none of {names:?}");
            }
        }
        Ok(stream)
    }
}

fn alternative_names(certificate: &[u8]) -> Result<Vec<String>> {
    let (_, certificate) = parse_x509_certificate(certificate)?;
    let text = |name: &GeneralName| match *name {
        GeneralName::DNSName(text) | GeneralName::RFC822Name(text) | GeneralName::URI(text) => Some(text.into()),
        GeneralName::IPAddress(bytes) => {
            let address =
                <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
            address.ok().map(|address| address.to_string())
        }
        _ => None,
    };
    let extension = certificate.subject_alternative_name()?;
    Ok(extension.iter().flat_map(|extension| &extension.value.general_names).filter_map(text).collect())
}
