//! A reading that may hang, taken off the engine's loop with one call outstanding at most.

use tokio::sync::oneshot::{self, error::TryRecvError};

pub struct Background<T>(Option<oneshot::Receiver<T>>);

impl<T> Default for Background<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> Background<T> {
    /// Does nothing until the last reading has been collected, as `start_task` does.
    pub fn start(&mut self, read: impl FnOnce() -> T + Send + 'static) {
        if let Some(sender) = self.begin() {
            tokio::task::spawn_blocking(move || drop(sender.send(read())));
        }
    }

    pub fn start_task(&mut self, read: impl Future<Output = T> + Send + 'static) {
        if let Some(sender) = self.begin() {
            tokio::spawn(async move { drop(sender.send(read.await)) });
        }
    }

    fn begin(&mut self) -> Option<oneshot::Sender<T>> {
        self.0.is_none().then(|| {
            let (sender, receiver) = oneshot::channel();
            self.0 = Some(receiver);
            sender
        })
    }

    pub fn collect(&mut self) -> Option<T> {
        let outcome = self.0.as_mut()?.try_recv();
        if !matches!(outcome, Err(TryRecvError::Empty)) {
            self.0 = None;
        }
        outcome.ok()
    }
}
