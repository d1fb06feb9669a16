//! Links and attaches programs where aya cannot: to a module's function, one to several functions, one for
//! each depth of cgroups, or from another thread.

use std::{
    collections::HashMap,
    ffi::{CStr, CString},
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use aya::{Ebpf, maps::Map};
use aya_obj::{
    Object,
    generated::{
        BPF_F_ALLOW_OVERRIDE, bpf_attach_type, bpf_attr, bpf_btf_info, bpf_cmd, bpf_insn, bpf_prog_info, bpf_prog_type,
    },
};
use slotguard_common::{DEPTH_PLACEHOLDER, Layout, PLACEHOLDERS};

use super::{
    hooks::Hook,
    loader::{OBJECT, verifier_error},
    pins::Pin,
};

const LICENSE: &CStr = c"Dual MIT/GPL";
/// The kernel keeps this much of a program's name.
pub const NAME_LEN: usize = 15;
const LOG_BYTES: usize = 1 << 20;
/// In an opcode: a load from memory, of any size.
const LOAD: (u8, u8) = (0xe7, 0x61);

/// The programs' instructions. They hold the descriptors of `ebpf`'s maps, which must stay open.
pub struct Linked {
    code: HashMap<&'static str, Vec<bpf_insn>>,
    pub layout: Layout,
}

/// Dropping it detaches its program.
pub struct Link(OwnedFd);

/// A function in the kernel, or in that module.
pub struct Target<'a> {
    pub hook: Hook<'a>,
    pub module: Option<&'a str>,
    pub id: u32,
}

impl Linked {
    /// This must be called before any of the programs' maps is taken from `ebpf`.
    pub fn to(ebpf: &Ebpf, layout: &Layout, programs: &[&'static str]) -> Result<Self> {
        let mut object = Object::parse(OBJECT)?;
        let (maps, sections) = (std::mem::take(&mut object.maps), object.functions.keys().map(|key| key.0).collect());
        let descriptor = |name: &str| match ebpf.map(if name == ".data.settings" { "SETTINGS" } else { name }) {
            Some(
                Map::Array(map) | Map::PerCpuArray(map) | Map::HashMap(map) | Map::LruHashMap(map) | Map::RingBuf(map),
            ) => map.fd().as_fd().as_raw_fd(),
            // These programs use no other type.
            _ => -1,
        };
        object.programs.retain(|name, _| programs.contains(&&**name));
        object.relocate_maps(maps.iter().map(|(name, map)| (&**name, descriptor(name), map)), &sections)?;
        object.relocate_calls(&sections)?;
        let link = |name: &'static str| {
            let function = object.programs.get(name).and_then(|program| object.functions.get(&program.function_key()));
            Ok((name, function.with_context(|| format!("the program {name} was not built in"))?.instructions.clone()))
        };
        Ok(Self { code: programs.iter().copied().map(link).collect::<Result<_>>()?, layout: *layout })
    }

    pub fn attach(&self, program: &str, target: &Target) -> Result<Link> {
        Ok(Link(attach_loaded(self.load(program, target)?.as_fd())?))
    }

    /// `event` is a perf event of a kprobe or a kretprobe on the function.
    pub fn attach_to_event(&self, program: &str, function: &str, event: BorrowedFd) -> Result<Link> {
        let loaded = self.load(program, &Target { hook: Hook::Trap(function), module: None, id: 0 })?;
        Ok(Link(create_link(loaded.as_fd(), bpf_attach_type::BPF_PERF_EVENT, Some(event))?))
    }

    /// Loads a program of the `sockets` probe for the cgroups at that depth.
    pub fn load_for_depth(&self, program: &str, depth: usize) -> Result<OwnedFd> {
        let mut code = self.code[program].clone();
        let mut placeholders: Vec<_> =
            code.iter_mut().filter(|instruction| instruction.imm == DEPTH_PLACEHOLDER).collect();
        ensure!(placeholders.len() == 1, "the program {program} has {} places for a depth, not 1", placeholders.len());
        placeholders[0].imm = depth.try_into()?;
        Self::load_code(program, &code, &Target { hook: Hook::Packets, module: None, id: 0 })
    }

    fn load(&self, program: &str, target: &Target) -> Result<OwnedFd> {
        let mut code = self.code[program].clone();
        code.iter_mut().try_for_each(|instruction| fill_in_offset(instruction, &self.layout))?;
        Self::load_code(program, &code, target)
    }

