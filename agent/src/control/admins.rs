//! Requests that an admin signs on another host. Nodes hold only public keys, and no secret travels, so a node that has been
//! broken into learns nothing with which to order another.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::Write,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use data_encoding::BASE64;
use ring::{
    rand::{SystemRandom, generate},
    signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey},
};
use serde::{Deserialize, Serialize};

use super::protocol::Request;
use crate::config::{Admin, PublicKey};

/// The clocks of two hosts may differ by this many seconds.
const VALID_FOR: u64 = 300;
/// Keeps a signature from passing for one that the key has made for any other purpose.
const PURPOSE: &str = "slotguard admin request 1\n";

/// What travels.
#[derive(Serialize, Deserialize)]
struct Envelope {
    /// A [`Letter`] as JSON, exactly as it was signed.
    letter: String,
    signature: String,
}

#[derive(Serialize, Deserialize)]
struct Letter<R> {
    node: String,
    /// Seconds since the epoch.
    time: u64,
    nonce: [u8; 12],
    request: R,
}

/// An admin's private key. Its file holds the seed.
pub struct Key(Ed25519KeyPair);

fn random<const N: usize>() -> Result<[u8; N]>
where
    [u8; N]: ring::rand::RandomlyConstructable,
{
    Ok(generate(&SystemRandom::new()).ok().context("the system gives no random numbers")?.expose())
}

impl Key {
    /// Never replaces a file.
    pub fn create(path: &Path) -> Result<Self> {
        let write = || -> Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            Ok(writeln!(file, "{}", BASE64.encode(&random::<32>()?))?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Self::read(path)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let cannot_read = || format!("cannot read the admin's key {}", path.display());
        let status = fs::metadata(path).with_context(cannot_read)?;
        ensure!(status.mode() & 0o077 == 0, "others can read the admin's key; run `chmod 600 {}`", path.display());
        let text = fs::read(path).with_context(cannot_read)?;
        let pair =
            BASE64.decode(text.trim_ascii()).ok().and_then(|seed| Ed25519KeyPair::from_seed_unchecked(&seed).ok());
        pair.map(Self).with_context(|| format!("{} is not a key that `slotguard pool key` has made", path.display()))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().into())
    }

    /// The body of a request for that node alone.
    pub fn seal(&self, request: &Request, node: &str, time: u64) -> Result<String> {
        let letter = serde_json::to_string(&Letter { node: node.into(), time, nonce: random()?, request })?;
        let signature = BASE64.encode(self.0.sign(format!("{PURPOSE}{letter}").as_bytes()).as_ref());
        Ok(serde_json::to_string(&Envelope { letter, signature })?)
    }
}

/// A request whose signature is right.
pub struct Signed {
    pub admin: String,
    /// The node that it is meant for, which the caller must check.
    pub node: String,
    pub request: Request,
}

/// A node's side.
#[derive(Default)]
pub struct Admins {
    pub listed: Vec<Admin>,
    /// The time of each request that is still valid, so that none is taken twice.
    taken: BTreeMap<[u8; 12], u64>,
}

impl Admins {
    pub fn open(&mut self, body: &[u8], now: u64) -> Result<Signed> {
        ensure!(!self.listed.is_empty(), "its config has no [[admins]], so it takes no request from another host");
        let Envelope { letter, signature } = serde_json::from_slice(body).context("the request is not signed")?;
        let (signed, signature) =
            (format!("{PURPOSE}{letter}"), BASE64.decode(signature.as_bytes()).unwrap_or_default());
        let has_signed = |admin: &&Admin| {
            UnparsedPublicKey::new(&ED25519, &admin.key.0).verify(signed.as_bytes(), &signature).is_ok()
        };
        let admin = self.listed.iter().find(has_signed).ok_or(anyhow!("its [[admins]] do not have your key"))?;
        let Letter { node, time, nonce, request } =
            serde_json::from_str(&letter).context("it does not know the request")?;
        ensure!(time.abs_diff(now) <= VALID_FOR, "its clock and yours differ by {} s", time.abs_diff(now));
        self.taken.retain(|_, time| time.abs_diff(now) <= VALID_FOR);
        ensure!(self.taken.insert(nonce, time).is_none(), "it has had this very request before");
        Ok(Signed { admin: admin.name.clone(), node, request })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::config::Config;

    #[test]
    fn only_a_fresh_unchanged_request_of_a_listed_admin_is_taken_and_only_once() {
        let folder = tempfile::tempdir().unwrap();
        let [ada, bob] = ["ada", "bob"].map(|name| Key::create(&folder.path().join("keys").join(name)).unwrap());
        let mut admins = Admins::default();
        let sealed = |key: &Key, time| key.seal(&Request::Jobs, "node7", time).unwrap();
        assert!(admins.open(sealed(&ada, 1000).as_bytes(), 1000).is_err());

        admins.listed = Config::parse(&format!("[[admins]]\nname = 'ada'\nkey = '{}'", ada.public())).unwrap().admins;
        let mut outcome = |body: &str| match admins.open(body.as_bytes(), 1000) {
            Ok(signed) => format!("{} to {}", signed.admin, signed.node),
            Err(error) => error.to_string(),
        };
        let body = sealed(&ada, 700);
        for (body, start) in [
            (&*body.replace("node7", "node8"), "its [[admins]] do not"),
            (&sealed(&bob, 1000), "its [[admins]] do not"),
            (&sealed(&ada, 699), "its clock and yours differ by 301 s"),
            (&sealed(&ada, 1301), "its clock"),
            ("{\"command\":\"jobs\"}", "the request is not signed"),
            (&body, "ada to node7"),
            (&body, "it has had this very"),
        ] {
            let outcome = outcome(body);
            assert!(outcome.starts_with(start), "{outcome}");
        }
    }

    #[test]
    fn a_key_is_never_replaced_nor_used_while_others_can_read_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let public = Key::create(&path).unwrap().public();
        assert!(Key::create(&path).is_err() && Key::read(&path).unwrap().public() == public);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
        assert!(Key::read(&path).err().unwrap().to_string().contains("chmod 600"));
    }
}
