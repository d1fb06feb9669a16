//! The HTCondor configuration that `condor config` prints.

use crate::{
    config::{Class, Config},
    model::Mode,
};

const RELAY: &str = include_str!("../../../../packaging/htcondor/relay.conf");
const POLICY: &str = include_str!("../../../../packaging/htcondor/policy.conf");
const WHEN_PLACING: &str = include_str!("../../../../packaging/htcondor/placement.conf");
const WHEN_WRAPPING: &str = include_str!("../../../../packaging/htcondor/wrapper.conf");
const WHEN_FAILING_CLOSED: &str = include_str!("../../../../packaging/htcondor/fail-closed.conf");

pub fn text(config: &Config, executable: &str) -> String {
    let mut text = format!(
        "# Written by `slotguard condor config` for {} mode. HTCondor must read this file last:\n\
         # save it as /etc/condor/config.d/99-slotguard.conf and run condor_reconfig.\n\n\
         SLOTGUARD = {executable}\nSLOTGUARD_MODE = {0}\nSLOTGUARD_ADS_PER_MINUTE = {}\n\n{RELAY}\n{POLICY}",
        config.mode.name(),
        config.htcondor.ads_per_minute,
    );
    if config.mode == Mode::Watch {
        return text;
    }
    if config.placement.enabled {
        text += WHEN_PLACING;
    }
    if config.wrapper.enabled {
        let (wait, fail_closed) = (config.wrapper.wait.as_secs(), config.wrapper.fail_closed);
        text += &format!("{WHEN_WRAPPING}SlotguardWrapperWait = {wait}\nSlotguardFailClosed = {fail_closed}\n");
        if fail_closed {
            text += WHEN_FAILING_CLOSED;
        }
    }
    text + &config.classes.iter().map(class).collect::<String>()
}

/// The startd deducts a resource as it carves each slot, so the cap is exact.
fn class(Class { name, max, jobs }: &Class) -> String {
    let must_ask = jobs
        .iter()
        .map(|jobs| format!("START = ($(START)) && (({jobs}) =!= true || (TARGET.Request{name} >= 1) =?= true)\n"));
    format!(
        "\n# A change to this number needs a restart of the startd.\nMACHINE_RESOURCE_{name} = {max}\n{}",
        must_ask.collect::<String>()
    )
}

/// Makes the jobs of each class ask for it.
pub fn for_access_point(config: &Config) -> String {
    let transform = |Class { name, jobs, .. }: &Class| {
        Some(format!(
            "\nJOB_TRANSFORM_NAMES = $(JOB_TRANSFORM_NAMES) SLOTGUARD_{name}\nJOB_TRANSFORM_SLOTGUARD_{name} @=end\n  \
             REQUIREMENTS {}\n  SET Request{name} 1\n@end\n",
            jobs.as_ref()?
        ))
    };
    let transforms: String = config.classes.iter().filter_map(transform).collect();
    format!("# Written by `slotguard condor config --access-point`.\n{transforms}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watch_mode_leaves_affinity_wrapper_and_matchmaking_alone() {
        let config = Config::parse("[[classes]]\nname = 'heavy'\nmax = 2").unwrap();
        let [watching, enforcing] =
            [Mode::Watch, Mode::Enforce].map(|mode| text(&Config { mode, ..config.clone() }, "/bin/x"));
        for knob in ["ASSIGN_CPU_AFFINITY = false", "USER_JOB_WRAPPER", "MACHINE_RESOURCE_heavy = 2"] {
            assert!(enforcing.contains(knob) && !watching.contains(knob), "{knob}");
        }
    }
}
