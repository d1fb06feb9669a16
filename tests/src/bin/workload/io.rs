//! A workload that moves bytes in every way that the probes count, and in some that they must not.

use std::{
    fs::File,
    io::{IoSlice, IoSliceMut, Read, Seek, Write},
    os::{
        fd::AsRawFd,
        unix::{fs::FileExt, net::UnixStream},
    },
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use anyhow::{Result, ensure};
use io_uring::{IoUring, opcode, types::Fd};
use rustix::{
    fs::{MemfdFlags, copy_file_range, memfd_create, sendfile},
    io::{preadv, pwritev},
    pipe::{SpliceFlags, splice},
};

/// Every call moves a different power of two, so a wrong total names the call.
pub fn every_call(directory: &Path) -> Result<()> {
    let open = |name| File::options().read(true).write(true).create(true).truncate(true).open(directory.join(name));
    let (mut file, copy) = (open("file")?, open("copy")?);
    let mut buffer = vec![7; 1 << 16];
    let (mut read, mut written) = (0, 0);

    written += file.write(&buffer)?;
    written += file.write_at(&buffer[..1], 0)?;
    file.rewind()?;
    written += file.write_vectored(&[IoSlice::new(&buffer[..1]), IoSlice::new(&buffer[..1])])?;
    written += pwritev(&file, &[IoSlice::new(&buffer[..4])], 0)?;
    read += file.read(&mut buffer[..1])?;
    read += file.read_vectored(&mut [IoSliceMut::new(&mut buffer[..2])])?;
    read += preadv(&file, &mut [IoSliceMut::new(&mut buffer[..4])], 0)?;
    // Short: only 8 bytes are left.
    read += file.read_at(&mut buffer, (1 << 16) - 8)?;

    let (pipe_out, mut pipe_in) = std::io::pipe()?;
    let (mut socket, _peer) = UnixStream::pair()?;
    read += splice(&file, Some(&mut 0), &pipe_in, None, 16, SpliceFlags::empty())?;
    written += splice(&pipe_out, None, &copy, None, 16, SpliceFlags::empty())?;
    read += sendfile(&socket, &file, Some(&mut 0), 32)?;
    read += sendfile(&pipe_in, &file, Some(&mut 0), 64)?;
    let copied = sendfile(&copy, &file, Some(&mut 0), 128)? + copy_file_range(&file, Some(&mut 0), &copy, None, 256)?;
    read += copied + aio(&file, AIO_READ, &mut buffer[..512])?;
    written += copied + aio(&file, AIO_WRITE, &mut buffer[..512])?;

    let mut ring = IoUring::new(2)?;
    let (descriptor, address) = (Fd(file.as_raw_fd()), buffer.as_mut_ptr());
    for (total, entry) in [
        (&mut read, opcode::Read::new(descriptor, address, 1024).build()),
        (&mut written, opcode::Write::new(descriptor, address, 1024).build()),
    ] {
        // SAFETY: the buffer and the file outlive the request, which completes on the next line.
        unsafe { ring.submission().push(&entry)? };
        ring.submit_and_wait(1)?;
        *total += ring.completion().map(|done| done.result() as usize).sum::<usize>();
    }

    pipe_in.write_all(&buffer[..2048])?;
    socket.write_all(&buffer[..2048])?;
    File::create("/dev/null")?.write_all(&buffer)?;
    File::from(memfd_create("memory", MemfdFlags::empty())?).write_all(&buffer)?;
    std::fs::read("/proc/self/status")?;
    std::fs::read("/sys/kernel/notes")?;

    println!("{read} {written}");
    Ok(())
}

pub fn small_calls(directory: &Path) -> Result<()> {
    let (file, has_ended) = (tempfile::tempfile_in(directory)?, AtomicBool::new(false));
    let work = || -> Result<u64> {
        let mut times = 0;
        // Enough for the probes to take their quickest way.
        while times < 500 || !has_ended.load(Ordering::Relaxed) {
            file.write_all_at(b"x", 0)?;
            file.read_exact_at(&mut [0], 0)?;
            times += 1;
            if times % 50 == 0 {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        Ok(times)
    };
    let times = std::thread::scope(|scope| {
        let threads = [(); 3].map(|()| scope.spawn(work));
        let input = std::io::stdin().read_line(&mut String::new());
        has_ended.store(true, Ordering::Relaxed);
        input?;
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).sum::<Result<u64>>()
    });
    println!("{}", times?);
    Ok(())
}

const AIO_READ: u16 = 0;
const AIO_WRITE: u16 = 1;

fn aio(file: &File, operation: u16, buffer: &mut [u8]) -> Result<usize> {
    let mut context = 0_u64;
    let mut event = [0_i64; 4];
    // SAFETY: `iocb` is plain integers, and every pointer outlives the request, which completes before we return.
    let completed = unsafe {
        let mut request: libc::iocb = std::mem::zeroed();
        (request.aio_lio_opcode, request.aio_fildes) = (operation, file.as_raw_fd() as u32);
        (request.aio_buf, request.aio_nbytes) = (buffer.as_mut_ptr() as u64, buffer.len() as u64);
        let requests = [&raw mut request];
        libc::syscall(libc::SYS_io_setup, 1, &raw mut context) == 0
            && libc::syscall(libc::SYS_io_submit, context, 1_usize, requests.as_ptr()) == 1
            && libc::syscall(libc::SYS_io_getevents, context, 1_usize, 1_usize, event.as_mut_ptr(), 0_usize) == 1
    };
    ensure!(completed, "AIO failed: {}", std::io::Error::last_os_error());
    Ok(event[2].try_into()?)
}
