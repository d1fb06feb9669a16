//! Loads the embedded programs and attaches each probe that this kernel accepts.

use std::{cell::LazyCell, collections::BTreeMap};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    programs::{
        BtfTracePoint, CgroupSkb, FEntry, FExit, Iter, KProbe, PerfEvent, Program, ProgramError,
        links::FdLink,
        perf_event::{PerfEventConfig, PerfEventScope, SamplePolicy, SoftwareEvent},
    },
};
use slotguard_common::Layout;
use strum::VariantArray;

use super::{
    btf::Btf,
    hooks::{self, GENERAL_IO, GENERAL_VECTORS, Hook, SAMPLES_PER_SECOND},
    layout,
    pins::Pins,
    sizes,
};
use crate::{
    config,
    model::{Probe, ProbeStatus},
};

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
pub static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("SLOTGUARD_PROBES"));

/// Dropping one detaches its program.
pub type Links = Vec<FdLink>;

const MAPS: [&str; 34] = [
    "SETTINGS",
    "WATCHES",
    "JOBS",
    "GATES",
    "JOB_EVENTS",
    "MAIN_EXITS",
    "PROCESSES",
    "VOLUMES",
    "CPU_TOTALS",
    "SLOT_OWNERS",
    "KINDS",
    "OPERATIONS",
    "COUNTED_CALLS",
    "TRAPPED_CALLS",
    "PAYLOADS",
    "FUSE_SERVERS",
    "LOST",
    "SCRATCHES",
    "REPORTED",
    "JUST_REPORTED",
    "BURSTS",
    "FRESH_TREES",
    "FRESH_DIRECTORIES",
    "FRESH_FILES",
    "LAST_SEEN",
    "FILE_EVENTS",
    "FILLED",
    "ADDRESS_SPACES",
    "WATCHED_MOUNTS",
    "PROGRAMS",
    "THREAD_CHARGES",
    "TRAFFIC",
    "INTERFACES",
    "AYA_LOGS",
];

