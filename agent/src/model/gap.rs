use serde::{Deserialize, Serialize};

/// A way in which a running job is not guarded as the config says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gap {
    pub kind: GapKind,
    pub cause: String,
    pub fix: String,
}

/// What the job lacks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum GapKind {
    Cgroup,
    Name,
    Counts,
    Disk,
    Cpus,
    Limits,
    Eviction,
}

impl GapKind {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn effect(self) -> &'static str {
        match self {
            Self::Cgroup => "nothing is counted or limited, and no rule applies",
            Self::Name => "it has the limits of a guess, and no rule applies",
            Self::Counts => "its forks or its file I/O are not counted",
            Self::Disk => "its disk usage is unknown, and has no limit",
            Self::Cpus => "it has no CPUs of its own",
            Self::Limits => "what slotguard has decided is not in force",
            Self::Eviction => "its eviction would be late, have no reason, or never happen",
        }
    }

    pub fn because(self, cause: impl Into<String>, fix: &str) -> Gap {
        Gap { kind: self, cause: cause.into(), fix: fix.into() }
    }
}
