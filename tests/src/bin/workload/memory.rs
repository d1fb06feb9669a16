//! Ways of using memory.

use std::{ffi::c_void, fs::File, hint::black_box, path::Path, thread::sleep, time::Duration};

use anyhow::Result;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

/// Holds that much for a moment, gives it back, and says so.
pub fn peak(mebibytes: usize, time: Duration) -> Result<()> {
    let memory = black_box(vec![1_u8; mebibytes << 20]);
    sleep(time);
    drop(memory);
    println!("freed");
    Ok(())
}

fn filled(bytes: usize, flags: MapFlags) -> Result<*mut c_void> {
    // SAFETY: the mapping is new, and the write is within it.
    unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), bytes, ProtFlags::READ | ProtFlags::WRITE, flags)?;
        start.cast::<u8>().write_bytes(1, bytes);
        Ok(black_box(start))
    }
}

pub fn free_lazily(buffers: usize, mebibytes: usize) -> Result<()> {
    for _ in 0..buffers {
        let start = filled(mebibytes << 20, MapFlags::PRIVATE)?;
        // SAFETY: nothing reads the buffer again.
        unsafe { madvise(start, mebibytes << 20, Advice::LinuxFree)? };
    }
    sleep(Duration::from_secs(2));
    Ok(())
}

pub fn map(mebibytes: usize, is_huge: bool) -> Result<()> {
    let start =
        filled(mebibytes << 20, if is_huge { MapFlags::PRIVATE | MapFlags::HUGETLB } else { MapFlags::SHARED })?;
    // SAFETY: nothing reads the buffer again.
    Ok(unsafe { munmap(start, mebibytes << 20) }?)
}

/// Reads that many pages of a mapped file, at random.
pub fn read_mapped(path: &Path, pages: u64) -> Result<()> {
    let file = File::open(path)?;
    let (len, mut random) = (file.metadata()?.len() as usize, fastrand::Rng::with_seed(1));
    // SAFETY: the mapping is new, nobody shortens the file, and each read is within it.
    unsafe {
        let start = mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0)?;
        madvise(start, len, Advice::Random)?;
        (0..pages).for_each(|_| _ = start.cast::<u8>().add(random.usize(..len)).read_volatile());
    }
    Ok(())
}