fn map_sizes(wanted: &[Probe], config: &config::Probes) -> Result<[(&'static str, u32); 15]> {
    let cpus = aya::util::nr_cpus().map_err(|(_, error)| error).context("cannot count the CPUs")?;
    Ok(sizes::of_maps(cpus as u32, config.max_jobs.get(), wanted.contains(&Probe::Growth)))
}

pub fn pins(wanted: &[Probe], config: &config::Probes) -> Result<Pins> {
    Pins::open((OBJECT, map_sizes(wanted, config)?))
}

pub struct Outcome {
    pub ebpf: Ebpf,
    pub layout: Layout,
    /// By probe.
    pub unpinned: BTreeMap<&'static str, Links>,
    pub statuses: Vec<ProbeStatus>,
}

/// An error means that no probe can work here. A probe that `pins` already holds is left attached as it is.
pub fn load(wanted: &[Probe], config: &config::Probes, pins: Option<&Pins>) -> Result<Outcome> {
    let data = std::fs::read(KERNEL_BTF)
        .with_context(|| format!("the kernel needs CONFIG_DEBUG_INFO_BTF: cannot read {KERNEL_BTF}"))?;
    let btf = Btf::parse(&data)?;
    let mut layout = Layout::default();
    let resolved: Vec<_> = Probe::VARIANTS.iter().map(|&probe| layout::resolve(&mut layout, probe, &btf)).collect();

    let mut loader = EbpfLoader::new();
    // The kernel's BTF serves only relocations, and Rust probes have none.
    loader.btf(None).override_global("LAYOUT", &layout, true);
    for (name, size) in map_sizes(wanted, config)? {
        loader.map_max_entries(name, size);
    }
    for (name, pins) in MAPS.into_iter().filter_map(|name| Some((name, pins?))) {
        loader.map_pin_path(name, pins.map(name));
    }
    let mut ebpf = loader.load(OBJECT).context("the kernel refused the probes' maps")?;
    let attach_points = LazyCell::new(|| aya::Btf::parse(&data, aya::Endianness::default()));

    let load_program = |ebpf: &mut Ebpf, &(name, hook): &(&str, Hook)| {
        let points = attach_points.as_ref().map_err(|error| anyhow!("{error}"))?;
        check_signature(hook, &btf)?;
        load_one(built_in(ebpf, name)?, hook, points).map_err(|error| refusal(hook, error))
    };

    let (mut statuses, mut unpinned) = (Vec::<ProbeStatus>::new(), BTreeMap::new());
    for (probe, resolved) in Probe::VARIANTS.iter().copied().zip(resolved) {
        let is_down =
            |needed: &Probe| statuses.iter().any(|status| status.probe == *needed && status.failure.is_some());
        let outcome = if config.disable.contains(&probe) || !wanted.contains(&probe) {
            Err(anyhow!("the config disables it"))
        } else if let Some(needed) = hooks::prerequisite(probe).filter(is_down) {
            Err(anyhow!("it needs the {} probe", needed.name()))
        } else {
            let is_on_demand = hooks::is_on_demand(probe);
            let is_attached = !is_on_demand && pins.is_some_and(|pins| pins.has(probe.name()));
            let own = if is_attached { Vec::new() } else { hooks::suited_to(&btf, hooks::programs(probe)) };
            let mut programs = own.iter().chain(if probe == Probe::Io { GENERAL_IO } else { hooks::clocks(probe) });
            resolved.and_then(|()| programs.try_for_each(|program| load_program(&mut ebpf, program))).and_then(|()| {
                match is_on_demand || is_attached {
                    true => Ok(()),
                    false => attach_all(&mut ebpf, probe.name(), &own, pins)
                        .map(|links| _ = unpinned.insert(probe.name(), links)),
                }
            })
        };
        for program in GENERAL_VECTORS.iter().filter(|_| probe == Probe::Io && outcome.is_ok()) {
            let _ = load_program(&mut ebpf, program).inspect_err(|error| tracing::debug!("{error:#}"));
        }
        if let (Err(_), Some(pins)) = (&outcome, pins) {
            pins.detach(probe.name());
            pins.detach(&group_of_clocks(probe));
        }
        if wanted.contains(&probe) {
            statuses.push(ProbeStatus { probe, failure: outcome.err().map(|error| format!("{error:#}")) });
        }
    }
    Ok(Outcome { ebpf, layout, unpinned, statuses })
}

fn group_of_clocks(probe: Probe) -> String {
    format!("{}-clocks", probe.name())
}

/// Attaches the probe's clocks to the CPUs that are online now, in place of any earlier ones.
pub fn restart_clocks(ebpf: &mut Ebpf, probe: Probe, pins: Option<&Pins>) -> Result<Links> {
    attach_all(ebpf, &group_of_clocks(probe), hooks::clocks(probe), pins)
}

/// The programs must be loaded. Gives the links that were not pinned; on failure, none stays attached.
pub fn attach_all(ebpf: &mut Ebpf, group: &str, programs: &[(&str, Hook)], pins: Option<&Pins>) -> Result<Links> {
    let mut links = Vec::new();
    pins.inspect(|pins| pins.detach(group));
    for &(name, hook) in programs {
        attach(built_in(ebpf, name)?, hook, &mut links).map_err(|error| refusal(hook, error))?;
    }
    // An iterator has no link to pin, and before Linux 5.15 neither has a perf event.
    let has_links = |(_, hook): &(_, Hook)| match hook {
        Hook::EachTask => false,
        Hook::CpuClock => aya::features().bpf_perf_link(),
        _ => true,
    };
    match pins.filter(|_| programs.iter().all(has_links)) {
        Some(pins) => pins.keep(group, links).map(|()| Vec::new()),
        None => Ok(links),
    }
}

pub fn built_in<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| format!("the program {name} was not built in"))
}

