//! The HTCondor configuration that `condor config --access-point` prints.

use crate::config::{Class, Config};

const SHOWS_ADVICE: &str = include_str!("../../../../packaging/htcondor/access-point.conf");

pub fn text(config: &Config) -> String {
    format!(
        "# Written by `slotguard condor config --access-point`. Save it in /etc/condor/config.d on each access point, and run\n\
         # `systemctl reload condor`. It applies to the jobs that are submitted from then on.\n\n{SHOWS_ADVICE}{}",
        config.classes.iter().filter_map(class).collect::<String>()
    )
}

/// Makes the jobs of a class ask for it.
fn class(Class { name, jobs, .. }: &Class) -> Option<String> {
    Some(format!(
        "\nJOB_TRANSFORM_NAMES = $(JOB_TRANSFORM_NAMES) SLOTGUARD_{name}\nJOB_TRANSFORM_SLOTGUARD_{name} @=end\n  \
         REQUIREMENTS {}\n  SET Request{name} 1\n@end\n",
        jobs.as_ref()?
    ))
}
