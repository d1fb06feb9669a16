//! Work that can block, each piece on a thread of its own, and with one of each kind outstanding at most.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, mpsc},
    task::spawn_blocking,
    time::timeout,
};

use crate::{
    core::Input,
    model::{CgroupId, Control, JobKey},
};

/// This limit keeps a burst of quick writes from making a thread for each.
const QUICK_AT_ONCE: usize = 4;
/// Work that takes longer keeps its thread, and gives up its turn.
const QUICK_WITHIN: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    Write(CgroupId, Control),
    CountTraffic(CgroupId),
    Inspect(JobKey),
    Census(JobKey),
    Payloads(JobKey),
    CheckHolders(JobKey),
    Evict(JobKey),
    CountPermits(String),
}

type Done = (Task, Option<Input>);

pub struct Workers {
    outstanding: HashSet<Task>,
    turns: Arc<Semaphore>,
    sender: mpsc::UnboundedSender<Done>,
    done: mpsc::UnboundedReceiver<Done>,
}

impl Default for Workers {
    fn default() -> Self {
        let (sender, done) = mpsc::unbounded_channel();
        Self { outstanding: HashSet::new(), turns: Semaphore::new(QUICK_AT_ONCE).into(), sender, done }
    }
}

impl Workers {
    pub fn is_outstanding(&self, task: &Task) -> bool {
        self.outstanding.contains(task)
    }

    /// Whether a job's limits or its probes wait for any of them.
    pub fn hold_up_limits(&self) -> bool {
        self.outstanding.iter().any(|task| matches!(task, Task::Write(..) | Task::CountTraffic(_) | Task::Inspect(_)))
    }

    /// Does nothing while the same task is outstanding, as [`Self::start_call`] does.
    pub fn start(&mut self, task: Task, work: impl FnOnce() -> Option<Input> + Send + 'static) {
        let is_urgent =
            matches!(task, Task::Write(_, Control::Freeze | Control::Kill | Control::KillOlder | Control::KillPayload));
        let turns = self.turns.clone();
        self.start_call(task, async move {
            let turn = if is_urgent { None } else { turns.acquire().await.ok() };
            let mut thread = spawn_blocking(work);
            if let Ok(outcome) = timeout(QUICK_WITHIN, &mut thread).await {
                return outcome.ok()?;
            }
            drop(turn);
            thread.await.ok()?
        });
    }

    pub fn start_call(&mut self, task: Task, call: impl Future<Output = Option<Input>> + Send + 'static) {
        if self.outstanding.insert(task.clone()) {
            let sender = self.sender.clone();
            tokio::spawn(async move { drop(sender.send((task, call.await))) });
        }
    }

    /// Waits until some have ended, and gives their results. Safe to cancel.
    pub async fn results(&mut self) -> Vec<Input> {
        let mut done = Vec::new();
        self.done.recv_many(&mut done, usize::MAX).await;
        done.iter().for_each(|(task, _)| _ = self.outstanding.remove(task));
        done.into_iter().filter_map(|(_, input)| input).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn writes_that_hang_delay_no_other_and_are_not_begun_twice() {
        let (mut workers, lock) = (Workers::default(), Arc::new(std::sync::RwLock::new(())));
        let write = |cgroup| Task::Write(CgroupId(cgroup), Control::Cpuset);
        let (release, released) = std::sync::mpsc::channel::<()>();
        let (has_lock, locked) = std::sync::mpsc::channel();
        let holder = lock.clone();
        std::thread::spawn(move || (holder.write(), has_lock.send(()), released.recv()).2);
        locked.recv().unwrap();
        for cgroup in (0..20).chain(0..20) {
            let lock = lock.clone();
            workers.start(write(cgroup), move || lock.read().ok().map(|_| Input::Timer));
        }
        workers.start(write(20), || Some(Input::Stop));
        assert!(matches!(workers.results().await[..], [Input::Stop]));
        drop(release);
        let mut results = 0;
        while workers.hold_up_limits() {
            results += workers.results().await.len();
        }
        assert_eq!(results, 20);
    }
}
