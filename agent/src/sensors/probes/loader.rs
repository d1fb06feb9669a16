//! Loads the embedded programs and attaches each probe that this kernel accepts.

use std::cell::LazyCell;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    programs::{
        BtfTracePoint, FEntry, FExit, Iter, PerfEvent, Program, ProgramError,
        links::FdLink,
        perf_event::{PerfEventConfig, PerfEventScope, SamplePolicy, SoftwareEvent},
    },
};
use slotguard_common::Layout;
use strum::VariantArray;

use super::{
    btf::Btf,
    hooks::{self, Hook, SAMPLES_PER_SECOND},
    layout,
    pins::Pins,
    sizes,
};
use crate::{
    config,
    model::{Probe, ProbeStatus},
};

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("SLOTGUARD_PROBES"));

const MAPS: [&str; 18] = [
    "SETTINGS",
    "WATCHES",
    "JOBS",
    "GATES",
    "JOB_EVENTS",
    "PROCESSES",
    "VOLUMES",
    "PAYLOADS",
    "FUSE_SERVERS",
    "LOST",
    "SCRATCHES",
    "REPORTED",
    "JUST_REPORTED",
    "BURSTS",
    "LAST_SEEN",
    "FILE_EVENTS",
    "FILLED",
    "AYA_LOGS",
];

fn map_sizes(wanted: &[Probe], config: &config::Probes) -> Result<[(&'static str, u32); 10]> {
    let cpus = aya::util::nr_cpus().map_err(|(_, error)| error).context("cannot count the CPUs")?;
    Ok(sizes::of_maps(cpus as u32, config.max_jobs.get(), wanted.contains(&Probe::Growth)))
}

pub fn pins(wanted: &[Probe], config: &config::Probes) -> Result<Pins> {
    Pins::open((OBJECT, map_sizes(wanted, config)?))
}

/// An error means that no probe can work here. A probe that `pins` already holds is left attached as it is.
pub fn load(wanted: &[Probe], config: &config::Probes, pins: Option<&Pins>) -> Result<(Ebpf, Vec<ProbeStatus>)> {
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

    let mut statuses = Vec::<ProbeStatus>::new();
    for (probe, resolved) in Probe::VARIANTS.iter().copied().zip(resolved) {
        let is_down =
            |needed: &Probe| statuses.iter().any(|status| status.probe == *needed && status.failure.is_some());
        let outcome = if config.disable.contains(&probe) || !wanted.contains(&probe) {
            Err(anyhow!("the config disables it"))
        } else if let Some(needed) = hooks::prerequisite(probe).filter(is_down) {
            Err(anyhow!("it needs the {} probe", needed.name()))
        } else if pins.is_some_and(|pins| pins.has(probe)) {
            Ok(())
        } else {
            let attach_points = attach_points.as_ref().map_err(|error| anyhow!("{error}"))?;
            resolved.and_then(|()| attach_all(&mut ebpf, probe, &btf, attach_points, pins))
        };
        if let (Err(_), Some(pins)) = (&outcome, pins) {
            pins.detach(probe);
        }
        if wanted.contains(&probe) {
            statuses.push(ProbeStatus { probe, failure: outcome.err().map(|error| format!("{error:#}")) });
        }
    }
    Ok((ebpf, statuses))
}

fn attach_all(ebpf: &mut Ebpf, probe: Probe, btf: &Btf, attach_points: &aya::Btf, pins: Option<&Pins>) -> Result<()> {
    // An iterator has no link to pin, and before Linux 5.15 neither has a perf event.
    let pins = pins.filter(|_| probe != Probe::Alarms && (probe != Probe::Numa || aya::features().bpf_perf_link()));
    pins.inspect(|pins| pins.detach(probe));
    let (programs, mut links) = (hooks::programs(probe), pins.map(|_| Vec::new()));
    let outcome = programs.iter().try_for_each(|&(name, hook)| {
        let hook = hook.suited_to(btf);
        check_signature(hook, btf)?;
        let program = ebpf.program_mut(name).with_context(|| format!("the program {name} was not built in"))?;
        attach(program, hook, attach_points, links.as_mut()).map_err(|error| refusal(hook, error))
    });
    if outcome.is_err() {
        for (name, _) in programs {
            // Those that never loaded refuse to unload, which is as good.
            let _ = match ebpf.program_mut(name) {
                Some(Program::BtfTracePoint(program)) => program.unload(),
                Some(Program::FEntry(program)) => program.unload(),
                Some(Program::FExit(program)) => program.unload(),
                Some(Program::PerfEvent(program)) => program.unload(),
                _ => Ok(()),
            };
        }
    }
    outcome?;
    pins.zip(links).map_or(Ok(()), |(pins, links)| pins.keep(probe, links))
}

/// With another signature, a program would take the wrong argument for the return value.
fn check_signature(hook: Hook, btf: &Btf) -> Result<()> {
    if let Hook::Entry(function, expected) | Hook::Exit(function, expected) = hook {
        let Some(found) = btf.arity(function) else { bail!("this kernel has no function {function}") };
        ensure!(found == expected, "{function} takes {found} arguments in this kernel, not {expected}");
    }
    Ok(())
}

/// With `links`, the attachments go there. Otherwise they end with the program.
fn attach(
    program: &mut Program,
    hook: Hook,
    btf: &aya::Btf,
    mut links: Option<&mut Vec<FdLink>>,
) -> Result<(), ProgramError> {
    macro_rules! attach_to {
        ($kind:ty, $target:expr) => {{
            let program: &mut $kind = program.try_into()?;
            program.load($target, btf)?;
            let link = program.attach()?;
            if let Some(links) = links {
                links.push(program.take_link(link)?.into());
            }
        }};
    }
    match hook {
        Hook::Tracepoint(name) => attach_to!(BtfTracePoint, name),
        Hook::Entry(function, _) => attach_to!(FEntry, function),
        Hook::Exit(function, _) => attach_to!(FExit, function),
        Hook::EachTask => <&mut Iter>::try_from(program)?.load("task", btf)?,
        Hook::CpuClock => {
            let program: &mut PerfEvent = program.try_into()?;
            program.load()?;
            for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
                let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
                let period = SamplePolicy::Period(1_000_000_000 / SAMPLES_PER_SECOND);
                let link = program.attach(clock, PerfEventScope::AllProcessesOneCpu { cpu }, period, false)?;
                if let Some(links) = &mut links {
                    links.extend(FdLink::try_from(program.take_link(link)?).ok());
                }
            }
        }
    }
    Ok(())
}

/// The verifier's log runs to thousands of lines, and ends with its reason.
fn refusal(hook: Hook, error: ProgramError) -> anyhow::Error {
    let cause = match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            tracing::debug!("verifier log for {hook}:\n{log}");
            let is_summary = |line: &str| {
                ["processed ", "verification time", "stack depth"].iter().any(|start| line.starts_with(start))
            };
            match log.lines().rfind(|line| !line.is_empty() && !is_summary(line)) {
                Some(reason) => anyhow!("{io_error}: {reason}"),
                None => io_error.into(),
            }
        }
        other => other.into(),
    };
    cause.context(format!("the kernel refused {hook}"))
}
