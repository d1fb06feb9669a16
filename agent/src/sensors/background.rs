//! A reading that may hang, taken off the driver's loop with one call outstanding at most.

use tokio::sync::oneshot::{self, error::TryRecvError};

pub fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> oneshot::Receiver<T> {
    let (sender, receiver) = oneshot::channel();
    tokio::task::spawn_blocking(move || drop(sender.send(work())));
    receiver
}

pub struct Background<T>(Option<oneshot::Receiver<T>>);

impl<T> Default for Background<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> Background<T> {
    /// Does nothing until the last reading has been collected.
    pub fn start(&mut self, read: impl FnOnce() -> T + Send + 'static) {
        if self.0.is_none() {
            self.0 = Some(in_background(read));
        }
    }

    pub fn collect(&mut self) -> Option<T> {
        let outcome = self.0.as_mut()?.try_recv();
        if !matches!(outcome, Err(TryRecvError::Empty)) {
            self.0 = None;
        }
        outcome.ok()
    }
}
