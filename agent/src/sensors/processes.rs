//! The tree of processes, from `/proc`.

use procfs::process::Process;

/// Those that the process's main thread has started. A process that has gone has none.
pub fn children(pid: i32) -> Vec<i32> {
    let children = Process::new(pid).and_then(|process| process.task_main_thread()?.children());
    children.unwrap_or_default().into_iter().map(|child| child as i32).collect()
}
