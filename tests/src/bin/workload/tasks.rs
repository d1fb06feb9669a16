//! Workloads that make processes and threads.

use std::{
    io::{self, PipeReader, PipeWriter, Read},
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::process::{WaitOptions, setsid, wait};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Bomb {
    /// `while (1) fork();`
    Loop,
    /// Each child starts a session and process group of its own.
    Sessions,
    /// Each process makes two children and waits.
    Binary,
    /// Each process makes two children and exits.
    Orphans,
    /// Each process forks once a second.
    Slow,
}

/// True in the child.
pub fn fork() -> io::Result<bool> {
    // SAFETY: every caller is single-threaded.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(pid == 0),
    }
}

pub fn bomb(style: Bomb) -> ! {
    slotguard_tests::require_guest();
    let is_child = || fork().unwrap_or(false);
    let mut is_first = true;
    loop {
        match style {
            Bomb::Loop => drop(fork()),
            Bomb::Sessions if is_child() => drop(setsid()),
            Bomb::Sessions => {}
            Bomb::Binary | Bomb::Orphans if (0..2).any(|_| is_child()) => is_first = false,
            Bomb::Orphans if !is_first => std::process::exit(0),
            Bomb::Binary | Bomb::Orphans => thread::sleep(Duration::MAX),
            Bomb::Slow => {
                thread::sleep(Duration::from_secs(1));
                drop(fork());
            }
        }
    }
}

/// Returns when every writer has closed its end.
fn await_others((mut reader, writer): (PipeReader, PipeWriter)) -> Result<()> {
    drop(writer);
    reader.read_to_end(&mut Vec::new())?;
    while let Ok(Some((_, status))) = wait(WaitOptions::empty()) {
        ensure!(status.exit_status() == Some(0), "a child failed");
    }
    Ok(())
}

pub fn tree(widths: &[usize]) -> Result<()> {
    let pipe = io::pipe()?;
    'levels: for &width in widths {
        for _ in 0..width {
            if fork()? {
                continue 'levels;
            }
        }
        break;
    }
    await_others(pipe)
}

pub fn hold(processes: usize, threads: usize) -> Result<()> {
    let parent = std::process::id();
    tree(&[processes])?;
    if std::process::id() != parent {
        return Ok(());
    }
    let all_alive = Barrier::new(threads + 1);
    thread::scope(|scope| {
        for _ in 0..threads {
            thread::Builder::new()
                .stack_size(64 << 10)
                .spawn_scoped(scope, || all_alive.wait())
                .expect("a thread starts");
        }
        all_alive.wait();
    });
    Ok(())
}

pub fn refusals(count: usize) -> Result<()> {
    slotguard_tests::require_guest();
    let pipe = io::pipe()?;
    let mut refused = 0;
    while refused < count {
        match fork() {
            Ok(true) => break,
            Ok(false) => {}
            Err(_) => refused += 1,
        }
    }
    await_others(pipe)
}

pub fn spin(mebibytes: usize, seconds: u64) -> Result<()> {
    let memory = vec![1_u8; mebibytes << 20];
    let start = Instant::now();
    while start.elapsed().as_secs() < seconds {
        std::hint::black_box(memory.iter().step_by(4096).map(|&byte| usize::from(byte)).sum::<usize>());
    }
    Ok(())
}