    fn load_code(program: &str, code: &[bpf_insn], target: &Target) -> Result<OwnedFd> {
        let (kind, attachment) = match target.hook {
            // One that lets every packet pass may be attached for either direction.
            Hook::Packets => (bpf_prog_type::BPF_PROG_TYPE_CGROUP_SKB, 0),
            Hook::Trap(_) => (bpf_prog_type::BPF_PROG_TYPE_KPROBE, 0),
            Hook::Entry(..) => (bpf_prog_type::BPF_PROG_TYPE_TRACING, bpf_attach_type::BPF_TRACE_FENTRY as u32),
            _ => (bpf_prog_type::BPF_PROG_TYPE_TRACING, bpf_attach_type::BPF_TRACE_FEXIT as u32),
        };
        let module = target.module.map(btf_of_module).transpose()?;
        let load = |log: &mut [u8]| {
            call_for_descriptor(bpf_cmd::BPF_PROG_LOAD, |attributes| {
                // SAFETY: every member of the union is plain integers.
                let load = unsafe { &mut attributes.__bindgen_anon_3 };
                load.prog_type = kind as u32;
                load.expected_attach_type = attachment;
                load.insns = code.as_ptr() as u64;
                load.insn_cnt = code.len() as u32;
                load.license = LICENSE.as_ptr() as u64;
                load.prog_name.iter_mut().zip(program.bytes().take(NAME_LEN)).for_each(|(to, byte)| *to = byte as _);
                load.attach_btf_id = target.id;
                load.__bindgen_anon_1.attach_btf_obj_fd = module.as_ref().map_or(0, |module| module.as_raw_fd() as u32);
                if !log.is_empty() {
                    load.log_level = 1;
                    load.log_buf = log.as_mut_ptr() as u64;
                    load.log_size = log.len() as u32;
                }
            })
        };
        load(&mut []).map_err(|error| {
            let mut log = vec![0; LOG_BYTES];
            drop(load(&mut log));
            verifier_error(target.hook, error, &CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy())
        })
    }
}

/// Attaches a tracing program to the hook that it was loaded for, until the last copy of the descriptor is closed.
pub fn attach_loaded(program: BorrowedFd) -> io::Result<OwnedFd> {
    call_for_descriptor(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, |attributes| {
        attributes.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
    })
}

/// Each call of [`start_listing`] on the link runs the program over all tasks.
pub fn link_lister(program: BorrowedFd) -> io::Result<OwnedFd> {
    create_link(program, bpf_attach_type::BPF_TRACE_ITER, None)
}

/// The program runs beside any others of the cgroup's.
pub fn link_to_cgroup(program: BorrowedFd, kind: bpf_attach_type, cgroup: BorrowedFd) -> io::Result<Link> {
    create_link(program, kind, Some(cgroup)).map(Link)
}

fn create_link(program: BorrowedFd, kind: bpf_attach_type, target: Option<BorrowedFd>) -> io::Result<OwnedFd> {
    call_for_descriptor(bpf_cmd::BPF_LINK_CREATE, |attributes| {
        attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        attributes.link_create.__bindgen_anon_2.target_fd = target.map_or(0, |target| target.as_raw_fd() as u32);
        attributes.link_create.attach_type = kind as u32;
    })
}

pub fn start_listing(link: BorrowedFd) -> io::Result<File> {
    let listing = call_for_descriptor(bpf_cmd::BPF_ITER_CREATE, |attributes| {
        attributes.iter_create.link_fd = link.as_raw_fd() as u32;
    });
    listing.map(File::from)
}

/// Whether the cgroup has a program of this type that one in a cgroup below it would put out of force.
pub fn has_an_overridable_program(cgroup: BorrowedFd, kind: bpf_attach_type) -> io::Result<bool> {
    let (_, answer) = call(bpf_cmd::BPF_PROG_QUERY, |attributes| {
        attributes.query.__bindgen_anon_1.target_fd = cgroup.as_raw_fd() as u32;
        attributes.query.attach_type = kind as u32;
    })?;
    // SAFETY: every member of the union is plain integers.
    Ok(unsafe { answer.query.attach_flags } & BPF_F_ALLOW_OVERRIDE != 0)
}

