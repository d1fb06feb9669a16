//! The HTCondor configuration that `condor config` prints.

use super::{table, unrelayed::FILE as UNRELAYED};
use crate::{
    config::{Class, Config},
    enforce::environment::OPEN_MPI,
    model::Mode,
};

const RELAY: &str = include_str!("../../../../packaging/htcondor/relay.conf");
const POLICY: &str = include_str!("../../../../packaging/htcondor/policy.conf");
const WHEN_PLACING: &str = include_str!("../../../../packaging/htcondor/placement.conf");
const WHEN_WRAPPING: &str = include_str!("../../../../packaging/htcondor/wrapper.conf");
const WHEN_FAILING_CLOSED: &str = include_str!("../../../../packaging/htcondor/fail-closed.conf");

pub const USUAL_PATH: &str = "/etc/condor/config.d/99-slotguard.conf";
const EXECUTABLE: &str = "SLOTGUARD = ";
const JOB_ENVIRONMENT: &str = "STARTER_JOB_ENVIRONMENT";

/// Each knob that the drop-in extends: its name, its new value with `{}` for the site's, and HTCondor's default.
const EXTENDED: [(&str, &str, &str); 8] = [
    ("PREEMPT", "$(SLOTGUARD_EVICT) || ({})", "false"),
    ("WANT_SUSPEND", "!$(SLOTGUARD_EVICT) && ({})", "false"),
    ("WANT_VACATE", "!$(SLOTGUARD_AT_ONCE) && ({})", "true"),
    ("WANT_HOLD", "$(SLOTGUARD_HOLD) || ({})", "false"),
    ("WANT_HOLD_SUBCODE", "ifThenElse($(SLOTGUARD_HOLD), $(SLOTGUARD_SUBCODE), {})", "undefined"),
    ("WANT_HOLD_REASON", "ifThenElse($(SLOTGUARD_HOLD), $(SLOTGUARD_REASON), {})", "undefined"),
    ("MAXJOBRETIREMENTTIME", "ifThenElse($(SLOTGUARD_RETIRED), -1, {})", "0"),
    ("START", "({}) && $(SLOTGUARD_START)", "true"),
];
/// The first of them have a variant for the vanilla universe.
const WITH_VANILLA: usize = 3;
/// HTCondor's default for `MAX_SLOT_TYPES`.
const SLOT_TYPES: u32 = 10;

fn extended_knobs() -> String {
    let line =
        |name: &str, value: &str, site: &str| format!("{name} = {}\n", value.replace("{}", &format!("$({site})")));
    let plain = EXTENDED.map(|(name, value, default)| line(name, value, &format!("{name}:{default}"))).concat();
    let vanilla = EXTENDED[..WITH_VANILLA].iter().map(|(name, value, _)| (format!("{name}_VANILLA"), *value));
    let knobs: Vec<_> = vanilla.chain(EXTENDED.map(|(name, value, _)| (name.into(), value))).collect();
    let if_defined = |prefix: &str, (name, value): &(String, &str)| {
        let name = format!("{prefix}{name}");
        format!("if defined {name}\n  {}endif\n", line(&name, value, &name))
    };
    let prefixes = ["STARTD.".into()].into_iter().chain((0..SLOT_TYPES).map(|number| format!("SLOT_TYPE_{number}_")));
    let prefixed = prefixes.flat_map(|prefix| knobs.iter().map(move |knob| if_defined(&prefix, knob)));
    let variants: String = knobs[..WITH_VANILLA].iter().map(|knob| if_defined("", knob)).chain(prefixed).collect();
    format!("\n{plain}\n# Where a site sets these, they take the place of the plain knobs.\n{variants}")
}

pub fn text(config: &Config, executable: &str) -> String {
    let rate = config.htcondor.ads_per_minute.map(|ads| format!("SLOTGUARD_ADS_PER_MINUTE = {ads}\n"));
    let mut body = format!(
        "SLOTGUARD_MODE = {}\n{}SLOTGUARD_UNRELAYED = {UNRELAYED}\n\n{RELAY}\n{}\n{POLICY}",
        config.mode.name(),
        rate.unwrap_or_default(),
        definitions(config),
    );
    if config.mode == Mode::Enforce {
        body += &when_enforcing(config);
    }
    body += &extended_knobs();
    format!(
        "# Written by `slotguard condor config` for {} mode. HTCondor must read this file last, as {USUAL_PATH}.\n\
         # The agent keeps it in step with its own config, for as long as nobody edits it.\n{}\n\n\
         {EXECUTABLE}{executable}\n{body}",
        config.mode.name(),
        checksum_line(&body),
    )
}

fn checksum_line(body: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, body.trim().as_bytes());
    format!("# Checksum: {}", data_encoding::HEXLOWER.encode(&digest.as_ref()[..8]))
}