/// With another signature, a program would take the wrong argument for the return value.
pub fn check_signature(hook: Hook, btf: &Btf) -> Result<()> {
    if let Hook::Entry(function, expected) | Hook::Exit(function, expected) = hook {
        let Some(found) = btf.arity(function) else { bail!("this kernel has no function {function}") };
        ensure!(found == expected, "{function} takes {found} arguments in this kernel, not {expected}");
    }
    Ok(())
}

fn load_one(program: &mut Program, hook: Hook, btf: &aya::Btf) -> Result<(), ProgramError> {
    match hook {
        Hook::Tracepoint(name) => <&mut BtfTracePoint>::try_from(program)?.load(name, btf),
        Hook::Entry(function, _) => <&mut FEntry>::try_from(program)?.load(function, btf),
        Hook::Exit(function, _) => <&mut FExit>::try_from(program)?.load(function, btf),
        Hook::Trap(_) => <&mut KProbe>::try_from(program)?.load(),
        Hook::EachTask => <&mut Iter>::try_from(program)?.load("task", btf),
        Hook::Packets => <&mut CgroupSkb>::try_from(program)?.load(),
        Hook::CpuClock => <&mut PerfEvent>::try_from(program)?.load(),
    }
}

/// An attachment that has no link of its own ends with the program.
fn attach(program: &mut Program, hook: Hook, links: &mut Links) -> Result<(), ProgramError> {
    macro_rules! attach_as {
        ($kind:ty) => {{
            let program: &mut $kind = program.try_into()?;
            let link = program.attach()?;
            links.push(program.take_link(link)?.into());
        }};
    }
    match hook {
        Hook::Tracepoint(_) => attach_as!(BtfTracePoint),
        Hook::Entry(..) => attach_as!(FEntry),
        Hook::Exit(..) => attach_as!(FExit),
        Hook::Trap(function) => {
            let program: &mut KProbe = program.try_into()?;
            let link = program.attach(function, 0)?;
            links.push(program.take_link(link)?.try_into().map_err(std::io::Error::other)?);
        }
        Hook::EachTask | Hook::Packets => {}
        Hook::CpuClock => {
            let program: &mut PerfEvent = program.try_into()?;
            for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
                let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
                let period = SamplePolicy::Period(1_000_000_000 / SAMPLES_PER_SECOND);
                let link = program.attach(clock, PerfEventScope::AllProcessesOneCpu { cpu }, period, false)?;
                if aya::features().bpf_perf_link() {
                    links.extend(FdLink::try_from(program.take_link(link)?).ok());
                }
            }
        }
    }
    Ok(())
}

fn refusal(hook: Hook, error: ProgramError) -> anyhow::Error {
    let cause = match error {
        ProgramError::LoadError { io_error, verifier_log } => verifier_error(hook, io_error, &verifier_log.to_string()),
        other => other.into(),
    };
    cause.context(format!("the kernel refused {hook}"))
}

/// The log runs to thousands of lines, and ends with its reason.
pub fn verifier_error(hook: Hook, error: std::io::Error, log: &str) -> anyhow::Error {
    tracing::debug!("verifier log for {hook}:\n{log}");
    let is_summary =
        |line: &str| ["processed ", "verification time", "stack depth"].iter().any(|start| line.starts_with(start));
    match log.lines().rfind(|line| !line.is_empty() && !is_summary(line)) {
        Some(reason) => anyhow!("{error}: {reason}"),
        None => error.into(),
    }
}

#[cfg(test)]
mod tests {
    use aya_obj::generated::bpf_map_type::{
        BPF_MAP_TYPE_CGROUP_STORAGE_DEPRECATED, BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE_DEPRECATED,
    };

    use super::*;

    /// "Packets" in `docs/contributing/probes.md` says how such a map crashes the kernel.
    #[test]
    fn no_map_keeps_its_values_in_a_cgroup() {
        let unsafe_types =
            [BPF_MAP_TYPE_CGROUP_STORAGE_DEPRECATED as u32, BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE_DEPRECATED as u32];
        let maps = aya_obj::Object::parse(OBJECT).unwrap().maps;
        for name in MAPS {
            assert!(!unsafe_types.contains(&maps[name].map_type()), "{name}");
        }
    }
}
