//! Lists the threads of every job, each with its state, its system call and the files that it may be waiting on.
//!
//! Hook: none. The agent runs this over all tasks, which neither wakes nor interrupts any of them.

use core::mem::offset_of;

use aya_ebpf::helpers::generated::bpf_task_pt_regs;
use slotguard_common::{ABSENT, Layout, ListedThread, SEARCHED_DESCRIPTORS, listing_stride, record, thread_flags};

use crate::{
    iterator::Visit,
    jobs::job_of_task,
    kernel::{FREEZING, INTERRUPTIBLE, Struct, Typed, file_in, file_table, layout_field, lists, offset},
    open_files::{self, Wanted},
};

const KERNEL_THREAD: u32 = 0x0020_0000;
const EXITING: u32 = 0x4;
const CODE_OF_32_BITS: u64 = 0x23;

#[inline(always)]
fn read_call(task: Typed, thread: &mut ListedThread) {
    // SAFETY: the helper only gives an address.
    let registers = Typed(unsafe { bpf_task_pt_regs(task.0 as *mut _) } as u64);
    let later = |index: usize| registers.get(layout_field(offset_of!(Layout, waits.regs_arguments) + 4 * index));
    thread.call = registers.get::<i32>(offset!(calls.regs_number)).into();
    thread.arguments = [registers.get(offset!(calls.regs_first_argument)), later(0), later(1), later(2), later(3)];
    let segment = offset!(waits.regs_code_segment);
    if segment != ABSENT && u64::from(registers.get::<u16>(segment)) == CODE_OF_32_BITS {
        thread.flags |= thread_flags::IS_32_BIT;
    }
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn thread_listed(visit: &Visit) -> i32 {
    let task = Typed(visit.task);
    if task.0 == 0 || task.get::<u32>(offset!(task.flags)) & (KERNEL_THREAD | EXITING) != 0 {
        return 0;
    }
    let Some(job) = job_of_task(task) else { return 0 };
    let tasks = job.counters.live.max(0) as u32;
    // Steps of the golden ratio come round evenly, even if every other listing is someone else's.
    let phase = u64::from((visit.listing_number() as u32).wrapping_mul(0x9e37_79b9));
    if phase * u64::from(listing_stride(tasks)) > u32::MAX.into() {
        return 0;
    }
    let is_alone = job.counters.from_birth == 1 && tasks == 1;
    let lookup = task.follow(offset!(calls.task_lookup));
    let is_frozen = task.get::<u64>(offset!(calls.task_job_control)) & FREEZING != 0;
    let mut thread = ListedThread {
        record: record::THREAD,
        state: task.get(offset!(calls.task_state)),
        job: job.id,
        cpu_nanoseconds: task.get(offset!(task.cpu_time)),
        started_at: task.get(offset!(task.start_time)),
        id: task.get(offset!(calls.task_id)),
        process: task.get(offset!(task.tgid)),
        parent: task.follow(offset!(task.parent)).get(offset!(task.tgid)),
        flags: u32::from(is_frozen) * thread_flags::FROZEN + u32::from(lookup.0 != 0) * thread_flags::LOOKS_UP_A_PATH,
        call: 0,
        arguments: [0; 5],
    };
    read_call(task, &mut thread);
    let (table, task, is_asleep) = (file_table(task), task.address(), thread.state & INTERRUPTIBLE != 0);
    let [open, beyond]: [u64; 2] = table.follow(offset!(waits.table_open_bits)).address().get(0);
    let has_more_files = beyond != 0 && table.get::<u32>(offset!(file.table_len)) > SEARCHED_DESCRIPTORS;
    thread.flags |= u32::from(has_more_files) * thread_flags::HAS_MORE_FILES;
    visit.write(&thread);

    if is_asleep && lookup.0 != 0 {
        open_files::list_if_a_fifo(visit, lookup.address());
    } else if is_asleep
        && lists!(calls.with_a_descriptor, thread.call as u32) | lists!(waits.waiting_calls, thread.call as u32)
    {
        let descriptor = thread.arguments[0] as u32;
        open_files::list(visit, file_in(table.address(), descriptor), descriptor, task, Wanted::Any);
    }
    // A process's first thread lists the ends that the process holds, so that a wait for another of the job's own is known.
    let polls = is_asleep && lists!(waits.polling_calls, thread.call as u32);
    if polls || (thread.id == thread.process && !is_alone) {
        // The verifier would go through the loop once for each value that it knows.
        let wanted = if core::hint::black_box(polls) { Wanted::Pollable } else { Wanted::Channels };
        let files = table.follow(offset!(file.table_files)).address();
        for descriptor in 0..SEARCHED_DESCRIPTORS {
            match open >> descriptor {
                0 => break,
                bits if bits & 1 == 0 => {}
                _ => open_files::list(visit, files.follow(8 * descriptor), descriptor, task, wanted),
            }
        }
    }
    0
}
