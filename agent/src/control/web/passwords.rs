//! Basic authentication against bcrypt hashes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use anyhow::{Result, ensure};
use axum::http::{HeaderMap, header::AUTHORIZATION};
use data_encoding::BASE64;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::digest::digest;

/// After a wrong password, the next check waits this many times as long as that one took, so that guesses cannot take a CPU
/// from the jobs.
const REST_AFTER_A_FAILURE: u32 = 4;

pub struct Passwords {
    hashes: BTreeMap<String, String>,
    /// For each user, a digest of the last password that was right. bcrypt is too slow for each scrape.
    accepted: Mutex<BTreeMap<String, Vec<u8>>>,
    checking: Arc<Semaphore>,
}

impl Default for Passwords {
    fn default() -> Self {
        Self { hashes: BTreeMap::new(), accepted: Mutex::default(), checking: Semaphore::new(1).into() }
    }
}

impl Passwords {
    pub fn new(hashes: BTreeMap<String, String>) -> Result<Self> {
        for (user, hash) in &hashes {
            let is_a_hash = hash.parse::<bcrypt::HashParts>().is_ok();
            ensure!(is_a_hash, "the password of {user:?} is no bcrypt hash; `htpasswd -nBC 10 {user}` makes one");
        }
        Ok(Self { hashes, ..Self::default() })
    }

    pub fn are_required(&self) -> bool {
        !self.hashes.is_empty()
    }

    /// The user whose name and right password are in the headers.
    pub async fn user_of(&self, headers: &HeaderMap) -> Option<String> {
        let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let decoded = BASE64.decode(encoded.trim().as_bytes()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
        let colon = decoded.iter().position(|&byte| byte == b':')?;
        let (user, password) = (String::from_utf8(decoded[..colon].into()).ok()?, decoded[colon + 1..].to_vec());
        let digest = digest(&password);
        let accepted = || self.accepted.lock().expect("no holder panics");
        if accepted().get(&user).is_some_and(|known| known.ct_eq(&digest).into()) {
            return Some(user);
        }
        // An unknown user takes as long to refuse as a known one.
        let is_known = self.hashes.contains_key(&user);
        let hash = self.hashes.get(&user).or(self.hashes.values().next())?.clone();
        let turn = self.checking.clone().acquire_owned().await.ok()?;
        let (outcome, answer) = tokio::sync::oneshot::channel();
        tokio::task::spawn_blocking(move || {
            let began = Instant::now();
            let is_right = bcrypt::verify(password, &hash).unwrap_or(false) && is_known;
            let _ = outcome.send(is_right);
            if !is_right {
                std::thread::sleep(began.elapsed() * REST_AFTER_A_FAILURE);
            }
            drop(turn);
        });
        answer.await.ok()?.then(|| {
            accepted().insert(user.clone(), digest);
            user
        })
    }
}
