//! Keeps reads and writes counted by the file systems' own hooks where they can be, and by the general ones otherwise.
//!
//! A module's functions cannot be hooked until it has loaded, so the general hooks go on at the first word of a new kind.
//! Both sorts then stay for a while, so that a call which began under one alone can end. For a kind whose functions
//! must be learned, the general hooks stay until a file on it has been opened.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use aya::Ebpf;
use slotguard_common::{
    Layout,
    io_hooks::{BOTH, GENERAL_ARE_SILENT, GENERAL_LEARN, OWN_ARE_SILENT},
    kind_state::{LEARNED, PROVIDED_FOR},
};
use tracing::info;

use super::{
    btf::Btf,
    hooks::{GENERAL_IO, GENERAL_VECTORS, Hook, LINKED},
    io_functions::{self, WITHOUT_FILES},
    kinds::{self, Kinds},
    linker::Linked,
    loader::{self, KERNEL_BTF, Links},
    maps::Maps,
    own_hooks::{self, OwnHooks},
    pins::Pins,
};
use crate::config;

const GENERAL: &str = "general_io";
const OVERLAP: Duration = Duration::from_secs(10);
/// A mount that nobody uses must not keep the general hooks for good.
const FIRST_FILE_AWAITED: Duration = Duration::from_hours(1);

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
    /// Or why there can be none at all.
    pub own: Result<OwnHooks>,
    kinds: Kinds,
    general: Option<Links>,
    /// Those of the general programs that this kernel has taken.
    general_programs: Vec<(&'static str, Hook<'static>)>,
    /// Kinds that have their hooks, or for which the attempt has failed, and why.
    tried: BTreeMap<String, Result<(), String>>,
    /// The unlisted kinds on which no file has been opened, and how long the general hooks wait for that.
    unopened: BTreeMap<String, Instant>,
    stage: Stage,
    /// How often calls may have passed no hook that counts them.
    lapses: u64,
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
    Linked::to(ebpf, layout, &LINKED)
}

pub fn unpin(pins: &Pins) {
    unpin_where(pins, |group| group == GENERAL || own_hooks::is_own_group(group));
}

fn unpin_where(pins: &Pins, is_chosen: fn(&str) -> bool) {
    pins.groups().iter().filter(|group| is_chosen(group)).for_each(|group| pins.detach(group));
}

impl IoHooks {
    pub fn start(linked: Result<Linked>, kernel: &mut Kernel) -> Result<Self> {
        let is_loaded = |(name, _): &&(&str, _)| kernel.ebpf.program(name).is_some_and(|program| program.fd().is_ok());
        let mut hooks = Self {
            general_programs: GENERAL_IO.iter().chain(GENERAL_VECTORS).filter(is_loaded).copied().collect(),
            own: linked.and_then(|linked| OwnHooks::new(linked, kernel.maps, kernel.pins)),
            kinds: Kinds::take(kernel.ebpf)?,
            general: kernel.pins.is_some_and(|pins| pins.has(GENERAL)).then(Vec::new),
            tried: BTreeMap::new(),
            unopened: BTreeMap::new(),
            stage: Stage::Steady,
            lapses: 0,
        };
        WITHOUT_FILES.into_iter().for_each(|kind| hooks.kinds.note(kind, PROVIDED_FOR));
        hooks.kinds.take_news();
        if hooks.general.is_some() {
            hooks.overlap(kernel)?;
        }
        // It was mounted while no agent ran.
        hooks.lapses += u64::from(!hooks.counts_every_call() && hooks.kinds.has_unprovided_files());
        hooks.attach_own(kernel);
        if hooks.needs_general() {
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
        self.own.as_ref().err().map(|error| format!("{error:#}")).or_else(|| self.tried.iter().find_map(of_a_kind))
    }

    fn learning(&self) -> u32 {
        if self.cause_of_general().is_none() { GENERAL_LEARN } else { 0 }
    }

    fn needs_general(&self) -> bool {
        self.unopened.values().any(|&until| Instant::now() < until) || self.cause_of_general().is_some()
    }

    /// A function without which the general hooks miss some calls, if this kernel lacks one.
    pub fn missing_general_hook(&self) -> Option<&'static str> {
        let is_missing = |(name, _): &&(&str, _)| self.general_programs.iter().all(|(loaded, _)| loaded != name);
        GENERAL_VECTORS.iter().find(is_missing).and_then(|(_, hook)| hook.function())
    }

    fn counts_every_call(&self) -> bool {
        self.general.is_some() && self.missing_general_hook().is_none()
    }

    /// Grows whenever calls may have gone uncounted.
    pub fn read_lapses(&mut self) -> u64 {
        self.lapses += u64::from(self.missing_general_hook().is_some() && self.cause_of_general().is_some());
        self.lapses + self.own.as_ref().map_or(0, OwnHooks::missed_calls)
    }

    pub fn review(&mut self, kernel: &mut Kernel) -> Result<()> {
        if self.kinds.has_news() {
            let was_unhooked = !self.counts_every_call();
            self.overlap(kernel)?;
            self.lapses += u64::from(was_unhooked && self.kinds.has_unprovided_files());
            self.kinds.take_news();
            return Ok(());
        }
        match self.stage {
            Stage::Both { until } => {
                let attachments = self.attachments();
                self.attach_own(kernel);
                if self.attachments() > attachments {
                    self.overlap(kernel)?;
                } else if Instant::now() >= until {
                    self.detach_one_sort(kernel)?;
                }
            }
            Stage::LeavingOwn => {
                kernel.maps.set_io_hooks(OWN_ARE_SILENT | self.learning())?;
                self.stage = Stage::Steady;
            }
            Stage::Steady if self.general.is_some() && !self.needs_general() => self.overlap(kernel)?,
            Stage::Steady => {}
        }
        Ok(())
    }

