//! The port on loopback, with certificates from `openssl` and with `curl` as the client.

use std::{fs, process::Command};

use axum::{Router, routing::get};
use tempfile::TempDir;

use super::*;
use crate::control::http;

const TLS: &str = "tls_server_config:\n  cert_file: node.crt\n  key_file: node.key\n";
const CLIENTS: &str = "  client_ca_file: ca.crt\n  client_auth_type: RequireAndVerifyClientCert\n";

/// Has an authority, certificates from it for the node, for prometheus and for a stranger, and one from elsewhere.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let script =
        "new() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name \
        -keyout $name.key -out $name.crt \"$@\"; }
        leaf() { new $1 -CA $3.crt -CAkey $3.key -addext subjectAltName=$2 -addext basicConstraints=CA:FALSE; }
        new ca; new other; leaf node IP:127.0.0.1 ca; leaf prometheus DNS:prometheus ca; leaf stranger email:a@b ca
        leaf outsider DNS:prometheus other";
    let output = Command::new("sh").args(["-ec", script]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    folder
}

fn load(folder: &TempDir, text: &str) -> Result<Settings> {
    fs::write(folder.path().join("web.yml"), text).unwrap();
    Settings::of_file(&folder.path().join("web.yml"))
}

/// Gives a function from curl's options and a scheme to the status of the answer, which is 0 if there is none.
fn serving<'a>(folder: &'a TempDir, text: &str) -> impl Fn(&str, &str) -> u16 + use<'a> {
    let (web, listener) = (Arc::new(Web::default()), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    web.set(load(folder, text).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::spawn(move || runtime.block_on(http::serve(listener, web, Router::new().route("/", get("")), 32)));
    move |options, scheme| {
        let script = format!(
            "curl -s --noproxy '*' -o /dev/null -w '%{{http_code}}' --cacert ca.crt {options} {scheme}://{address}/"
        );
        let output = Command::new("sh").args(["-c", &script]).current_dir(folder).output().unwrap();
        String::from_utf8(output.stdout).unwrap().parse().unwrap()
    }
}

fn users(password: &str) -> String {
    format!("basic_auth_users:\n  prometheus: {}\n", bcrypt::hash(password, 4).unwrap().replace("$2b$", "$2y$"))
}

#[test]
fn only_a_listed_name_from_the_right_authority_gets_in() {
    let folder = folder();
    let of_each = |text: &str| {
        let status = serving(&folder, text);
        assert_eq!([status("", "http"), status("", "https")], [0; 2]);
        ["prometheus", "stranger", "outsider"]
            .map(|name| status(&format!("--cert {name}.crt --key {name}.key"), "https"))
    };
    assert_eq!(of_each(&format!("{TLS}{CLIENTS}")), [200, 200, 0]);
    assert_eq!(of_each(&format!("{TLS}{CLIENTS}  client_allowed_sans: [prometheus]\n")), [200, 0, 0]);
}

#[test]
fn a_password_follows_its_file_and_a_file_that_is_empty_or_broken_opens_nothing() {
    let folder = folder();
    let status = serving(&folder, &format!("{TLS}{}", users("first")));
    let of_each =
        || ["", "-u prometheus:first", "-u prometheus:second", "-u other:first"].map(|user| status(user, "https"));
    for text in ["", "tls_server_config: [", TLS] {
        assert_eq!(of_each(), [401, 200, 401, 401]);
        fs::write(folder.path().join("web.yml"), text).unwrap();
    }
    assert_eq!(of_each(), [401, 200, 401, 401]);
    fs::write(folder.path().join("web.yml"), format!("{TLS}{}", users("second"))).unwrap();
    assert_eq!(of_each(), [401, 401, 200, 401]);
}

#[test]
fn versions_suites_and_the_rate_are_kept_to() {
    let folder = folder();
    let status = serving(&folder, &format!("{TLS}  min_version: TLS13\nrate_limit: {{interval: 1h, burst: 1}}"));
    assert_eq!(["--tls-max 1.2", "", ""].map(|options| status(options, "https")), [0, 200, 429]);
    let status = serving(&folder, &format!("{TLS}  cipher_suites: [TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384]"));
    let with = |suite| status(&format!("--tls-max 1.2 --ciphers ECDHE-ECDSA-{suite}"), "https");
    assert_eq!(["AES256-GCM-SHA384", "AES128-GCM-SHA256"].map(with), [200, 0]);
}

#[test]
fn a_file_works_as_people_save_it_or_the_message_says_why_not() {
    let folder = folder();
    let inline = |name| format!("{:?}", fs::read_to_string(folder.path().join(name)).unwrap());
    let all = format!(
        "{TLS}  client_auth_type: NoClientCert\n  max_version: TLS13\n  prefer_server_cipher_suites: true\n  \
         curve_preferences: [CurveP521, X25519]\nhttp_server_config:\n  http2: true\n  headers:\n    X-Frame-Options: deny\n\
         basic_auth_users:\n"
    );
    let inline = format!("tls_server_config: {{cert: {}, key: {}}}", inline("node.crt"), inline("node.key"));
    for text in [&all, &format!("\u{feff}---\n{all}").replace('\n', "\r\n"), &inline] {
        assert!(load(&folder, text).unwrap().tls.is_some(), "{text}");
    }
    assert!(["", "# nothing\n", "tls_server_config:\n"].iter().all(|text| load(&folder, text).unwrap().tls.is_none()));
    for (text, cause) in [
        ("tls_config: {}", "unknown field `tls_config`"),
        (&TLS.replace("node.key", "absent.key"), "absent.key"),
        (&TLS.replace("node.key", "ca.key"), "cannot be used together"),
        (&TLS.replace("node.crt", "node.key"), "cert_file: it holds no certificate"),
        (&format!("{TLS}  client_ca_file: ca.crt"), "only with client_auth_type"),
        (&format!("{TLS}  client_auth_type: RequireAndVerifyClientCert"), "client_ca_file is missing"),
        (&format!("{TLS}  client_auth_type: RequireAnyClientCert"), "would let anyone in"),
        (&format!("{TLS}  max_version: TLS11"), "allow neither"),
        ("basic_auth_users: {ada: secret}", "no bcrypt hash"),
    ] {
        let error = format!("{:#}", load(&folder, text).err().unwrap());
        assert!(error.contains(cause) && error.contains("web.yml") && !error.contains("secret"), "{error}");
    }
}