/// What the kernel has counted of a program. aya does not pass all of it on.
pub struct Statistics {
    /// How often the program was not run because it was running on that CPU already. `None` before Linux 5.12.
    pub skipped_calls: Option<u64>,
    /// It grows only while [`time_programs`] is in force.
    pub run_time: Duration,
}

/// Makes the kernel time every BPF program on the node, until the descriptor is closed.
pub fn time_programs() -> io::Result<OwnedFd> {
    call_for_descriptor(bpf_cmd::BPF_ENABLE_STATS, |_| {})
}

pub fn statistics(program: BorrowedFd) -> Option<Statistics> {
    // SAFETY: it is plain integers.
    let mut facts: bpf_prog_info = unsafe { std::mem::zeroed() };
    let (_, answer) = call(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attributes| {
        attributes.info.bpf_fd = program.as_raw_fd() as u32;
        attributes.info.info = &raw mut facts as u64;
        attributes.info.info_len = size_of_val(&facts) as u32;
    })
    .ok()?;
    // SAFETY: every member of the union is plain integers.
    let filled = unsafe { answer.info.info_len } as usize;
    let counts_skips = filled > std::mem::offset_of!(bpf_prog_info, recursion_misses);
    Some(Statistics {
        skipped_calls: counts_skips.then_some(facts.recursion_misses),
        run_time: Duration::from_nanos(facts.run_time_ns),
    })
}

impl Pin for Link {
    fn pin_at(self, path: &Path) -> Result<()> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        call(bpf_cmd::BPF_OBJ_PIN, |attributes| {
            attributes.__bindgen_anon_4.pathname = path.as_ptr() as u64;
            attributes.__bindgen_anon_4.bpf_fd = self.0.as_raw_fd() as u32;
        })?;
        Ok(())
    }
}

fn fill_in_offset(instruction: &mut bpf_insn, layout: &Layout) -> Result<()> {
    // SAFETY: `Layout` is `repr(C)` over `u32`s alone.
    let fields: [u32; size_of::<Layout>() / 4] = unsafe { std::mem::transmute(*layout) };
    let position = usize::try_from(instruction.off).ok().and_then(|offset| offset.checked_sub(PLACEHOLDERS));
    if let Some(&offset) = position.filter(|_| instruction.code & LOAD.0 == LOAD.1).and_then(|at| fields.get(at / 4)) {
        instruction.off = offset.try_into().context("a field of this kernel's lies too far into its struct")?;
    }
    Ok(())
}

fn btf_of_module(module: &str) -> Result<OwnedFd> {
    let mut id = 0;
    loop {
        let next =
            call(bpf_cmd::BPF_BTF_GET_NEXT_ID, |attributes| attributes.__bindgen_anon_6.__bindgen_anon_1.start_id = id);
        // SAFETY: every member of the union is plain integers.
        id = unsafe { next.with_context(|| format!("cannot find the BTF of {module}"))?.1.__bindgen_anon_6.next_id };
        let open = call_for_descriptor(bpf_cmd::BPF_BTF_GET_FD_BY_ID, |attributes| {
            attributes.__bindgen_anon_6.__bindgen_anon_1.btf_id = id;
        });
        // It may have gone meanwhile.
        let Ok(btf) = open else { continue };
        // SAFETY: it is plain integers.
        let (mut facts, mut name) = (unsafe { std::mem::zeroed::<bpf_btf_info>() }, [0_u8; 64]);
        facts.name = name.as_mut_ptr() as u64;
        facts.name_len = name.len() as u32;
        call(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attributes| {
            attributes.info.bpf_fd = btf.as_raw_fd() as u32;
            attributes.info.info = &raw mut facts as u64;
            attributes.info.info_len = size_of_val(&facts) as u32;
        })?;
        if CStr::from_bytes_until_nul(&name).is_ok_and(|name| name.to_bytes() == module.as_bytes()) {
            return Ok(btf);
        }
    }
}

/// Whatever `fill` points to must outlast the call.
fn call(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<(RawFd, bpf_attr)> {
    // SAFETY: it is plain integers.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: each caller here gives buffers that are alive, with their true lengths.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok((result as RawFd, attributes)) }
}

fn call_for_descriptor(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: these commands give a new descriptor.
    call(command, fill).map(|(descriptor, _)| unsafe { OwnedFd::from_raw_fd(descriptor) })
}
