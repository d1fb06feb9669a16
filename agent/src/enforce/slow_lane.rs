//! A thread for writes that can block for seconds, done in the order given.

use std::sync::mpsc;

use tokio::sync::oneshot;

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub struct SlowLane(mpsc::Sender<Work>);

impl SlowLane {
    pub fn start() -> Self {
        let (sender, queue) = mpsc::channel::<Work>();
        std::thread::spawn(move || queue.into_iter().for_each(|work| work()));
        Self(sender)
    }

    pub fn push(&self, work: impl FnOnce() + Send + 'static) {
        self.0.send(Box::new(work)).expect("the thread lives as long as its sender");
    }

    pub async fn drained(&self) {
        let (done, finished) = oneshot::channel::<()>();
        self.push(move || drop(done));
        let _ = finished.await;
    }
}