/// The executable that a drop-in names, if the rest is just as some config gave it.
pub fn executable_if_unedited(text: &str) -> Option<&str> {
    let (head, rest) = text.split_once(&format!("\n{EXECUTABLE}"))?;
    let (executable, body) = rest.split_once('\n')?;
    let has_only_comments = head.lines().all(|line| line.is_empty() || line.starts_with('#'));
    (has_only_comments && head.contains(&checksum_line(body))).then_some(executable)
}

fn definitions(config: &Config) -> String {
    let definitions = table::definitions(config.volumes.iter().map(|volume| &*volume.name.0));
    let lines: String = definitions.iter().map(|(name, value)| format!("{name} = {value}\n")).collect();
    let names: Vec<_> = definitions.into_iter().map(|(name, _)| name).collect();
    format!(
        "# Each slot finds its own in the relay's table, and the startd publishes the plain values.\n\
         {lines}STARTD_ATTRS = $(STARTD_ATTRS) {}\n",
        names.join(" ")
    )
}

fn when_enforcing(config: &Config) -> String {
    let mut text = String::new();
    if config.placement.enabled {
        text += WHEN_PLACING;
    }
    if config.wrapper.enabled {
        let (wait, fail_closed) = (config.wrapper.wait.as_secs(), config.wrapper.fail_closed);
        text += &format!("{WHEN_WRAPPING}SlotguardWrapperWait = {wait}\nSlotguardFailClosed = {fail_closed}\n");
        if config.placement.enabled {
            text += &job_environment();
        }
        if fail_closed {
            text += WHEN_FAILING_CLOSED;
        }
    }
    text + &config.classes.iter().map(class).collect::<String>()
}

/// HTCondor has two syntaxes for the site's own variables, which come last and so win. Its config language cannot compare
/// text, but `$F` strips a pair of quotes. That must never meet `""`, on which HTCondor crashes.
fn job_environment() -> String {
    let assignments = OPEN_MPI.map(|(name, value)| format!("{name}={value}"));
    let (spaced, with_semicolons) = (assignments.join(" "), assignments.join(";"));
    let tests = [("FIRST", 0), ("SECOND", 1), ("LAST", -1)].map(|(name, position)| {
        format!(
            "SLOTGUARD_{name}_PADDED = $SUBSTR({JOB_ENVIRONMENT},{position},1)01\"\n\
             SLOTGUARD_{name} = $F(SLOTGUARD_{name}_PADDED)\n"
        )
    });
    format!(
        "\n# These let Open MPI start in a cpuset. Each test holds if that character of the site's value is a quote or absent.\n\
         {}\
         if $SUBSTR(SLOTGUARD_FIRST,1,1)\n  \
           if $SUBSTR(SLOTGUARD_SECOND,1,1)\n    \
             {JOB_ENVIRONMENT} = \"{spaced}\"\n  \
           else\n    \
             {JOB_ENVIRONMENT} = \"{spaced} $F({JOB_ENVIRONMENT})\"\n  \
           endif\n\
         elif ! $SUBSTR(SLOTGUARD_LAST,1,1)\n  \
           {JOB_ENVIRONMENT} = {with_semicolons};$({JOB_ENVIRONMENT})\n\
         endif\n",
        tests.concat()
    )
}

/// The startd deducts a resource as it carves each slot, so the cap is exact.
fn class(Class { name, max, jobs }: &Class) -> String {
    let must_ask = jobs.iter().map(|jobs| {
        format!("SLOTGUARD_START = $(SLOTGUARD_START) && (({jobs}) =!= true || (TARGET.Request{name} >= 1) =?= true)\n")
    });
    format!(
        "\n# A change to this number needs a restart of the startd.\nMACHINE_RESOURCE_{name} = {max}\n{}",
        must_ask.collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_edit_shows_but_that_of_the_executables_path() {
        let written = text(&Config::default(), "/bin/x");
        assert_eq!(executable_if_unedited(&written.replace("/bin/x", "/bin/y")), Some("/bin/y"));
        let edited =
            [format!("{written}START = true"), format!("A = 1\n{written}"), written.replace("5s", "9s"), String::new()];
        assert!(edited.iter().all(|text| executable_if_unedited(text).is_none()));
    }

    #[test]
    fn watch_mode_leaves_affinity_environment_and_matchmaking_alone() {
        let config = Config::parse("[[classes]]\nname = 'heavy'\nmax = 2").unwrap();
        let [watching, enforcing] =
            [Mode::Watch, Mode::Enforce].map(|mode| text(&Config { mode, ..config.clone() }, "/bin/x"));
        for knob in ["ASSIGN_CPU_AFFINITY = false", JOB_ENVIRONMENT, "MACHINE_RESOURCE_heavy = 2"] {
            assert!(enforcing.contains(knob) && !watching.contains(knob), "{knob}");
        }
    }
}
