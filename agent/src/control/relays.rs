//! When each relay last called, as evidence that the scheduler's ads follow the agent.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use procfs::process::Process;

use crate::sensors::clock;

/// A relay calls each second, and one that has died is started again after five.
pub const RELAY_HEARD_WITHIN: Duration = Duration::from_secs(10);

/// The relays that have called, by process id.
#[derive(Clone, Default)]
pub struct Relays(Arc<Mutex<BTreeMap<i32, Relay>>>);

struct Relay {
    parent: Option<i32>,
    heard_at: Duration,
}

impl Relays {
    /// The relays, without those that have fallen silent.
    fn heard(&self) -> MutexGuard<'_, BTreeMap<i32, Relay>> {
        let (mut relays, now) = (self.0.lock().unwrap_or_else(PoisonError::into_inner), clock::uptime());
        relays.retain(|_, relay| now < relay.heard_at + RELAY_HEARD_WITHIN);
        relays
    }

    /// Notes a call from a process of the scheduler's user.
    pub fn note_call(&self, pid: i32) {
        let heard_at = clock::uptime();
        let new = || Relay {
            parent: Process::new(pid).and_then(|relay| relay.status()).ok().map(|status| status.ppid),
            heard_at,
        };
        self.heard().entry(pid).or_insert_with(new).heard_at = heard_at;
    }

    /// The daemon that has started a relay which has called lately.
    pub fn daemon_of(&self, relay: i32) -> Option<i32> {
        self.heard().get(&relay)?.parent
    }

    /// Whether a child of that daemon has called lately.
    pub fn serve(&self, daemon: i32) -> bool {
        self.heard().values().any(|relay| relay.parent == Some(daemon))
    }
}
