//! Keeps reads and writes counted by the file systems' own hooks where they can be, and by the general ones otherwise.
//!
//! A module's functions cannot be hooked until it has loaded, so the general hooks go on at the first word of a new kind.
//! Both sorts then stay for a while, so that a call which began under one alone can end.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::Ebpf;
use slotguard_common::{
    Layout,
    io_hooks::{BOTH, GENERAL_ARE_SILENT, OWN_ARE_SILENT},
};
use tracing::info;

use super::{
    btf::Btf,
    hooks::{GENERAL_IO, Hook},
    io_functions::{self, Function, WITHOUT_FILES},
    kinds::{self, Kinds},
    linker::{Link, Linked, Target},
    loader::{self, KERNEL_BTF, Links, check_signature},
    maps::Maps,
    pins::Pins,
};
use crate::config;

const GENERAL: &str = "general_io";
/// The start of a hook's name, which the name of its function follows.
const OWN: &str = "own_io-";
const OVERLAP: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Stage {
    Steady,
    Both {
        until: Instant,
    },
    /// The own hooks are silent, and the general ones take the last marks that those have left.
    LeavingOwn,
}

pub struct IoHooks {
    /// The linked programs, or why there can be no own hooks at all.
    linked: Result<Linked>,
    kinds: Kinds,
    /// The file systems' own hooks, by function. A pinned hook has no link here.
    own: BTreeMap<String, Option<Link>>,
    general: Option<Links>,
    /// Kinds that have their hooks, or for which the attempt has failed, and why.
    tried: BTreeMap<String, Result<(), String>>,
    stage: Stage,
    /// How often a mount has come before any hook that counts its calls.
    pub late_attachments: u64,
}

/// What attaching needs.
pub struct Kernel<'a> {
    pub ebpf: &'a mut Ebpf,
    pub maps: &'a mut Maps,
    pub pins: Option<&'a Pins>,
}

/// This must be called before any map is taken from `ebpf`.
pub fn link(ebpf: &Ebpf, layout: &Layout, config: &config::Probes) -> Result<Linked> {
    ensure!(!config.general_io_hooks, "probes.general_io_hooks is set");
    ensure!(layout.request.user_buffers != 0, "the file systems' own need Linux 5.14");
    Linked::to(ebpf, layout)
}

pub fn unpin(pins: &Pins) {
    pins.groups()
        .iter()
        .filter(|group| *group == GENERAL || group.starts_with(OWN))
        .for_each(|group| pins.detach(group));
}

impl IoHooks {
    pub fn start(linked: Result<Linked>, kernel: &mut Kernel) -> Result<Self> {
        let pinned = kernel.pins.map(Pins::groups).unwrap_or_default();
        let mut hooks = Self {
            linked,
            kinds: Kinds::take(kernel.ebpf)?,
            own: pinned.iter().filter_map(|group| Some((group.strip_prefix(OWN)?.into(), None))).collect(),
            general: pinned.contains(GENERAL).then(Vec::new),
            tried: BTreeMap::new(),
            stage: Stage::Steady,
            late_attachments: 0,
        };
        WITHOUT_FILES.into_iter().for_each(|kind| hooks.kinds.note_provided_for(kind));
        hooks.kinds.take_news();
        if hooks.general.is_some() {
            hooks.overlap(kernel)?;
        }
        // It was mounted while no agent ran.
        hooks.late_attachments += u64::from(hooks.general.is_none() && hooks.kinds.has_unprovided_mount());
        hooks.attach_own(kernel);
        if hooks.cause_of_general().is_some() {
            hooks.overlap(kernel)?;
        } else if hooks.general.is_none() {
            // An earlier agent may have died between two stages.
            kernel.maps.set_io_hooks(GENERAL_ARE_SILENT)?;
        }
        Ok(hooks)
    }

    /// Why the general hooks must stay.
    pub fn cause_of_general(&self) -> Option<String> {
        let of_a_kind = |(kind, outcome): (&String, &Result<(), String>)| {
            outcome
                .as_ref()
                .err()
                .filter(|_| self.kinds.mounted.contains(kind))
                .map(|cause| format!("{kind} is mounted, and {cause}"))
        };
        self.linked.as_ref().err().map(|error| format!("{error:#}")).or_else(|| self.tried.iter().find_map(of_a_kind))
    }

    pub fn review(&mut self, kernel: &mut Kernel) -> Result<()> {
        if self.kinds.has_news() {
            let was_unhooked = self.general.is_none();
            self.overlap(kernel)?;
            self.late_attachments += u64::from(was_unhooked && self.kinds.has_unprovided_mount());
            self.kinds.take_news();
            return Ok(());
        }
        match self.stage {
            Stage::Both { until } => {
                let attached = self.own.len();
                self.attach_own(kernel);
                if self.own.len() > attached {
                    self.overlap(kernel)?;
                } else if Instant::now() >= until {
                    self.detach_one_sort(kernel)?;
                }
            }
            Stage::LeavingOwn => {
                kernel.maps.set_io_hooks(OWN_ARE_SILENT)?;
                self.stage = Stage::Steady;
            }
            Stage::Steady => {}
        }
        Ok(())
    }

