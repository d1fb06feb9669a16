//! The HTCondor configuration that `condor config` prints.

use crate::{config::Config, model::Mode};

const ALWAYS: &str = include_str!("../../../../packaging/htcondor/relay.conf");
const WHEN_PLACING: &str = include_str!("../../../../packaging/htcondor/placement.conf");

pub fn text(config: &Config, executable: &str) -> String {
    let placing = config.mode == Mode::Enforce && config.placement.enabled;
    format!(
        "# Written by `slotguard condor config` for {} mode. HTCondor must read this file last:\n\
         # save it as /etc/condor/config.d/99-slotguard.conf and run condor_reconfig.\n\n\
         SLOTGUARD = {executable}\nSLOTGUARD_ADS_PER_MINUTE = {}\n\n{ALWAYS}{}",
        config.mode.name(),
        config.htcondor.ads_per_minute,
        if placing { WHEN_PLACING } else { "" },
    )
}
