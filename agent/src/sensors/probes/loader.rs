//! Loads the embedded programs and attaches each probe that this kernel accepts.

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::{
    Ebpf, EbpfLoader,
    programs::{
        BtfTracePoint, FEntry, FExit, PerfEvent, Program, ProgramError,
        perf_event::{PerfEventConfig, PerfEventScope, SamplePolicy, SoftwareEvent},
    },
};
use slotguard_common::Layout;

use super::{
    btf::Btf,
    hooks::{self, Hook, SAMPLES_PER_SECOND},
    layout,
};
use crate::model::{Probe, ProbeStatus};

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("SLOTGUARD_PROBES"));

/// An error means that no probe can work here.
pub fn load(wanted: &[Probe], disabled: &[Probe]) -> Result<(Ebpf, Vec<ProbeStatus>)> {
    let data = std::fs::read(KERNEL_BTF)
        .with_context(|| format!("the kernel needs CONFIG_DEBUG_INFO_BTF: cannot read {KERNEL_BTF}"))?;
    let btf = Btf::parse(&data)?;
    let mut layout = Layout::default();
    let resolved = Probe::ALL.map(|probe| layout::resolve(&mut layout, probe, &btf));

    let mut ebpf = EbpfLoader::new()
        .override_global("LAYOUT", &layout, true)
        .load(OBJECT)
        .context("the kernel refused the probes' maps")?;
    let attach_points = aya::Btf::parse(&data, aya::Endianness::default())?;

    let mut statuses = Vec::<ProbeStatus>::new();
    for (probe, resolved) in Probe::ALL.into_iter().zip(resolved).filter(|(probe, _)| wanted.contains(probe)) {
        let is_down =
            |needed: &Probe| statuses.iter().any(|status| status.probe == *needed && status.failure.is_some());
        let outcome = if disabled.contains(&probe) {
            Err(anyhow!("the config disables it"))
        } else if let Some(needed) = hooks::prerequisite(probe).filter(is_down) {
            Err(anyhow!("it needs the {} probe", needed.name()))
        } else {
            resolved.and_then(|()| attach_all(&mut ebpf, probe, &btf, &attach_points))
        };
        statuses.push(ProbeStatus { probe, failure: outcome.err().map(|error| format!("{error:#}")) });
    }
    Ok((ebpf, statuses))
}

fn attach_all(ebpf: &mut Ebpf, probe: Probe, btf: &Btf, attach_points: &aya::Btf) -> Result<()> {
    let programs = hooks::programs(probe);
    let outcome = programs.iter().try_for_each(|&(name, hook)| {
        check_signature(hook, btf)?;
        let program = ebpf.program_mut(name).with_context(|| format!("the program {name} was not built in"))?;
        attach(program, hook, attach_points).map_err(|error| refusal(hook, error))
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
    outcome
}

/// With another signature, a program would take the wrong argument for the return value.
fn check_signature(hook: Hook, btf: &Btf) -> Result<()> {
    if let Hook::Entry(function, expected) | Hook::Exit(function, expected) = hook {
        let Some(found) = btf.arity(function) else { bail!("this kernel has no function {function}") };
        ensure!(found == expected, "{function} takes {found} arguments in this kernel, not {expected}");
    }
    Ok(())
}

fn attach(program: &mut Program, hook: Hook, btf: &aya::Btf) -> Result<(), ProgramError> {
    match hook {
        Hook::Tracepoint(name) => {
            let program: &mut BtfTracePoint = program.try_into()?;
            program.load(name, btf)?;
            program.attach()?;
        }
        Hook::Entry(function, _) => {
            let program: &mut FEntry = program.try_into()?;
            program.load(function, btf)?;
            program.attach()?;
        }
        Hook::Exit(function, _) => {
            let program: &mut FExit = program.try_into()?;
            program.load(function, btf)?;
            program.attach()?;
        }
        Hook::CpuClock => {
            let program: &mut PerfEvent = program.try_into()?;
            program.load()?;
            for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
                let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
                let period = SamplePolicy::Period(1_000_000_000 / SAMPLES_PER_SECOND);
                program.attach(clock, PerfEventScope::AllProcessesOneCpu { cpu }, period, false)?;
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
