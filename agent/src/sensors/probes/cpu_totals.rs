//! The slots in which each CPU counts for a busy volume.

use std::collections::BTreeSet;

use anyhow::Result;
use aya::maps::{HashMap, MapData, PerCpuArray, PerCpuValues};
use slotguard_common::{CpuTotals, Stripes, VolumeKey};

pub struct Slots {
    pub totals: PerCpuArray<MapData, CpuTotals>,
    pub owners: HashMap<MapData, u32, VolumeKey>,
}

fn slots_of(Stripes(stripes): &Stripes) -> BTreeSet<u32> {
    stripes.iter().map(|stripe| stripe.slot as u32).filter(|&slot| slot != 0).collect()
}

impl Slots {
    /// The same totals, with what their slots hold and with no slots.
    pub fn gathered(&self, mut stripes: Stripes) -> Result<Stripes> {
        for slot in slots_of(&stripes) {
            let sum = &mut stripes.0[0];
            for part in self.totals.get(&slot, 0)?.iter() {
                sum.bytes.read += part.read;
                sum.bytes.written += part.written;
                sum.calls.half_operations += part.half_operations;
            }
        }
        stripes.0.iter_mut().for_each(|stripe| stripe.slot = 0);
        Ok(stripes)
    }

    /// No probe may add to them any more.
    pub fn free(&mut self, stripes: &Stripes) -> Result<()> {
        for slot in slots_of(stripes) {
            let cpus = self.totals.get(&slot, 0)?.len();
            self.totals.set(slot, PerCpuValues::try_from(vec![CpuTotals::default(); cpus])?, 0)?;
            self.owners.remove(&slot)?;
        }
        Ok(())
    }
}
