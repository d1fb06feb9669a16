//! Counts the bytes of a job's IP packets as a network interface does, in all and by peer.
//!
//! Hooks: `cgroup_skb` ingress and egress, on each job's own cgroup, so that no other process's packet comes here.
//! Every packet is let pass.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_NO_PREALLOC},
    helpers::generated::bpf_skb_ancestor_cgroup_id,
    macros::{cgroup_skb, map},
    maps::{Array, HashMap},
    programs::SkBuffContext,
};
use slotguard_common::{DEPTH_PLACEHOLDER, Interface, MAX_INTERFACES, MAX_JOBS, PeerBytes, TRAFFIC_PEERS, Traffic};

use crate::kernel::{atomic_add, entry};

const PASS: i32 = 1;
const LOOPBACK: u32 = 1;
const ETHERNET_HEADER: u32 = 14;
/// No smaller packet has been merged from segments or fragments.
const LEAST_MTU: u32 = 1280;
const TCP: u8 = 6;
const UDP: u8 = 17;
/// The places that a peer may have, from the one that its tag names.
const PLACES_TRIED: usize = 4;

/// Received and sent, by the id of the job's cgroup. A cgroup's own storage would save the look-up, but can crash the
/// kernel: see "Packets" in `docs/contributing/probes.md`.
#[map]
static TRAFFIC: HashMap<u64, [Traffic; 2]> = HashMap::with_max_entries(MAX_JOBS, BPF_F_NO_PREALLOC);
#[map]
static INTERFACES: Array<Interface> = Array::with_max_entries(MAX_INTERFACES, 0);

/// A packet from its IP header on.
#[derive(Clone, Copy)]
struct Packet {
    start: usize,
    end: usize,
}

impl Packet {
    #[inline(always)]
    fn has(self, len: usize) -> bool {
        self.start + len <= self.end
    }

    #[inline(always)]
    fn get<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the verifier refuses a load that no call of `has` has allowed. Each offset is aligned within the header.
        unsafe { ((self.start + offset) as *const T).read() }
    }
}

/// Where things are in an IP header without options.
#[derive(Clone, Copy)]
struct Header {
    len: usize,
    protocol: usize,
    source: usize,
    address_len: usize,
    /// What the header of a fragment has besides.
    fragment_len: u32,
}

const IPV4: Header = Header { len: 20, protocol: 9, source: 12, address_len: 4, fragment_len: 0 };
const IPV6: Header = Header { len: 40, protocol: 6, source: 8, address_len: 16, fragment_len: 8 };

/// The headers that the interface counts for a large packet beyond its one: those of its segments, or of its fragments.
#[inline(always)]
fn further_headers(buffer: &__sk_buff, packet: Packet, header: Header, interface: u32, link_header: u32) -> u32 {
    let Some(interface) = INTERFACES.get(interface) else { return 0 };
    let (segments, ip_header) = (buffer.gso_segs, header.len as u32);
    if segments > 1 {
        let is_tcp = packet.get::<u8>(header.protocol) == TCP && packet.has(header.len + 13);
        let transport_header = if is_tcp { u32::from(packet.get::<u8>(header.len + 12) >> 4) * 4 } else { 8 };
        return interface.counts_segments * (segments - 1) * (link_header + ip_header + transport_header);
    }
    if interface.mtu < LEAST_MTU || buffer.len <= interface.mtu || packet.get::<u8>(header.protocol) == TCP {
        return 0;
    }
    let room = (interface.mtu - ip_header - header.fragment_len) & !7;
    (buffer.len - ip_header - 1) / room * (link_header + ip_header + header.fragment_len) + header.fragment_len
}

#[inline(always)]
fn add_for_peer(traffic: &mut Traffic, packet: Packet, header: Header, is_sent: bool, bytes: u64) {
    let (address, protocol) = (header.source + usize::from(is_sent) * header.address_len, packet.get(header.protocol));
    let port: u16 = if matches!(protocol, TCP | UDP) { packet.get(header.len + 2 * usize::from(is_sent)) } else { 0 };
    let word = |index: usize| packet.get::<u32>(address + 4 * index);
    let words = if header.address_len == 4 { [0, 0, 0xffff_u32.to_be(), word(0)] } else { [0, 1, 2, 3].map(word) };
    let prefix = (u64::from(words[0]) << 32 | u64::from(words[1] ^ words[2])).wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
    let tag = (prefix ^ (u64::from(words[3]) << 16 | u64::from(port))).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let first = (tag >> (64 - TRAFFIC_PEERS.ilog2())) as usize;
    for step in 0..PLACES_TRIED {
        let peer = &mut traffic.peers[(first + step) % TRAFFIC_PEERS];
        if peer.tag == tag {
            return atomic_add(&mut peer.bytes, bytes);
        }
    }
    let places = (0..PLACES_TRIED).map(|step| (first + step) % TRAFFIC_PEERS);
    let smallest = places.min_by_key(|&place| traffic.peers[place].bytes).unwrap_or(first);
    // SAFETY: both are sixteen bytes, of which any are valid.
    let address = unsafe { core::mem::transmute::<[u32; 4], [u8; 16]>(words) };
    traffic.peers[smallest % TRAFFIC_PEERS] = PeerBytes { tag, bytes, address, port: u16::from_be(port).into() };
}

#[inline(always)]
fn count(ctx: &SkBuffContext, is_sent: bool) -> i32 {
    // SAFETY: the kernel gives a live buffer, and the helper takes any depth.
    let (job, buffer) = unsafe { (bpf_skb_ancestor_cgroup_id(ctx.skb.skb, DEPTH_PLACEHOLDER), &*ctx.skb.skb) };
    let Some(directions) = entry(&TRAFFIC, &job) else { return PASS };
    let traffic = &mut directions[usize::from(is_sent)];
    let interface = if is_sent { buffer.ifindex } else { buffer.ingress_ifindex };
    let link_header = if interface == LOOPBACK { 0 } else { ETHERNET_HEADER };
    let packet = Packet { start: buffer.data as usize, end: buffer.data_end as usize };
    let mut bytes = buffer.len + link_header;
    macro_rules! look_into {
        ($header:expr) => {{
            if bytes > LEAST_MTU {
                bytes += further_headers(buffer, packet, $header, interface, link_header);
            }
            add_for_peer(traffic, packet, $header, is_sent, bytes.into());
        }};
    }
    if packet.has(IPV4.len + 4) && packet.get::<u8>(0) == 0x45 {
        look_into!(IPV4);
    } else if packet.has(IPV6.len + 4) && packet.get::<u8>(0) >> 4 == 6 {
        look_into!(IPV6);
    }
    atomic_add(&mut traffic.bytes, bytes.into());
    PASS
}

#[cgroup_skb(ingress)]
fn packet_received(ctx: SkBuffContext) -> i32 {
    count(&ctx, false)
}

#[cgroup_skb(egress)]
fn packet_sent(ctx: SkBuffContext) -> i32 {
    count(&ctx, true)
}