    /// Attaches the general hooks, for the next `OVERLAP` at least.
    pub fn overlap(&mut self, kernel: &mut Kernel) -> Result<()> {
        kernel.maps.set_io_hooks(BOTH)?;
        if self.general.is_none() {
            self.general = Some(loader::attach_all(kernel.ebpf, GENERAL, GENERAL_IO, kernel.pins)?);
        }
        self.stage = Stage::Both { until: Instant::now() + OVERLAP };
        Ok(())
    }

    /// The kernel detaches a program at some time after it is unpinned, so the program is silenced first.
    fn detach_one_sort(&mut self, kernel: &mut Kernel) -> Result<()> {
        let groups: Vec<String> = match self.cause_of_general() {
            Some(cause) => {
                if !self.own.is_empty() {
                    info!("every read and write on the node now passes the general hooks: {cause}");
                }
                kernel.maps.set_io_hooks(OWN_ARE_SILENT | BOTH)?;
                self.stage = Stage::LeavingOwn;
                std::mem::take(&mut self.own).into_keys().map(|function| format!("{OWN}{function}")).collect()
            }
            None => {
                kernel.maps.set_io_hooks(GENERAL_ARE_SILENT)?;
                self.stage = Stage::Steady;
                self.general.take().map(|_| GENERAL.into()).into_iter().collect()
            }
        };
        kernel.pins.inspect(|pins| groups.iter().for_each(|group| pins.detach(group)));
        Ok(())
    }

    /// For every kind that the kernel has, so that its first mount finds them there. One that makes other kinds dearer
    /// waits for its mount.
    fn attach_own(&mut self, kernel: &mut Kernel) {
        let known = self.kinds.mounted.clone();
        self.kinds.refresh();
        let mounted = &self.kinds.mounted;
        let mut wanted: BTreeSet<String> =
            kinds::registered().into_iter().filter(|kind| !io_functions::is_simple(kind)).collect();
        wanted.extend(mounted.iter().cloned());
        // A module that is still loading refuses its hooks, so they are tried again at its first mount.
        let first_mounts: Vec<_> = mounted.difference(&known).collect();
        self.tried.retain(|kind, outcome| outcome.is_ok() || !first_mounts.contains(&kind));
        wanted.retain(|kind| !self.tried.contains_key(kind) && !WITHOUT_FILES.contains(&&**kind));
        if wanted.is_empty() || self.cause_of_general().is_some() {
            return;
        }
        let data = std::fs::read(KERNEL_BTF).unwrap_or_default();
        let btf = Btf::parse(&data);
        for kind in wanted {
            let outcome = btf
                .as_ref()
                .map_err(|error| anyhow!("{error}"))
                .and_then(|btf| self.attach_kind(&kind, btf, kernel.pins));
            if outcome.is_ok() {
                self.kinds.note_provided_for(&kind);
            }
            self.tried.insert(kind, outcome.map_err(|error| format!("{error:#}")));
        }
    }

    fn attach_kind(&mut self, kind: &str, kernel: &Btf, pins: Option<&Pins>) -> Result<()> {
        let (Some(functions), Ok(linked)) = (io_functions::of(kind, kernel), &self.linked) else {
            bail!("its own functions are not known");
        };
        for Function { name, module, program } in functions {
            if self.own.contains_key(name) {
                continue;
            }
            let (hook, module) = (Hook::Exit(name, 2), Some(module).filter(|_| kernel.function_id(name).is_none()));
            let read = |module| {
                std::fs::read(format!("/sys/kernel/btf/{module}"))
                    .with_context(|| format!("there is no BTF for {name}"))
            };
            let data = module.map(read).transpose()?;
            let of_module = data.as_ref().map(|data| kernel.of_module(data)).transpose()?;
            let btf = of_module.as_ref().unwrap_or(kernel);
            check_signature(hook, btf)?;
            let target = Target { hook, module, id: btf.function_id(name).unwrap_or(0) };
            let mut link = Some(linked.attach(program, &target).with_context(|| format!("the kernel refused {hook}"))?);
            if let Some(pins) = pins {
                let group = format!("{OWN}{name}");
                pins.detach(&group);
                pins.keep(&group, link.take().into_iter().collect())?;
            }
            self.own.insert(name.into(), link);
        }
        Ok(())
    }

    pub fn attached(&self) -> usize {
        self.own.len()
    }
}