    /// Attaches the general hooks, for the next `OVERLAP` at least.
    pub fn overlap(&mut self, kernel: &mut Kernel) -> Result<()> {
        kernel.maps.set_io_hooks(BOTH | self.learning())?;
        if self.general.is_none() {
            self.general = Some(loader::attach_all(kernel.ebpf, GENERAL, &self.general_programs, kernel.pins)?);
        }
        self.stage = Stage::Both { until: Instant::now() + OVERLAP };
        Ok(())
    }

    /// The kernel detaches a program at some time after it is unpinned, so the program is silenced first.
    fn detach_one_sort(&mut self, kernel: &mut Kernel) -> Result<()> {
        if !self.needs_general() {
            kernel.maps.set_io_hooks(GENERAL_ARE_SILENT)?;
            self.stage = Stage::Steady;
            self.general = None;
            kernel.pins.inspect(|pins| pins.detach(GENERAL));
            return Ok(());
        }
        kernel.maps.set_io_hooks(OWN_ARE_SILENT | BOTH | self.learning())?;
        self.stage = Stage::LeavingOwn;
        let Some(cause) = self.cause_of_general() else { return Ok(()) };
        if self.own.as_mut().is_ok_and(OwnHooks::detach_all) {
            info!("every read and write on the node now passes the general hooks: {cause}");
        }
        // Without programs of its own, this agent has not taken over an earlier one's.
        kernel.pins.inspect(|pins| unpin_where(pins, own_hooks::is_own_group));
        Ok(())
    }

    /// Goes at once to the hooks that the node would come to have. Calls that are under way may go uncounted.
    pub fn settle(&mut self, kernel: &mut Kernel) -> Result<()> {
        self.attach_own(kernel);
        self.unopened.clear();
        if self.needs_general() {
            self.overlap(kernel)?;
        }
        self.detach_one_sort(kernel)?;
        self.kinds.take_news();
        self.review(kernel)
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
        let tables: Vec<_> =
            self.kinds.tables().into_iter().filter(|table| !table.is_hooked || wanted.contains(&table.kind)).collect();
        if (wanted.is_empty() && tables.is_empty()) || self.cause_of_general().is_some() {
            return;
        }
        let data = std::fs::read(KERNEL_BTF).unwrap_or_default();
        let btf = match Btf::parse(&data) {
            Ok(btf) => btf,
            Err(error) => return self.own = Err(error),
        };
        let Ok(own) = &mut self.own else { return };
        for kind in wanted {
            let is_mounted = self.kinds.mounted.contains(&kind);
            let (outcome, state) = match io_functions::of(&kind, &btf) {
                Some(functions) => (
                    functions.into_iter().try_for_each(|function| own.attach(function, is_mounted, &btf)),
                    PROVIDED_FOR,
                ),
                None if is_mounted => (own.attach_learner(&btf).context("its functions cannot be learned"), LEARNED),
                None => (Err(anyhow!("its functions are not known")), LEARNED),
            };
            if outcome.is_ok() {
                self.kinds.note(&kind, state);
                self.unopened.extend((state == LEARNED).then(|| (kind.clone(), Instant::now() + FIRST_FILE_AWAITED)));
            }
            self.tried.insert(kind, outcome.map_err(|error| format!("{error:#}")));
        }
        for table in tables {
            self.unopened.remove(&table.kind);
            let mut functions = table.functions.iter().map(|(symbol, role)| io_functions::learned(symbol, *role));
            let outcome = functions.try_for_each(|function| own.attach(function, true, &btf));
            if let Err(error) = outcome.and_then(|()| self.kinds.note_hooked(&table)) {
                self.kinds.mounted.insert(table.kind.clone());
                self.tried.insert(table.kind, Err(format!("{error:#}")));
            }
        }
        own.split_reads(kernel.maps, &btf);
    }

    pub fn attachments(&self) -> usize {
        self.own.as_ref().map_or(0, |own| own.attachments)
    }

    /// Each mounted kind, and the hooks that count its reads and writes.
    pub fn describe(&self, kernel: &Btf) -> Vec<(String, String)> {
        let (Ok(own), None) = (&self.own, self.cause_of_general()) else {
            let hooks: Vec<_> = self.general_programs.iter().map(|(_, hook)| hook.to_string()).collect();
            let cause = self.cause_of_general().unwrap_or_default();
            return vec![("every kind".into(), format!("{}, since {cause}", hooks.join(", ")))];
        };
        let hooks_of = |kind: &String| {
            match io_functions::of(kind, kernel) {
            Some(functions) => functions.into_iter().map(|function| own.describe(function)).collect::<Vec<_>>().join("; "),
            None => "fentry/fd_install, since its functions are not listed; a kretprobe on each that its files turn out to have".into(),
        }
        };
        let kinds = self.kinds.mounted.iter().filter(|kind| self.tried.contains_key(*kind));
        kinds.map(|kind| (kind.clone(), hooks_of(kind))).collect()
    }
}
