//! Describes an open file of a thread that `threads` lists: what it is, who is at its other end, and who waits on it.

use aya_ebpf::helpers::generated::bpf_jiffies64;
use slotguard_common::{ABSENT, ListedFile, file_flags, file_kind, record};

use crate::{
    iterator::Visit,
    kernel::{Address, DIRECTORY, PIPE, REGULAR_FILE, SOCKET, Struct, file_type, offset},
};

/// The magic number of the file system of anonymous inodes.
const ANONYMOUS: u64 = 0x0904_1934;
const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const TCP: u16 = 6;
const CONNECTING: u8 = 2;
/// From one second to ten, by the kernel's tick rate.
const LATELY_TICKS: u32 = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    /// Pipes and sockets.
    Channels,
    /// Those, and whatever is in an epoll set.
    Pollable,
    Any,
}

/// Whether the task is the first or the last on this list of waiters, by `poll` or `select`.
#[inline(always)]
fn is_polling(task: Address, owner: Address, list: u32) -> bool {
    let poller = |link: Address| {
        let waiter = Address(link.0.wrapping_sub(offset!(waits.waiter_link).into()));
        waiter.follow(offset!(waits.waiter_private)).follow(offset!(waits.poll_task))
    };
    (poller(owner.follow(list)) == task) | (poller(owner.follow(list + 8)) == task)
}

#[inline(always)]
fn flag(is_set: bool, flag: u16) -> u16 {
    u16::from(is_set) * flag
}

#[inline(always)]
fn is_in_mid_exchange(sock: Address) -> bool {
    let (sent, received): (u32, u32) =
        (sock.get(offset!(sockets.last_sent_at)), sock.get(offset!(sockets.last_received_at)));
    // SAFETY: the helper takes no arguments.
    let now = unsafe { bpf_jiffies64() } as u32;
    sock.get::<u8>(offset!(sockets.state)) == CONNECTING
        || sock.get::<i32>(offset!(sockets.queued_bytes)) > 0
        || sent.wrapping_sub(received) as i32 > 0
        || now.wrapping_sub(received) < LATELY_TICKS
}

#[inline(always)]
fn describe_socket(sock: Address, listed: &mut ListedFile) {
    let family: u16 = sock.get(offset!(sockets.family));
    let (own, peer): ([u64; 2], [u64; 2]) = match family {
        AF_UNIX => {
            listed.kind = file_kind::LOCAL_SOCKET;
            listed.identity = sock.0;
            listed.other_end = sock.get(offset!(sockets.local_peer));
            return;
        }
        AF_INET => {
            let mapped = |field| [0, (0xffff << 32 | u64::from(u32::from_be(sock.get(field)))).to_be()];
            (mapped(offset!(sockets.own_address)), mapped(offset!(sockets.peer_address)))
        }
        AF_INET6 if offset!(sockets.own_address_6) != ABSENT => {
            (sock.get(offset!(sockets.own_address_6)), sock.get(offset!(sockets.peer_address_6)))
        }
        _ => return,
    };
    listed.kind = file_kind::NETWORK;
    // SAFETY: both are sixteen bytes, of which any are valid.
    listed.label = unsafe { core::mem::transmute::<[u64; 2], [u8; 16]>(peer) };
    listed.own_port = sock.get(offset!(sockets.own_port));
    listed.peer_port = u16::from_be(sock.get(offset!(sockets.peer_port)));
    listed.flags |= flag((own[0] ^ peer[0]) | (own[1] ^ peer[1]) == 0, file_flags::PEER_IS_LOCAL);
    if sock.get::<u16>(offset!(sockets.protocol)) == TCP && is_in_mid_exchange(sock) {
        listed.flags |= file_flags::IN_MID_EXCHANGE;
    }
}

#[inline(never)]
pub fn list(visit: &Visit, file: Address, descriptor: u32, task: Address, wanted: Wanted) {
    let inode = file.follow(offset!(file.inode));
    let kind = file_type(inode);
    if file.0 == 0 || (wanted == Wanted::Channels && kind != PIPE && kind != SOCKET) {
        return;
    }
    let private = file.follow(offset!(waits.file_private));
    let mut listed = ListedFile { record: record::FILE, descriptor, identity: inode.0, ..ListedFile::default() };
    listed.flags = file.get::<u32>(offset!(file.mode)) as u16 & (file_flags::READABLE | file_flags::WRITABLE);
    listed.flags |= flag(file.follow(offset!(waits.file_epoll_items)).0 != 0, file_flags::IN_AN_EPOLL_SET);
    let polls = wanted == Wanted::Pollable;
    if kind == PIPE {
        listed.kind = file_kind::PIPE;
        let [readers, writers] = [offset!(waits.pipe_readers), offset!(waits.pipe_writers)];
        let list = if listed.flags & file_flags::READABLE != 0 { readers } else { writers };
        listed.flags |= flag(polls && is_polling(task, private, list), file_flags::POLLED);
    } else if kind == SOCKET {
        listed.flags |= flag(polls && is_polling(task, private, offset!(waits.socket_waiters)), file_flags::POLLED);
        describe_socket(private.follow(offset!(sockets.sock)), &mut listed);
    } else if polls && listed.flags & file_flags::IN_AN_EPOLL_SET == 0 {
        return;
    } else {
        // An anonymous inode has no type, or in some kernels passes for a regular file.
        let is_anonymous = inode.follow(offset!(file.inode_super)).get::<u64>(offset!(file.super_magic)) == ANONYMOUS;
        listed.kind = match kind {
            _ if is_anonymous => file_kind::ANONYMOUS,
            REGULAR_FILE | DIRECTORY => file_kind::STORED,
            _ => file_kind::OTHER,
        };
        listed.label = file.follow(offset!(file.dentry)).follow(offset!(names.dentry_name)).get(0);
    }
    visit.write(&listed);
}

/// For a thread that sleeps while it opens the path of this `nameidata`.
#[inline(always)]
pub fn list_if_a_fifo(visit: &Visit, lookup: Address) {
    let inode = lookup.follow(offset!(waits.lookup_dentry)).follow(offset!(names.dentry_inode));
    if file_type(inode) == PIPE {
        let (kind, flags) = (file_kind::PIPE, file_flags::BEING_OPENED);
        visit.write(&ListedFile { record: record::FILE, kind, flags, identity: inode.0, ..ListedFile::default() });
    }
}
