//! Lists the processes that have called `alarm` or `setitimer` and still wait for it, which `/proc` does not show.
//!
//! Hook: none. The agent runs this over all tasks before it takes a job for deadlocked.

use crate::{
    iterator::Visit,
    kernel::{Address, Struct, offset},
};

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn alarm_listed(visit: &Visit) -> i32 {
    let task = Address(visit.task);
    if task.0 != 0 && task.follow(offset!(alarm.task_signal)).get::<u8>(offset!(alarm.signal_is_set)) != 0 {
        visit.write(&task.get::<u32>(offset!(alarm.task_tgid)));
    }
    0
}
