//! Workloads that never end.

use std::{
    hint::black_box,
    net::UdpSocket,
    sync::{Barrier, Mutex, atomic::AtomicU32},
    thread,
    time::Duration,
};

use anyhow::Result;
use rustix::{
    mm::{MapFlags, MlockAllFlags, ProtFlags, mlockall, mmap_anonymous},
    thread::futex,
};

pub fn threads(count: usize) -> ! {
    fn compute() -> ! {
        loop {
            black_box(());
        }
    }
    (1..count).for_each(|_| _ = thread::spawn(|| compute()));
    compute()
}

pub fn chain() -> Result<()> {
    slotguard_tests::require_guest();
    std::process::Command::new(std::env::current_exe()?).arg("chain").status()?;
    Ok(())
}

pub fn deadlock(has_a_heartbeat: bool) -> Result<()> {
    if has_a_heartbeat {
        thread::spawn(|| {
            loop {
                println!("alive");
                thread::sleep(Duration::from_secs(1));
            }
        });
    }
    let (locks, both_hold_one) = ([Mutex::new(()), Mutex::new(())], Barrier::new(2));
    let take = |first: usize| {
        let _held = locks[first].lock();
        both_hold_one.wait();
        drop(locks[1 - first].lock());
    };
    thread::scope(|scope| {
        scope.spawn(|| take(0));
        take(1);
    });
    Ok(())
}

pub fn listen() -> Result<()> {
    UdpSocket::bind("127.0.0.1:0")?.recv(&mut [0])?;
    Ok(())
}

pub fn retry() -> Result<()> {
    let path = std::ffi::CString::new("/usr/bin/../lib/..".repeat(40) + "/absent")?;
    while rustix::fs::stat(&*path).is_err() {}
    Ok(())
}

pub fn greed() -> ! {
    slotguard_tests::require_guest();
    loop {
        if thread::Builder::new().stack_size(64 << 10).spawn(|| thread::sleep(Duration::MAX)).is_err() {
            thread::sleep(Duration::from_millis(200));
        }
    }
}

pub fn pin() -> Result<()> {
    mlockall(MlockAllFlags::CURRENT)?;
    println!("pinned");
    thread::sleep(Duration::MAX);
    Ok(())
}

/// Waits on a futex that another process could wake.
pub fn shared_lock() -> Result<()> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, is filled with zeros and is never unmapped.
    let word = unsafe { &*mmap_anonymous(std::ptr::null_mut(), 4, access, MapFlags::SHARED)?.cast::<AtomicU32>() };
    Ok(futex::wait(word, futex::Flags::empty(), 0, None)?)
}
